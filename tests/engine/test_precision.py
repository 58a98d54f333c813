import pytest
import torch

from mte.core.errors import UserError
from mte.engine.precision import LossScale, choose_precision
from tests.engine.toy import run

CPU = torch.device("cpu")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_near_float32_and_keeps_float32_weights(tmp_path, precision):
    options = {"optimizer": {"clip": 0.05, "clip_per": "tensor"}, "steps": 2, "device": "auto"}
    exact, _, expected = run(tmp_path / "a", precision="fp32", **options)
    learner, _, records = run(tmp_path / "b", precision=precision, **options)
    assert records[0]["loss"] != expected[0]["loss"]
    assert records[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.05)
    torch.testing.assert_close(learner.tensors(), exact.tensors(), atol=0.02, rtol=0)


def test_the_loss_scale_moves_as_torchs_does(monkeypatch):
    monkeypatch.setattr(LossScale, "GROWTH_INTERVAL", 3)
    ours, scale, tracker = LossScale(), torch.tensor([2.0**16]), torch.zeros(1, dtype=torch.int32)
    for overflowed in torch.rand(40) < 0.3:
        ours.update(overflowed)
        torch._amp_update_scale_(scale, tracker, overflowed.float().view(1), 2.0, 0.5, 3)
        assert ours.value == scale


def test_the_launchers_precision_is_taken_unless_it_contradicts_the_recipe(monkeypatch):
    assert choose_precision("auto", CPU) == "fp32"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert choose_precision("auto", CPU) == choose_precision("bf16", CPU) == "bf16"
    with pytest.raises(UserError, match="contradicts"):
        choose_precision("fp32", CPU)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(UserError, match="not supported"):
        choose_precision("auto", CPU)
