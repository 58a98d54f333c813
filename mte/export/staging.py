"""Writes a file or a folder beside its destination, and moves it there only once it is whole."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from mte.core.errors import UserError


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to write to, which replaces `destination` if the block ends without an error."""
    target = destination.resolve()
    try:
        # In the nearest folder that exists, so that a failure leaves no new one behind.
        nearest = next(folder for folder in target.parents if folder.exists())
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=nearest))
        try:
            (scratch / "new").mkdir()
            yield scratch / "new" / target.name
            target.parent.mkdir(parents=True, exist_ok=True)
            _swap(scratch / "new" / target.name, target, aside=scratch / "old")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {destination}: {error.strerror or error}. "
            "Free some space or choose another place."
        ) from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    _write(path, save(copies, metadata={"format": "pt"}))


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    _write(path, (json.dumps(values, indent=2) + "\n").encode())


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _swap(new: Path, target: Path, aside: Path) -> None:
    if not (new.is_dir() and target.is_dir()):
        new.replace(target)  # which fails where a file would take a folder's place
        return
    target.rename(aside)
    try:
        new.rename(target)
    except BaseException:
        aside.rename(target)
        raise
