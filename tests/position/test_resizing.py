import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mte.core.errors import UserError
from mte.models.building import build_backbone, resize_backbone
from mte.position.resizing import resize_table
from tests.backbones.small import swin_spec, vit_spec

grids = st.tuples(st.integers(1, 9), st.integers(1, 9))


def table_of(backbone):
    return backbone.position.schemes[0].table.detach()


@settings(max_examples=40)
@given(old=grids, new=grids, antialias=st.booleans(), prefix=st.integers(0, 2))
def test_resizing_is_bicubic_and_leaves_the_prefix(old, new, antialias, prefix):
    table = torch.randn(1, prefix + old[0] * old[1], 3, generator=torch.Generator().manual_seed(0))
    maps = table[:, prefix:].mT.reshape(1, 3, *old)
    if antialias:  # by Pillow, which torch follows except on a grid of one column
        planes = (Image.fromarray(plane.numpy()) for plane in maps[0].contiguous())
        maps = torch.tensor(np.array([[p.resize(new[::-1], Image.BICUBIC) for p in planes]]))
    else:
        maps = F.interpolate(maps, new, mode="bicubic")
    expected = torch.cat([table[:, :prefix], maps.flatten(2).mT], 1)
    torch.testing.assert_close(resize_table(table, old, new, antialias), expected)


def test_resizing_ignores_autocast():
    table = torch.randn(1, 12, 8)
    with torch.autocast("cpu", torch.bfloat16):
        resized = resize_table(table, (3, 4), (2, 2), True)
    assert torch.equal(resized, resize_table(table, (3, 4), (2, 2), True))


def test_white_noise_keeps_three_quarters_of_its_variance():
    noise = torch.randn(1, 196, 768)
    k = resize_table(noise, (14, 14), (28, 28), antialias=False).var() / noise.var()
    assert k == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("name", ["learned", "sincos"], ids=["random", "smooth"])
@pytest.mark.parametrize("size", [(112, 112), (56, 80), (24, 24)])
def test_measured_correction_restores_the_variance(name, size):
    spec = vit_spec(name, size=(56, 56), depth=1)
    backbone = build_backbone(spec)
    before = table_of(backbone).clone()
    after = table_of(resize_backbone(backbone, spec, size, "measured")[0])
    assert after[:, 1:].var() / before[:, 1:].var() == pytest.approx(1, abs=0.01)
    assert torch.equal(after[:, 0], before[:, 0])
    assert torch.equal(table_of(backbone), before)


@pytest.mark.parametrize(("size", "k"), [((16, 24), 0.7295), ((8, 24), 0.7295**0.5)])
def test_constant_correction_is_the_papers_for_each_axis_that_grows(size, k):
    backbone = build_backbone(spec := vit_spec())
    off, constant = (
        table_of(resize_backbone(backbone, spec, size, variance)[0])
        for variance in ("off", "constant")
    )
    torch.testing.assert_close(constant, torch.cat([off[:, :1], off[:, 1:] / k**0.5], 1))


@pytest.mark.parametrize("variance", ["off", "constant", "measured"])
def test_an_unchanged_grid_changes_nothing(variance):
    backbone = build_backbone(spec := vit_spec())
    resized, same = resize_backbone(backbone, spec, spec.image_size, variance)
    assert torch.equal(table_of(resized), table_of(backbone))
    assert same == spec


def test_a_table_of_zeros_stays_zero():
    assert not resize_table(torch.zeros(1, 4, 8), (2, 2), (3, 3), True, "measured").any()


def test_every_stage_of_swin_is_corrected():
    backbone = build_backbone(spec := swin_spec("mpvg"))
    resized, _ = resize_backbone(backbone, spec, (64, 64), "measured")
    before, after = backbone.position["mpvg"].table1, resized.position["mpvg"].table1
    assert after.shape == (1, 64, 16)
    torch.testing.assert_close(after.var(), before.var())


def test_a_correction_without_a_table_is_reported(caplog):
    resize_backbone(build_backbone(spec := vit_spec()), spec, (16, 16), "measured")
    assert not caplog.text
    resize_backbone(build_backbone(spec := vit_spec("rope")), spec, (16, 16), "measured")
    assert "changes nothing" in caplog.text


@pytest.mark.parametrize(
    ("size", "variance", "message"),
    [
        ((4, 4), "constant", "Use 'measured' or 'off'"),
        ((16, 16), "mesured", "Did you mean 'measured'"),
        ((18, 18), "off", "Use 16 or 20"),
    ],
)
def test_refusals(size, variance, message):
    with pytest.raises(UserError, match=message):
        resize_backbone(build_backbone(spec := vit_spec()), spec, size, variance)
