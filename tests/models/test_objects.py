"""An `Encoder` or a timm model as a MODEL."""

import copy

import pytest
import timm
import torch
from torch import nn

import mte
from mte.backbones.config import BackboneConfig
from mte.core.config import parse_config
from mte.data.config import DataConfig
from mte.data.sources import open_source
from mte.models.fitting import load_for_images
from mte.models.loading import starting_backbone
from tests.models.samples import RESNET, SWIN, assert_close, scrambled, small_encoder, timm_vit

THIN = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_small_patch16_224", THIN | {"in_chans": 1, "drop_rate": 0.1}),
        ("vit_small_patch16_224", THIN | {"act_layer": "relu", "global_pool": "avg"}),
        ("vit_small_patch16_dinov3", THIN | {"global_pool": "token", "num_classes": 3}),
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)}),
        (SWIN["name"], SWIN["args"] | {"img_size": 32}),
        (RESNET["name"], RESNET["args"] | {"output_stride": 8, "act_layer": nn.ReLU}),
    ],
)
def test_a_timm_model_is_copied_and_can_be_saved(tmp_path, name, arguments):
    model = scrambled(timm.create_model(name, **arguments)).train()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    encoder = mte.load_backbone(model)
    assert torch.equal(torch.get_rng_state(), generator)
    encoder.save(tmp_path)
    scrambled(encoder)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    images = torch.randn(2, arguments.get("in_chans", 3), 32, 32)
    expected = model.eval().forward_head(model.forward_features(images), pre_logits=True)
    assert_close(mte.load_backbone(tmp_path)(images), expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"in_chans": 1, "mlp_ratio": 2, "qkv_bias": False},
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.1},
        {"class_token": False, "global_pool": "avg"},
    ],
)
def test_a_vit_that_was_built_from_its_class(arguments):
    model = scrambled(timm.models.VisionTransformer(num_classes=0, **THIN, **arguments)).eval()
    images = torch.randn(2, arguments.get("in_chans", 3), 32, 32)
    assert_close(mte.load_backbone(model)(images), model(images))


def test_half_precision_and_a_model_without_pooling():
    model = scrambled(timm.create_model("eva02_tiny_patch14_224", global_pool="token", **THIN))
    images = torch.randn(2, 3, 32, 32)
    assert_close(mte.load_backbone(model.bfloat16())(images), model.float()(images), 0.05)
    model = scrambled(timm.create_model("test_resnet", num_classes=0, global_pool=""))
    assert_close(mte.load_backbone(model)(images), model(images).mean((2, 3)))


def test_an_encoder_is_copied_by_every_loader():
    encoder, images = small_encoder(position="learned,rope"), torch.randn(2, 3, 48, 48)
    source = open_source("builtin:fashion-mnist#test", DataConfig())
    copies = [
        mte.load_backbone(encoder, image_size=48),
        starting_backbone(BackboneConfig(weights=encoder), {}, (48, 48), lambda _: 3, 0).eval(),
        load_for_images(encoder, source, DataConfig(), 48),
    ]
    for loaded in copies:
        assert_close(loaded(images), encoder(images))
        assert loaded.preprocessing.mean == encoder.preprocessing.mean
        scrambled(loaded)
        assert not torch.allclose(loaded(images), encoder(images))
    assert (encoder.spec.image_size, copies[-1].name) == ((32, 32), "python:Encoder")


def test_what_could_not_be_loaded_again_is_refused():
    # Untrained, its LayerScale hides what the blocks do.
    other_activation = timm.create_model("deit3_small_patch16_224", act_layer=nn.ReLU, **THIN)
    altered = small_encoder(**RESNET)
    altered.backbone.model.act1 = nn.Tanh()
    for model, cause in (
        (other_activation, "gives other features"),
        (altered, "gives other features"),
        (timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1)), "name of a timm arch"),
        (nn.Linear(2, 2), "not a timm model"),
        (altered.backbone, "Give the Encoder"),
        (timm_vit().state_dict(), "cannot be a OrderedDict"),
    ):
        with pytest.raises(mte.UserError, match=cause):
            mte.load_backbone(model)


def test_a_stored_recipe_names_the_object_and_that_name_is_explained():
    stored = BackboneConfig(weights=timm.create_model("test_resnet")).model_dump(mode="json")
    assert stored["weights"] == "python:test_resnet"
    with pytest.raises(mte.UserError, match="Give that object again"):
        mte.load_backbone(BackboneConfig(**stored).weights)
    with pytest.raises(mte.UserError, match="weights: give a path"):
        parse_config(BackboneConfig, {"weights": [1]})
