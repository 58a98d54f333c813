"""Keeps a run's checkpoints and metrics in step with each other, across all processes."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from mte.core.errors import UserError
from mte.engine.config import Precision
from mte.engine.parallel.launch import Processes, on_main
from mte.engine.parallel.strategy import Strategy
from mte.engine.run.checkpoints import (
    Checkpoint,
    Progress,
    newest_whole_checkpoint,
    write_checkpoint,
)
from mte.engine.run.folder import RunFolder
from mte.engine.run.metrics import MetricsLog
from mte.engine.run.snapshot import restore_modules, restore_optimizer, take_snapshot

logger = logging.getLogger(__name__)

Listener = Callable[[dict[str, Any]], object]  # gets each logged record, on the main process


class Recorder:
    """All processes make every call together, and only the main one writes."""

    _metrics: MetricsLog  # on the main process, while recording

    def __init__(
        self,
        folder: RunFolder,
        modules: nn.Module,
        processes: Processes,
        precision: Precision,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self._listeners = listeners
        self._folder, self._modules = folder, modules
        self._processes, self._precision = processes, precision
        self._checkpoint: Checkpoint | None = None

    def restore_modules(self) -> tuple[int, float]:
        """Load the newest whole checkpoint, if any. Returns its step and its seconds."""
        newest = on_main(lambda: newest_whole_checkpoint(self._folder.checkpoints))
        if newest is None:
            return 0, 0.0
        self._checkpoint = Checkpoint(self._folder.checkpoints / newest.name)
        restore_modules(self._modules, self._checkpoint)
        return self._checkpoint.progress.step, self._checkpoint.progress.seconds

    @contextmanager
    def recording(self, strategy: Strategy, keep: int) -> Iterator[None]:
        """Restores the optimiser too, and forgets the metrics of steps after the checkpoint."""
        self._strategy, self._keep = strategy, keep
        first_step = 0
        if self._checkpoint is not None:
            restore_optimizer(strategy, self._checkpoint)
            first_step = self._checkpoint.progress.step + 1
            before = self._checkpoint.progress.precision
            self._checkpoint = None  # an open file would keep its disk space after pruning
            if before != self._precision and self._processes.is_main:
                logger.warning(f"The run began in {before}, and continues in {self._precision}.")
        on_main(lambda: self._open_metrics(first_step))
        try:
            yield
        finally:
            if self._processes.is_main:
                self._metrics.close()

    def log(self, step: int, figures: Mapping[str, float], at_start: Mapping[str, float]) -> None:
        record = on_main(lambda: self._metrics.write(step, figures, at_start))
        for listener in self._listeners if self._processes.is_main else ():
            listener(dict(record))

    def save(self, step: int, seconds: float) -> None:
        tensors = take_snapshot(self._modules, self._strategy)
        on_main(lambda: self._write(tensors, Progress(step, seconds, self._precision)))

    def _open_metrics(self, first_step: int) -> None:
        self._metrics = MetricsLog(self._folder.metrics, self._folder.tensorboard, first_step)

    def _write(self, tensors: Mapping[str, Tensor], progress: Progress) -> None:
        for name, _ in self._modules.named_parameters(remove_duplicate=False):
            if name in tensors and not tensors[name].isfinite().all():
                raise UserError(
                    f"After step {progress.step}, {name} is not finite, so it was not saved and "
                    "earlier checkpoints stay. Lower optimizer.lr, and start again in a new --out."
                )
        self._metrics.flush()
        write_checkpoint(self._folder.checkpoints, tensors, progress, self._keep)
