"""How fast the steps go, and how much of their time is spent waiting for data."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from mte.core.batch import Batch
from mte.core.collectives import gather
from mte.engine.parallel.launch import Processes

logger = logging.getLogger(__name__)

# Advice is given once, when waiting has taken both this share of the time and this many seconds.
_DATA_BOUND_SHARE = 0.3
_DATA_BOUND_SECONDS = 10


class Pace:
    """A clock that runs only during steps, and not during logging, monitors or checkpoints."""

    def __init__(self, processes: Processes, batch_size: int, earlier_seconds: float) -> None:
        self.seconds = earlier_seconds  # of the whole run, earlier sittings included
        self._processes, self._batch_size = processes, batch_size
        self._steps, self._busy, self._waited = 0, 0.0, 0.0  # since the last reading
        self._settled: tuple[float, float] | None = None  # busy and waited, after the first one
        self._advised = False
        self._sitting, self._saving = 0.0, 0.0

    def take(self, batches: Iterator[Batch], count: int) -> Iterator[Batch]:
        for _ in range(count):
            start = perf_counter()
            batch = next(batches, None)
            self._waited += perf_counter() - start
            if batch is None:
                raise RuntimeError("The batches ended before the run did.")
            yield batch

    @contextmanager
    def step(self, then_pause: bool, counts: bool = True) -> Iterator[None]:
        """Before a pause, the work still queued on a GPU is waited for, and so counted.

        The step that compiles `counts` for nothing in the run's seconds, which studies compare.
        """
        start = perf_counter()
        yield
        if then_pause and self._processes.device.type == "cuda":
            torch.cuda.synchronize(self._processes.device)
        elapsed = perf_counter() - start
        self._steps += 1
        self._busy += elapsed
        self._sitting += elapsed
        self.seconds += elapsed if counts else 0

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._saving += perf_counter() - start

    def read(self) -> dict[str, float]:
        """Figures since the last reading. All processes call it; the longest wait is reported."""
        share = self._waited / self._busy
        if self._processes.count > 1:
            share = gather(torch.tensor([share], device=self._processes.device)).max().item()
        speed = self._steps * self._batch_size / self._busy
        self._advise(self._busy, share * self._busy)
        self._steps, self._busy, self._waited = 0, 0.0, 0.0
        # Over the whole sitting, since most readings follow no checkpoint.
        saving = self._saving / (self._saving + self._sitting)
        return {"images_per_second": speed, "data_wait": share, "save_wait": saving}

    def _advise(self, busy: float, waited: float) -> None:
        if self._settled is None:  # the first reading includes the workers' start
            self._settled = (0, 0)
            return
        busy, waited = self._settled = self._settled[0] + busy, self._settled[1] + waited
        if self._advised or waited < max(_DATA_BOUND_SECONDS, _DATA_BOUND_SHARE * busy):
            return
        self._advised = True
        if self._processes.is_main:
            logger.warning(
                f"Training spends {waited / busy:.0%} of its time waiting for data. If there are "
                "idle CPU cores, raise data.workers. Otherwise store the images smaller or on a "
                "faster disk, or give the job more cores."
            )
