"""The record that every export carries: its preprocessing, and proof of where it came from."""

import hashlib
from pathlib import Path
from typing import Any

from mte.core.errors import UserError
from mte.core.files import read_json
from mte.export.formats import ExportedHead, antialiases
from mte.models.encoder import EXPORT_KEY, EXPORT_VERSION, Encoder


def describe(encoder: Encoder, head: ExportedHead | None, format: str) -> dict[str, Any]:
    return {
        "format": format,
        "format_version": EXPORT_VERSION,
        "preprocessing": encoder.preprocessing.model_dump(mode="json"),
        "antialias": antialiases(encoder),
    } | ({"classes": head.classes} if head else {})


def digests(folder: Path) -> dict[str, str]:
    """Of each file but config.json, which holds them."""
    return {path.name: _digest(path) for path in _files(folder)}


def is_untouched_export(folder: Path) -> bool:
    """Other libraries copy our record into what they save, so the files must match it too."""
    try:
        recorded = read_json(folder / "config.json")[EXPORT_KEY]["sha256"]
        return all(recorded[path.name] == _digest(path) for path in _files(folder))
    except (UserError, OSError, KeyError, TypeError):
        return False


def _files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name not in ("config.json", ".DS_Store"))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
