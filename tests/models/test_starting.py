"""`backbone.weights`: the weights settle the architecture, and the recipe the rest."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models import adapt_input_conv

import mte
from mte import UserError
from mte.backbones.config import BackboneConfig
from mte.models.loading import starting_backbone
from mte.models.weights.channels import adapt_channels
from tests.models.samples import RESNET, SWIN, assert_close, small_encoder, timm_vit


def start(weights, size=(32, 32), channels=3, options=None, **keys):
    config = BackboneConfig(weights=str(weights), **keys)
    return starting_backbone(config, options or {}, size, lambda _: channels, seed=0)


def test_the_recipe_sets_drop_path_and_the_size(tmp_path):
    saved = small_encoder(layer_scale=0.1, registers=1, drop_path=0.1)
    saved.save(tmp_path)
    started = start(tmp_path, (48, 48), drop_path=0.5, depth=2, layer_scale=1e-5, pool=None)
    images = torch.randn(8, 3, 48, 48)
    assert not torch.equal(started(images), started(images))
    assert_close(started.eval()(images), saved(images))
    assert started.spec.image_size == started.preprocessing.image_size == (48, 48)
    assert start(tmp_path).spec.backbone.drop_path == 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layer_scale": None}, "backbone.layer_scale=null contradicts .* has layer_scale=0.1"),
        ({"heads": 4}, "backbone.heads=4 contradicts .* has heads=2"),
        ({"position": "learned,sape2"}, "position=learned,sape2 contradicts"),
        ({"name": "resnet18"}, "has name=vit"),
        ({"name": "vit_small_patch16_224"}, "name=vit_small_patch16_224 contradicts"),
    ],
)
def test_keys_that_contradict_the_weights_are_refused(tmp_path, keys, cause):
    small_encoder(layer_scale=0.1).save(tmp_path)
    with pytest.raises(UserError, match=cause):
        start(tmp_path, **keys)


def test_the_recipe_may_answer_for_a_bare_file_but_its_defaults_do_not(tmp_path):
    model, images = timm_vit(embed_dim=24, num_heads=3), torch.randn(2, 3, 32, 32)
    torch.save(model.state_dict(), tmp_path / "vit.pth")
    assert_close(start(tmp_path / "vit.pth", heads=3)(images), model(images))
    with pytest.raises(UserError, match="how many attention heads"):
        start(tmp_path / "vit.pth")


@pytest.mark.parametrize(
    ("keys", "channels"), [({}, 1), ({"stem": "conv"}, 5), (SWIN, 2), (RESNET, 4)]
)
def test_grey_images_give_the_same_features_in_any_number_of_channels(tmp_path, keys, channels):
    saved = small_encoder(**keys)
    saved.save(tmp_path)
    started, grey = start(tmp_path, channels=channels).eval(), torch.randn(2, 1, 32, 32)
    expected = saved(grey.repeat(1, 3, 1, 1))
    assert_close(
        started(grey.repeat(1, channels, 1, 1)), expected, 1e-4 * expected.abs().max().item()
    )
    assert (started.spec.channels, started.preprocessing.channels) == (channels, 3)


@given(old=st.integers(1, 7), new=st.integers(1, 7))
def test_every_channel_is_read_and_the_response_to_grey_is_kept(old, new):
    filters = torch.randn(4, old, 2, 2)
    adapted = adapt_channels(filters, new)
    assert_close(adapted.sum(1), filters.sum(1))
    assert adapted.abs().amax((0, 2, 3)).min() > 0


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_channels_are_adapted_as_timm_does_where_they_divide(channels):
    filters = torch.randn(4, 3, 2, 2)
    assert_close(adapt_channels(filters, channels), adapt_input_conv(channels, filters.clone()))


@pytest.mark.slow
def test_a_run_from_a_checkpoint_is_repeated_by_its_own_config(tmp_path):
    torch.save({"teacher": timm_vit(img_size=48, reg_tokens=1).state_dict()}, tmp_path / "dino.pth")
    settings = {
        "backbone.weights": f"{tmp_path}/dino.pth#heads=4#variance=measured",
        "data.train": "builtin:fashion-mnist#test",
        "train": {"steps": 2, "batch_size": 4, "device": "cpu"},
    }
    mte.pretrain("tiny/dino", settings, out=tmp_path / "first")
    mte.pretrain(tmp_path / "first" / "config.yaml", out=tmp_path / "second")
    first, second = (mte.load_backbone(tmp_path / run) for run in ("first", "second"))
    config, images = first.spec.backbone, torch.randn(2, 3, 32, 32)
    assert (config.dim, config.heads, config.registers, config.weights) == (16, 4, 1, None)
    assert torch.equal(first(images), second(images))
