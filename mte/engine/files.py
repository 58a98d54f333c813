"""Writes that a kill or a full disk cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mte.core.errors import UserError

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some disk space or mend the "
            "folder's permissions, and give the same command again."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which becomes `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every file system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
