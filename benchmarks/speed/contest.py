"""Times several loops in turn, each in a process of its own.

A loop that is not being timed is suspended with its loader's workers, so it can neither take a
core from the other side nor prepare batches for free. The caller only forks: it must not have used
CUDA or torch's thread pool, as neither survives a fork.
"""

import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

T = TypeVar("T")
SLICE = 0.1  # seconds


@dataclass(frozen=True)
class Order:
    """The least length of a round. Workers deliver in bursts, so it is made of whole turns."""

    turns: int = 1  # a turn is one step for each worker
    seconds: float = 0.0
    loading: bool = True  # otherwise a side trains on the batch that it has


@dataclass(frozen=True)
class Round:
    steps: int
    seconds: float  # a step
    cpu_seconds: float  # a step, in this process alone
    peak_gb: float  # since the start: allocated on the GPU, or else resident in this process


class Clock:
    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def steps(self, workers: int = 0) -> Iterator[bool]:
        """Yields before each step whether to load a batch, and waits for orders between rounds."""
        order, turn = Order(), 1
        while True:
            steps, start, cpu_start = 0, time.perf_counter(), time.process_time()
            while steps < order.turns * turn or time.perf_counter() - start < order.seconds:
                yield from [order.loading] * turn
                steps += turn
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
            self._parent.send(Round(steps, seconds / steps, cpu_seconds / steps, _peak_gb()))
            order = self._parent.recv()
            turn = max(workers, 1) if order.loading else 1


Loop = Callable[[Clock], None]


class Side:
    """A process, with all that it starts, that runs only until its next answer."""

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(work, theirs)
        )
        self._process.start()
        theirs.close()
        assert self._process.pid is not None
        self._group, self._granted = self._process.pid, 0.0
        os.setpgid(self._group, self._group)

    def answer(self) -> Any:
        with suppress(EOFError):
            # Workers inherit the pipe, so it can stay open after the process has died.
            while not self._pipe.poll(0.5) and self._process.is_alive():
                pass
            if self._pipe.poll():
                answer = self._pipe.recv()
                self._signal(signal.SIGSTOP)
                return answer
        self._log.seek(0)
        raise ChildProcessError(self._log.read().decode(errors="replace")[-3000:] or "Killed.")

    def run(self, order: Order) -> Round:
        self._signal(signal.SIGCONT)
        self._pipe.send(order)
        return self.answer()

    def begin(self, order: Order) -> None:
        """The round then advances only in calls of `advance`."""
        self._pipe.send(order)
        self._granted = 0.0

    def advance(self, seconds: float) -> Round | None:
        """Run for at most so long. Returns the round once it has ended, timed by its slices."""
        start = time.perf_counter()
        self._signal(signal.SIGCONT)
        ended = self._pipe.poll(seconds) or not self._process.is_alive()
        self._signal(signal.SIGSTOP)
        self._granted += time.perf_counter() - start
        if not ended:
            return None
        done = self.answer()
        return replace(done, seconds=self._granted / done.steps)

    def close(self) -> None:
        if not self._log.closed:
            self._signal(signal.SIGKILL)
            self._process.join()
            self._pipe.close()
            self._log.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._group, number)

    def _serve(self, work: Callable[[Connection], None], parent: Connection) -> None:
        os.setpgid(0, 0)  # as the parent does, whichever of the two comes first
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._pipe.close()
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        work(parent)


def in_child(function: Callable[[], T]) -> T:
    with closing(Side(lambda parent: parent.send(function()))) as side:
        return side.answer()


@contextmanager
def started(loops: Mapping[str, Loop], together: bool) -> Iterator[dict[str, Side]]:
    """Each loop after its first step, which is never timed."""
    with ExitStack() as stack:
        sides = {}
        for name, loop in loops.items():
            side = Side(lambda parent, loop=loop: loop(Clock(parent)))  # type: ignore[misc]
            sides[name] = stack.enter_context(closing(side))
            if not together:
                side.answer()
        for side in sides.values() if together else ():
            side.answer()
        yield sides


def alternate(sides: Mapping[str, Side], order: Order, repeats: int) -> dict[str, list[Round]]:
    """Every other time in reverse, so that a drifting machine favours no side."""
    rounds: dict[str, list[Round]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in reversed(rounds) if repeat % 2 else rounds:
            rounds[name].append(sides[name].run(order))
    return rounds


def interleave(sides: Mapping[str, Side], order: Order, repeats: int) -> dict[str, list[Round]]:
    """As `alternate`, but the sides swap within a round, every `SLICE` seconds.

    A shared machine's speed can halve from one second to the next, and so slows all sides alike.
    """
    rounds: dict[str, list[Round]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for side in sides.values():  # a side's own clock also runs while the others do
            side.begin(replace(order, seconds=order.seconds * len(sides)))
        while unfinished := [name for name in sides if len(rounds[name]) == repeat]:
            for name in unfinished:
                if (done := sides[name].advance(SLICE)) is not None:
                    rounds[name].append(done)
    return rounds


def race(
    sides: Mapping[str, Side], order: Order, repeats: int, on_gpu: bool
) -> dict[str, list[Round]]:
    """A GPU would work on while its process is suspended, so there sides swap only after rounds."""
    return (alternate if on_gpu else interleave)(sides, order, repeats)


def ratio(over: Sequence[Round], under: Sequence[Round], clock: str = "seconds") -> dict[str, Any]:
    """Of the times of neighbouring rounds: the median, and the lowest and highest."""
    ratios = [getattr(a, clock) / getattr(b, clock) for a, b in zip(over, under, strict=True)]
    return figure_of(ratios)


def figure_of(ratios: Sequence[float]) -> dict[str, Any]:
    return {"figure": statistics.median(ratios), "spread": [min(ratios), max(ratios)]}


def summary(rounds: Sequence[Round], batch: int) -> dict[str, float]:
    seconds = statistics.median(each.seconds for each in rounds)
    return {
        "images_per_second": batch / seconds,
        "step_ms": 1e3 * seconds,
        "cpu_ms_per_image": 1e3 * statistics.median(each.cpu_seconds for each in rounds) / batch,
        "peak_gb": rounds[-1].peak_gb,
        "timed_steps": sum(each.steps for each in rounds),
    }


def _peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
