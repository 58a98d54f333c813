"""Prints the package's log on standard error, which keeps standard output for results."""

import logging
import sys


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar redirects the stream while it is shown.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages(level: int) -> None:
    logger = logging.getLogger("mte")
    logger.setLevel(level)
    logger.handlers = [_Messages()]
