"""What detectors and segmenters read from a backbone."""

import re
from pathlib import Path

import pytest
import torch

import mte
from tests.models.samples import RESNET, SWIN, small_encoder

THREE_STAGES = SWIN["args"] | {"depths": [1, 1, 1], "num_heads": [1, 1, 1]}
KINDS = {
    "vit": {"depth": 3, "options": {"learned": {"antialias": True}}},
    "resnet": RESNET,
    "swin": SWIN | {"args": THREE_STAGES},
    "dinov3": {
        "name": "vit_small_patch16_dinov3",
        "args": {"embed_dim": 16, "depth": 3, "num_heads": 2},
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_feature_info_describes_the_intermediate_maps(kind):
    encoder = small_encoder(**KINDS[kind])
    maps = encoder.forward_intermediates(torch.randn(1, 3, 64, 64), intermediates_only=True)
    for info in (encoder.feature_info, encoder.backbone.feature_info):
        assert info.channels() == [level.shape[1] for level in maps]
        assert info.reduction() == [64 // level.shape[2] for level in maps]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_docs_detector_trains_an_export(kind, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reference/backbones.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(# pyramid.py\n.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    small_encoder(**KINDS[kind]).save("run")
    mte.export_backbone("run", format="timm", out="exported")
    example = {}
    exec(code, example)
    target = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}
    sum(example["detector"]([torch.rand(3, 64, 64)], [target]).values()).backward()
    assert next(example["pyramid"].body.parameters()).grad.any()
