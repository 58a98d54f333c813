"""Prints the package's log on standard error, which keeps standard output for results."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mte.core.errors import explaining_memory

_LOGGER = logging.getLogger("mte")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with reader_may_leave():
            # Looked up each time, because a progress bar redirects the stream while it is shown.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages() -> None:
    _LOGGER.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    _LOGGER.handlers = [_Messages()]


@contextmanager
def called_by_user() -> Iterator[None]:
    """Decorates a public function. It shows its progress, unless the caller has set up logging."""
    unattended = not _LOGGER.hasHandlers() and _LOGGER.level == logging.NOTSET
    if unattended:
        show_messages()
    try:
        with explaining_memory():
            yield
    finally:
        if unattended:
            _LOGGER.handlers = []
            _LOGGER.setLevel(logging.NOTSET)


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """A closed pipe or terminal counts as a hang-up, on which a run saves and stops."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if hasattr(signal, "SIGHUP") and callable(signal.getsignal(signal.SIGHUP)):
            signal.raise_signal(signal.SIGHUP)
