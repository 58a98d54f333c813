"""Tar files as `data.edition=1` reads them, kept unchanged so that its runs can continue."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from mte.core.errors import UserError
from mte.data.sources.columns import LABEL_NAMES, usual_column
from mte.data.sources.files import is_hidden, is_image_name


def first_edition_rows(
    files: list[str], image_field: str | None, label_field: str | None
) -> Iterator[dict[str, Any]]:
    """Members that differ only in their ending form a sample, if they lie together."""
    for file in files:
        for key, group in groupby(_members(file), key=lambda member: member[0]):
            fields = {field: content for _, field, content in group}
            field = image_field or _image_field(file, key, list(fields))
            if field is not None and field in fields:
                image = {"bytes": fields[field], "path": f"{key}.{field}"}
                yield {"image": image, "label": _label(fields, label_field)}


def _image_field(file: str, key: str, fields: list[str]) -> str | None:
    """A sample's only image, or the one with a plain ending: `jpg` beside `mask.png`."""
    images = [field for field in fields if is_image_name(f".{field}", edition=1)]
    chosen = [field for field in images if "." not in field] or images
    if len(chosen) > 1:
        raise UserError(
            f"In {file}, the sample '{key}' has several images ({', '.join(chosen[:5])}). Choose "
            f"one, as in data.image_column={chosen[0]}. If they are separate samples, unpack the "
            "file, or make their names differ before the first dot."
        )
    return chosen[0] if chosen else None


def _members(file: str) -> Iterator[tuple[str, str, bytes]]:
    """Each member's key, field and content."""
    try:
        with tarfile.open(file, "r|*") as archive:
            for member in archive:
                name = posixpath.normpath(member.name)
                content = archive.extractfile(member) if member.isfile() else None
                if content is not None and not any(map(is_hidden, name.split("/"))):
                    folder, base = posixpath.split(name)
                    stem, _, field = base.partition(".")
                    yield posixpath.join(folder, stem), field, content.read()
    except (tarfile.TarError, OSError, EOFError) as error:
        raise UserError(f"Cannot read {file}: {error}. Replace it or leave it out.") from None


def _label(fields: dict[str, bytes], field: str | None) -> str | None:
    names = LABEL_NAMES if field is None else [field]
    if found := usual_column(list(fields), names):
        return fields[found].decode("utf-8-sig", errors="replace").strip()
    try:
        record = json.loads(fields.get("json", b"{}"))
    except ValueError:
        return None
    found = usual_column(list(record), names) if isinstance(record, dict) else None
    return str(record[found]) if found and isinstance(record[found], str | int) else None
