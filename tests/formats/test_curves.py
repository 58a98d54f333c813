"""Every objective still computes what the first release did, step by step."""

import json
from pathlib import Path

import pytest

import mte
from tests.formats.commands import CURVES

STORED = json.loads((Path(__file__).parent / "v1/curves.json").read_text())


@pytest.mark.parametrize("name", CURVES)
def test_loss_and_gradient_norm_are_the_stored_ones(name, tmp_path):
    mte.pretrain(*CURVES[name], out=tmp_path)
    records = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    for figure, tolerance in (("loss", 1e-4), ("grad_norm", 1e-3)):
        curve = [record[figure] for record in records]
        assert curve == pytest.approx(STORED[name][figure], rel=tolerance)
