"""What is counted and not timed: a step's operator calls, and the memory of its heads."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from mte.core.compiling import compiled
from mte.engine.parallel.launch import start_processes
from mte.engine.precision import autocast
from mte.engine.setup import move_to_device
from mte.engine.skipping import SkipCount
from mte.recipe.loading import Recipe
from mte.workflows.pretrain.assembly import assemble

from . import ours

_COMPILED = ("Torch-Compiled Region", "CompiledFunction")


class _ProfilingClock:
    def steps(self, workers: int) -> Iterator[bool]:
        yield from [True] * 2  # the first is logged, and compiles
        with profile(activities=[ProfilerActivity.CPU]) as self.profile:
            yield True
        raise InterruptedError


def operator_calls(recipe: Recipe, threads: int) -> dict[str, dict[str, int]]:
    """Those that the training process makes in one step, outside compiled regions, by name.

    `views` only describe memory anew, and give a device nothing to do.
    """
    clock: Any = _ProfilingClock()
    with suppress(InterruptedError):
        ours.train(recipe, 1000, threads, clock)
    calls: dict[str, Counter[str]] = {"calls": Counter(), "views": Counter()}
    for event in clock.profile.events():
        if event.name.startswith("aten::") and not _is_within(event.cpu_parent):
            name = event.name.removeprefix("aten::")
            calls["views" if _is_view(name) else "calls"][name] += 1
    return {kind: dict(counts.most_common()) for kind, counts in calls.items()}


def _is_within(event: Any) -> bool:
    """Another operator, or a compiled region."""
    if event is None:
        return False
    return event.name.startswith(("aten::", *_COMPILED)) or _is_within(event.cpu_parent)


def _is_view(name: str) -> bool:
    operator = getattr(torch.ops.aten, name)
    may_copy = name in ("to", "contiguous", "reshape", "flatten", "pin_memory")
    return not may_copy and any(getattr(operator, each).is_view for each in operator.overloads())


def pass_gb(recipe: Recipe, threads: int) -> float:
    """What a forward and backward pass add to the memory in use, the gradients included."""
    torch.set_num_threads(threads)
    processes = start_processes(recipe.train.device)
    run, device = assemble(recipe, processes), processes.device
    move_to_device(run.learner, SkipCount(scales_loss=False), device)
    batch, precision = next(run.loader.batches(0, 1)), recipe.train.precision
    run_pass = partial(run.learner.run_pass, batch, 0.0, partial(autocast, precision, device))
    with compiled() if recipe.train.compile else nullcontext() as compiler:
        run_pass().loss.backward()  # which compiles
        run.learner.student.zero_grad()
        before = _in_use(device)
        run_pass().loss.backward()
    if compiler and compiler.failures:
        raise RuntimeError(compiler.failures[0])
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM")
    return (peak - before) / 1e9


def _in_use(device: torch.device) -> int:
    """In bytes. The peak starts again from here."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _resident("VmRSS")


def _resident(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
