"""A run's folder: who may write to it, and whether a command may continue what it holds."""

import io
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout
from ruamel.yaml import YAML
from torch import OutOfMemoryError

from mte.core.errors import UserError
from mte.engine.files import PARTIAL, write_text, writing
from mte.engine.launch import abandon_processes, on_all, on_main
from mte.engine.metrics import read_records

FORMAT_VERSION = 1
_LITTER = {".lock", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_ELSEWHERE = "choose another --out"


class RunFolder:
    """Entered by all processes; only the main one writes.

    `config` is the recipe as plain values. `identity` is flat, and holds all that decides the
    result: a folder is continued only by a run with the same identity.
    """

    def __init__(
        self, path: str | Path, config: Mapping[str, Any], identity: Mapping[str, Any]
    ) -> None:
        self.path = Path(path)
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self._manifest = self.path / "run.json"
        self._pid = self.path / "pid"
        self._config = _plain(config)
        self._identity = _plain(identity)
        self._lock: FileLock | None = None
        self._new = False
        self._made: list[Path] = []

    def __enter__(self) -> Self:
        try:
            on_main(self._claim)
            on_all(self._check_shared)
        except BaseException:
            self._release(failed=True)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            abandon_processes()
        self._release(failed=error is not None, too_large=isinstance(error, OutOfMemoryError))

    def check(self) -> bool:
        """Whether the folder holds this very run. Refuses anything else, and changes nothing."""
        try:
            names = sorted(entry.name for entry in self.path.iterdir())
        except FileNotFoundError:
            return False
        except OSError as error:
            raise UserError(
                f"{self.path} cannot hold a run ({error.strerror}); {_ELSEWHERE}."
            ) from None
        if self._manifest.name in names:
            self._check_identity()
            return True
        if others := [name for name in names if name not in _LITTER and not name.endswith(PARTIAL)]:
            raise UserError(
                f"{self.path} is not a run, and already holds {others[0]!r}. Nothing was changed; "
                f"{_ELSEWHERE}, new or empty."
            )
        return False

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_records(self.metrics)

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("*.safetensors"))

    def read_summary(self) -> dict[str, Any]:
        """Empty unless the run has finished."""
        try:
            return json.loads((self.path / "summary.json").read_bytes())
        except (OSError, ValueError):
            return {}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Does nothing except on the main process, and waits for no other."""
        if self._lock is not None:
            write_text(self.path / "summary.json", _versioned(summary))

    def _claim(self) -> None:
        self.check()
        lock = FileLock(self.path / ".lock", blocking=False)
        with writing(self.path):
            made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(
                    f"Another run is writing to {self.path}. Let it finish, stop it, or "
                    f"{_ELSEWHERE}. Several processes share one run only when `accelerate launch` "
                    "or `torchrun` starts them."
                ) from None
        self._lock, self._made = lock, made
        self._new = not self.check()  # again, now that nobody else can change it
        if self._new:
            write_text(self._manifest, _versioned({"identity": self._identity}))
        write_text(self.path / "config.yaml", _as_yaml(self._config))
        write_text(self._pid, f"{os.getpid()}\n")

    def _check_shared(self) -> None:
        with suppress(OSError):
            os.listdir(self.path.parent)  # makes NFS forget that the folder was once missing
        if not self.check():
            raise UserError(
                f"Not every process can see {self.path}. Put --out on a file system that all the "
                "machines share."
            )

    def _check_identity(self) -> None:
        try:
            manifest = json.loads(self._manifest.read_bytes())
            newer = manifest["format_version"] > FORMAT_VERSION
            stored = {} if newer else dict(manifest["identity"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(
                f"{self._manifest} is damaged, or is not from a run. Restore it, or {_ELSEWHERE}."
            ) from None
        if newer:
            raise UserError(
                f"{self.path} was written by a newer version of mte. Upgrade to continue it."
            )
        changes = [
            f"  {key}: {json.dumps(stored.get(key), ensure_ascii=False)} there, "
            f"{json.dumps(self._identity.get(key), ensure_ascii=False)} now"
            for key in sorted(stored.keys() | self._identity.keys())
            if stored.get(key) != self._identity.get(key)
        ]
        if changes:
            raise UserError(
                "\n".join([f"{self.path} holds a different run:", *changes])
                + f"\nNothing was changed. Restore these to continue it, or {_ELSEWHERE}."
            )

    def _release(self, failed: bool, too_large: bool = False) -> None:
        if self._lock is None:
            return
        # A run that fails before its first step leaves nothing in the way of the mended command.
        # Memory peaks only in the second, once the optimiser's moments exist.
        unstarted = not self.read_metrics() or (too_large and not self.has_checkpoint())
        undo = failed and self._new and unstarted
        with suppress(OSError):
            self._pid.unlink(missing_ok=True)
            if undo:
                shutil.rmtree(self.tensorboard, ignore_errors=True)
                for path in (self.metrics, self.path / "config.yaml", self._manifest):
                    path.unlink(missing_ok=True)
        self._lock.release()
        self._lock = None
        if undo:
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(dict(values), default=str))


def _versioned(values: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2, default=str) + "\n"


def _as_yaml(values: dict[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = 4096
    yaml.dump(values, text)
    return text.getvalue()
