"""timm's models behind the backbone seam, and the user's own."""

import copy
from pathlib import Path

import pytest
import timm
import torch

from mte.backbones.config import BackboneConfig
from mte.backbones.timm_adapter import TimmBackbone
from mte.backbones.vit import VisionTransformer
from mte.cli.main import main
from mte.core.backbone import Backbone, PatchMask
from mte.core.errors import UserError
from mte.models.building import build_backbone, resize_backbone, resolved_spec
from mte.models.loading import load_backbone
from tests.backbones.small import SWIN, SWIN_ARGS, gradients, save_example, shaken, swin, timm_spec

THIN = {"embed_dim": 16, "depth": 2, "num_heads": 2}
# By name: arguments, the grid at 64 × 96 pixels, and the number of blocks.
MODELS = {
    "test_resnet": ({}, (2, 3), 4),
    "convnext_atto": ({"dims": [8, 8, 16, 16], "depths": [1, 1, 2, 1]}, (2, 3), 5),
    SWIN: (SWIN_ARGS, (8, 12), 4),
    "vit_base_patch16_clip_224": (THIN, (4, 6), 2),
    "deit_tiny_distilled_patch16_224": (THIN, (4, 6), 2),
    "vit_base_patch16_siglip_224": (THIN, (4, 6), 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_features_are_stock_timms_and_every_parameter_trains(name):
    args, grid, blocks = MODELS[name]
    backbone = build_backbone(timm_spec(name, (64, 96), channels=2, args=args))
    assert isinstance(backbone, TimmBackbone)
    stock = timm.create_model(name, **backbone.arguments)
    stock.load_state_dict(shaken(backbone, 0.05).model.state_dict())
    for size in ((32, 32), (64, 96)):
        images = torch.randn(2, 2, *size)
        tokens = backbone.encode(images)
        torch.testing.assert_close(tokens.global_token, stock(images))
        assert tokens.grid == backbone.grid(size)
    assert tokens.grid == grid
    assert tokens.patches.shape == (2, grid[0] * grid[1], backbone.dim)
    assert len(gradients(backbone, tokens.global_token)) == len(list(stock.parameters()))
    assert len(backbone.repeated_blocks()) == blocks
    assert {backbone.layer_of(n) for n, _ in backbone.named_parameters()} >= set(range(blocks + 1))
    first = set(backbone.patch_embedding().parameters())
    assert {backbone.layer_of(n) for n, p in backbone.named_parameters() if p in first} == {0}
    torch.testing.assert_close(
        backbone.forward_intermediates(images, 2, norm=True),
        stock.forward_intermediates(images, 2, norm=True),
    )


@pytest.mark.parametrize("name", ["test_resnet", SWIN])
def test_the_global_token_is_the_patch_mean(name):
    backbone = build_backbone(timm_spec(name, (64, 96), args=MODELS[name][0]))
    tokens = backbone.encode(torch.randn(2, 3, 64, 96))
    torch.testing.assert_close(tokens.global_token, tokens.patches.mean(1))
    assert (backbone.pool, backbone.takes_extra_tokens) == ("mean", False)


def test_a_head_that_widens_the_features_is_left_out_and_frozen():
    backbone = build_backbone(timm_spec("mobilenetv3_small_050", (64, 64)))
    tokens = backbone.encode(torch.randn(2, 3, 64, 64))
    torch.testing.assert_close(tokens.global_token, tokens.patches.mean(1))
    frozen = dict(backbone.named_parameters()).keys() - gradients(backbone, tokens.global_token)
    assert frozen == {"model.conv_head.weight", "model.conv_head.bias"}


def test_probing_a_model_leaves_its_modes_and_statistics():
    backbone = build_backbone(timm_spec("test_resnet"))
    backbone.model.layer1.eval()
    before, modes = copy.deepcopy(backbone.state_dict()), [m.training for m in backbone.modules()]
    assert backbone.grid((64, 40)) == (2, 2)
    torch.testing.assert_close(backbone.state_dict(), before, atol=0, rtol=0)
    assert [m.training for m in backbone.modules()] == modes
    assert backbone.model.bn1.num_batches_tracked == 0
    assert backbone.training


def test_downsampling_belongs_to_the_next_block():
    layer_of = swin().layer_of
    assert layer_of("model.patch_embed.norm.weight") == 0
    assert layer_of("model.layers.0.blocks.1.attn.relative_position_bias_table") == 2
    assert layer_of("model.layers.1.downsample.reduction.weight") == 3
    assert layer_of("model.norm.weight") == 5


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_drop_path_is_the_recipes_and_not_the_constructors_default(rate):
    last = swin(drop_path=rate).repeated_blocks()[-1]
    assert getattr(last.drop_path1, "drop_prob", 0.0) == pytest.approx(rate)


@pytest.mark.parametrize("size", [(32, 48), (20, 12), (4, 4)])
def test_swin_takes_crops_that_its_windows_do_not_tile(size):
    backbone, images = shaken(swin()), torch.randn(2, 3, *size)
    stock = timm.create_model(SWIN, **backbone.arguments)
    stock.load_state_dict(backbone.model.state_dict())
    tokens, maps = backbone.encode(images), stock.forward_features(images)
    torch.testing.assert_close(tokens.patches, maps.flatten(1, 2))
    assert tokens.grid == backbone.grid(size) == maps.shape[1:3]


@pytest.mark.parametrize("size", [(16, 24), (12, 20)])
def test_nothing_leaks_from_a_masked_cell_of_swin(size):
    backbone, images = shaken(swin("cpe")), torch.randn(2, 3, *size, requires_grad=True)
    token = torch.zeros(backbone.mask_dim, requires_grad=True)
    mask = PatchMask((torch.arange(6) == 5).expand(2, -1), token)
    backbone.encode(images, mask=mask).patches.square().sum().backward()
    hidden = torch.zeros(size, dtype=torch.bool)
    hidden[8:, 16:] = True
    assert torch.equal(images.grad.abs().sum((0, 1)) == 0, hidden)
    assert token.grad.any()


def test_last_blocks_of_swin_are_those_of_its_last_stage():
    backbone, images = shaken(swin()), torch.randn(2, 3, 32, 48)
    model, (earlier, last) = backbone.model, backbone.encode_last(images, 4)
    x = model.layers[1].downsample(model.layers[0](model.patch_embed(images)))
    expected = model.norm(model.layers[1].blocks[0](x)).flatten(1, 2)
    torch.testing.assert_close((earlier.patches, last.global_token), (expected, backbone(images)))


def test_a_resized_swin_keeps_windows_that_its_first_size_had_shrunk():
    spec = timm_spec(SWIN, (16, 16), args=SWIN_ARGS | {"window_size": 4})
    backbone, images = shaken(build_backbone(spec)), torch.randn(1, 3, 64, 64)
    resized, spec = resize_backbone(backbone, spec, (64, 64))
    rebuilt = build_backbone(spec)
    rebuilt.load_state_dict(resized.state_dict())
    assert torch.equal(rebuilt(images), backbone(images))


@pytest.mark.parametrize(
    "name", ["deit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2", "deit3_small_patch16_224"]
)
def test_a_plain_timm_vit_becomes_ours(name):
    args = THIN | {"patch_size": 4, "img_size": 8, "mlp_ratio": 2.3}
    backbone = build_backbone(timm_spec(name, (8, 8), args=args))
    assert isinstance(backbone, VisionTransformer)
    stock = shaken(timm.create_model(name, num_classes=0, **args))
    weights = stock.state_dict()
    table = weights.pop("pos_embed")
    table = torch.nn.functional.pad(table, (0, 0, backbone.prefix + 4 - table.shape[1], 0))
    backbone.load_state_dict(weights | {"position.learned.table": table})
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(backbone(images), stock(images))


@pytest.mark.parametrize(
    "args",
    [
        {"qkv_bias": False},
        {"act_layer": "gelu_tanh"},
        {"global_pool": "avg"},
        {"attn_drop_rate": 0.1},
        {"norm_layer": "rmsnorm"},
    ],
    ids=str,
)
def test_a_vit_with_anything_more_stays_timms(args):
    spec = resolved_spec(timm_spec("vit_tiny_patch16_224", args=THIN | args))
    assert (spec.backbone.name, spec.backbone.position) == ("vit_tiny_patch16_224", ("none",))


def test_vit_keys_under_another_name_are_reported_once(caplog):
    resolved_spec(resolved_spec(timm_spec("test_resnet", depth=2)))
    assert caplog.text.count("no effect: backbone.depth.") == 1


@pytest.mark.parametrize(
    ("name", "args", "size", "remedy"),
    [
        (SWIN, SWIN_ARGS, (18, 18), "Use 16 or 20"),
        ("convnext_atto", MODELS["convnext_atto"][0], (16, 16), "Use 32"),
        ("vit_base_patch16_clip_224", THIN, (24, 24), "Use 16 or 32"),
        ("gmlp_ti16_224", {}, (16, 16), "Use 32"),
    ],
)
def test_a_size_that_does_not_work_is_refused_with_ones_that_do(name, args, size, remedy):
    backbone = build_backbone(timm_spec(name, args=args))
    with pytest.raises(UserError, match=rf"{remedy}\.$"):
        backbone.grid(size)
    with pytest.raises(UserError, match=rf"{remedy}\.$"):
        backbone(torch.randn(2, 3, *size))


class Unfinished(Backbone):
    def __init__(self, image_size, channels):
        super().__init__()


class WithoutDim(Unfinished):
    encode = grid = None


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("resnet_18", {}, "Did you mean 'resnet18'"),
        ("resnet18.nope", {}, "after the dot"),
        ("timm:resnet18", {}, "backbone.weights=timm:NAME"),
        ("hf-hub:timm/resnet18", {}, "backbone.weights=timm:NAME"),
        ("resnet18", {"args": {"pretrained": True}}, "backbone.weights=timm:NAME"),
        ("resnet18", {"args": {"widht": 2}}, "widht"),
        (SWIN, {"args": SWIN_ARGS | {"window_sise": 2}}, "window_sise"),
        (SWIN, {"args": SWIN_ARGS | {"num_heads": [1]}}, "Check backbone.args"),
        ("pit_ti_224", {"args": {"depth": [1, 1, 1]}}, "class tokens only"),
        ("nowhere:Net", {}, "cannot import 'nowhere'"),
        (f"{__name__}:Unfinished", {}, "Define encode and grid"),
        (f"{__name__}:WithoutDim", {}, "Set self.dim"),
        (f"{__name__}:WithoutDim", {"drop_path": 0.1}, "drop_path"),
    ],
)
def test_what_cannot_be_built_is_refused(name, keys, message):
    with pytest.raises(UserError, match=message):
        build_backbone(timm_spec(name, **keys))


def test_the_docs_name_every_key():
    page = (Path(__file__).parents[2] / "docs/reference/backbones.md").read_text(encoding="utf-8")
    assert [key for key in BackboneConfig.model_fields if f"`backbone.{key}`" not in page] == []


@pytest.mark.slow
def test_the_docs_own_backbone_trains_and_reloads(tmp_path, monkeypatch):
    command = save_example("backbones.md", "my_backbones.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main([*command, "train.steps=2", "data.workers=0"])
    encoder = load_backbone(command[command.index("--out") + 1])
    assert encoder(torch.randn(2, encoder.spec.channels, 32, 32)).shape == (2, 48)
