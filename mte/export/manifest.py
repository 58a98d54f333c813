"""The record that every export carries: its preprocessing, and proof of where it came from."""

import hashlib
from pathlib import Path
from typing import Any

from mte.backbones.weights.files import read_json
from mte.core.errors import UserError
from mte.export.subject import Subject

KEY = "mte"  # at the top level of a folder's config.json, and in a graph's metadata
FORMAT_VERSION = 1


def describe(subject: Subject, format: str) -> dict[str, Any]:
    return {
        "format": format,
        "format_version": FORMAT_VERSION,
        "preprocessing": subject.preprocessing.model_dump(mode="json"),
        "antialias": subject.antialias,
    }


def digests(folder: Path) -> dict[str, str]:
    """Of each file but config.json, which holds them."""
    return {path.name: _digest(path) for path in _files(folder)}


def is_untouched_export(folder: Path) -> bool:
    """Other libraries copy our record into what they save, so the files must match it too."""
    try:
        recorded = read_json(folder / "config.json")[KEY]["sha256"]
        return all(recorded[path.name] == _digest(path) for path in _files(folder))
    except (UserError, OSError, KeyError, TypeError):
        return False


def _files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name not in ("config.json", ".DS_Store"))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
