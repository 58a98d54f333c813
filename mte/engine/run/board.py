"""Writes scalars for TensorBoard through torch's writer, which other tools can follow."""

import threading
from collections.abc import Mapping
from pathlib import Path


class Board:
    """TensorBoard forgets what earlier files in `folder` hold from `first_step` on.

    An `OSError` in the writer's own thread is raised here, by that write or by the next.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils import tensorboard  # looked up late, since W&B patches it

        self._hook, threading.excepthook = threading.excepthook, self._report
        try:
            self._writer = tensorboard.SummaryWriter(folder, purge_step=first_step)
        except OSError:
            threading.excepthook = self._hook
            raise

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        try:
            self._writer.close()
        finally:
            threading.excepthook = self._hook

    def _report(self, died: threading.ExceptHookArgs) -> None:
        """Spares the user the thread's own traceback."""
        is_writer = type(died.thread).__module__.startswith("tensorboard")
        if not (is_writer and issubclass(died.exc_type, OSError)):
            self._hook(died)
