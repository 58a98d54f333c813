import pytest
import torch
from lightly.utils.scheduler import cosine_schedule
from torch.optim.lr_scheduler import CosineAnnealingLR

from mte.engine.config import OptimizerConfig, TeacherConfig
from mte.engine.schedules import Schedules


def schedules(total=100, **options):
    return Schedules(OptimizerConfig(**options), TeacherConfig(momentum=0.99), 1024, total)


def test_the_rate_rises_linearly_and_then_follows_torchs_cosine():
    ours = schedules(lr=5e-4, final_lr=1e-5, warmup=0.1)
    assert [ours.lr(step) for step in (0, 5, 10)] == pytest.approx([0, 1e-3, 2e-3])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2e-3)
    theirs = CosineAnnealingLR(optimizer, T_max=90, eta_min=1e-5)
    for step in range(10, 100):
        assert ours.lr(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_decay_and_momentum_follow_lightlys_cosine():
    ours = schedules(weight_decay=0.04, final_weight_decay=0.4)
    for step in range(100):  # lightly counts the end point, one step after our last, as a step
        assert ours.weight_decay(step) == pytest.approx(cosine_schedule(step, 101, 0.04, 0.4))
        assert ours.momentum(step) == pytest.approx(cosine_schedule(step, 101, 0.99, 1))


def test_edge_cases():
    assert schedules(lr=0.1, lr_batch_size=None, total=1).lr(0) == 0.1
    assert schedules(lr=0, final_lr=1e-6).lr(99) == 0
    assert schedules(weight_decay=0.1).weight_decay(50) == 0.1
