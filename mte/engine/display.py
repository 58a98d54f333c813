"""Shows a run's progress: a bar on a terminal, and elsewhere a plain line now and then."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from threading import Event, Thread
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mte.core.messages import reader_may_leave

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 30


class Display:
    def __init__(self, start: int, total: int, shown: bool) -> None:
        self._total = total
        self._shown = shown and logger.isEnabledFor(logging.INFO)
        self._figures = ""
        self._first: tuple[int, float] | None = None  # the first step is slow, and not timed
        self._drawn = -float("inf")
        self._bar: Progress | None = None
        if self._shown and sys.stderr.isatty():
            # No refresh thread: a loader worker forked while it held a lock would hang.
            self._bar = Progress(
                BarColumn(bar_width=None),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(self._status(start), total=total, completed=start)
            self._bar.start()

    def note(self, record: Mapping[str, float]) -> None:
        self._figures = f"  loss {record['loss']:.4g}  {record['images_per_second']:,.0f} images/s"

    def announce(self, step: int, figures: Mapping[str, float]) -> None:
        """Monitors' figures always get a line of their own."""
        if self._shown and figures:
            text = "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
            logger.info(f"step {step}/{self._total}  {text}")

    @contextmanager
    def compiling(self) -> Iterator[None]:
        start, done = monotonic(), Event()

        def remind() -> None:
            while not done.wait(_SECONDS_BETWEEN_LINES):
                logger.info(f"Still compiling, after {monotonic() - start:.0f} seconds.")

        if self._shown:
            logger.info("Compiling the step, which can take minutes. train.compile=false skips it.")
            Thread(target=remind, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def advance(self, step: int) -> None:
        now = monotonic()
        self._first = self._first or (step, now)
        pause = _SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_DRAWS
        if not self._shown or (now - self._drawn < pause and step < self._total):
            return
        self._drawn = now
        if self._bar is None:
            logger.info(self._status(step))
        else:
            with reader_may_leave():
                status = self._status(step)
                self._bar.update(self._task, completed=step, description=status, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            with reader_may_leave():
                self._bar.stop()

    def _status(self, step: int) -> str:
        status = f"step {step}/{self._total}{self._figures}"
        if self._first is None or step in (self._first[0], self._total):
            return status
        seconds_per_step = (monotonic() - self._first[1]) / (step - self._first[0])
        return f"{status}  {timedelta(seconds=round(seconds_per_step * (self._total - step)))} left"
