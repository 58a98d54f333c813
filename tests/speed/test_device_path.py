"""What a CPU can show of a step on a GPU, for the real objectives, views and readouts."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mte.data.loader import TrainLoader
from mte.engine.parallel.launch import Processes
from mte.engine.setup import move_to_device
from mte.engine.skipping import SkipCount
from mte.objectives import OBJECTIVES
from mte.recipe.loading import load_recipe
from mte.workflows.pretrain.assembly import assemble
from mte.workflows.pretrain.training import train_recipe
from tests.engine.jobs import TEACHER

CPU, META = torch.device("cpu"), torch.device("meta")


def recipe(objective, **changes):
    values = {
        "data": {"train": "builtin:fashion-mnist#test", "workers": 0, "mean": 0.5, "std": 0.5},
        "backbone.drop_path": 0.1,
        "train": {"steps": 4, "batch_size": 4, "log_every": 100},
    }
    if objective == "distill":
        values["teacher.weights"] = str(TEACHER)
    return load_recipe(f"tiny/{objective}", values | changes)


class Operations(TorchDispatchMode):
    """Each operation's name, with the tensors that it was given."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.calls.append((function.__name__.split(".")[0], tensors))
        return function(*args, **kwargs or {})


def one_pass(learner, batch):
    loss, _, observed, _ = learner.run_pass(batch, 0.0)
    loss.backward()
    learner.commit(loss.isfinite(), [observed])
    return loss


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_pass_stays_on_its_device_and_reads_nothing_back(objective):
    """Meta tensors hold no values, so `.item()` and any shape that depends on values raise."""
    run = assemble(recipe(objective), Processes(META))
    move_to_device(run.learner, SkipCount(scales_loss=False), META)
    with Operations() as operations:
        assert one_pass(run.learner, next(run.loader.batches(0, 1))).is_meta

    # Meta kernels are lenient about this; CUDA's raise, or copy and wait.
    mixed = {
        name
        for name, tensors in operations.calls
        if any(x.is_meta for x in tensors) and any(x.is_cpu and x.ndim for x in tensors)
    }
    assert not mixed


@pytest.mark.parametrize("position", ["learned", "rope"])
def test_attention_meets_the_conditions_of_the_flash_kernel(position, monkeypatch):
    """Half precision, no mask tensor and contiguous heads, with auxiliary tokens and masks."""
    monkeypatch.setattr("mte.backbones.attention._FEW_QUERIES", {})  # which are for a CPU alone
    run = assemble(recipe("ibot", **{"backbone.position": position}), Processes(CPU))
    batch = next(run.loader.batches(0, 1))
    with Operations() as operations:
        run.learner.run_pass(batch, 0.0, lambda: torch.autocast("cpu", torch.bfloat16))

    calls = [tensors for name, tensors in operations.calls if "flash_attention" in name]
    passes = 2 + (batch.local_views is not None)
    # In each block, once for the ordinary tokens and once for the auxiliary ones.
    assert len(calls) == 2 * passes * run.recipe.backbone.depth
    for tensors in calls:
        assert [(x.dtype, x.ndim, x.stride(-1)) for x in tensors] == [(torch.bfloat16, 4, 1)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["ibot", "moby", "supervised"])
def test_an_unlogged_step_of_a_real_run_never_waits_for_the_device(
    objective, tmp_path, monkeypatch
):
    """On a GPU, CUDA itself is asked too."""
    operations, starts, batches = Operations(), [], TrainLoader.batches
    on_gpu = torch.cuda.is_available()
    if not on_gpu:  # torch reads the labels to check their range on a CPU alone
        monkeypatch.setattr("torch.nn.functional.one_hot", lambda x, n: torch.eye(n).long()[x])

    def watched(loader, start, stop):
        stream = batches(loader, start, stop)
        for step in range(start, stop):
            starts.append(len(operations.calls))
            if on_gpu:
                torch.cuda.set_sync_debug_mode("error" if step == 2 else "default")
            yield next(stream)

    try:
        with patch.object(TrainLoader, "batches", watched), operations:
            train_recipe(recipe(objective), tmp_path / "run")
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")

    def reads(step):
        waits = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
        calls = operations.calls[starts[step] : starts[step + 1]]
        return {name for name, tensors in calls if name in waits and tensors[0].is_cuda == on_gpu}

    assert reads(0)  # the first step is logged
    assert not reads(2)
