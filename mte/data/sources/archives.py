"""WebDataset tar files as rows of an image, a label and a group."""

import json
import logging
import lzma
import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from mte.core.errors import UserError
from mte.data.sources.columns import LABEL_NAMES, usual_column
from mte.data.sources.files import is_hidden, is_image_name
from mte.data.sources.left_out import HIDDEN, kind_of_file, say_left_out
from mte.data.sources.samples import Name, choose_images, owners

log = logging.getLogger(__name__)
_LONGEST_PADDING = tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE


@dataclass
class Notes:
    left_out: Counter[str] = field(default_factory=Counter)
    doubts: list[str] = field(default_factory=list)

    def say(self, where: str) -> None:
        for doubt in self.doubts:
            log.warning(doubt)
        remedy = "Each sample gives one image, and data.image_column chooses it."
        say_left_out(where, self.left_out, remedy)


def converted_rows(files: Sequence[str], **fields: str | None) -> Iterator[dict[str, Any]]:
    """The last row carries the notes, so that they can be said again from the converted copy."""
    notes, last = Notes(), None
    for file in files:
        for row in _rows(file, notes, **fields):
            if last:
                yield last
            last = row
    if last is None:
        raise UserError(f"There are no images in {files[0]}. Check it, and data.image_column.")
    yield last | {"notes": json.dumps(vars(notes))}


def streamed_rows(files: list[str], first: str, **fields: str | None) -> Iterator[dict[str, Any]]:
    """What is left out is said of the first shard only, since there may be thousands alike."""
    for file in files:
        notes = Notes()
        rows = _rows(file, notes, **fields)
        head = next(rows, None)
        if file != first:
            notes.left_out.clear()
        _say_once(file, json.dumps(vars(notes)))
        yield from [head] if head else []
        yield from rows


@cache
def _say_once(file: str, notes: str) -> None:
    Notes(**json.loads(notes)).say(file)


def _rows(
    file: str, notes: Notes, image: str | None, label: str | None, group: str | None
) -> Iterator[dict[str, Any]]:
    """The names are read first, since a sample's members may lie anywhere in the file.

    The reader in `datasets` needs them together, and cannot hold JPEGs and PNGs at once.
    """
    try:
        with tarfile.open(file) as archive:
            members = _members(file, archive, notes)
            _check_end(file, archive, notes)
            labels = _annotations(archive, members, [label] if label else LABEL_NAMES)
            groups = _annotations(archive, members, [group]) if group else {}
            images = choose_images(file, list(members), image, labels.keys())
            stems, used = {name.stem for name in images}, set(images)
            rows: list[dict[str, Any]] = [{} for _ in images]
            for name, row in zip(images, rows, strict=True):
                for column, found in (("label", labels), ("group", groups)):
                    if owner := next((s for s in owners(name, stems) if s in found), None):
                        holder, row[column] = found[owner]
                        used.add(holder)
            for name in members.keys() - used:
                is_image = is_image_name(name.path)
                notes.left_out[f".{name.field}" if is_image else kind_of_file(name.path)] += 1
            for name, row in zip(images, rows, strict=True):
                yield row | {"image": {"bytes": _read(archive, members[name]), "path": name.path}}
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {file}: {error}. Replace it or leave it out.") from None


def _members(file: str, archive: tarfile.TarFile, notes: Notes) -> dict[Name, tarfile.TarInfo]:
    members: dict[Name, tarfile.TarInfo] = {}
    files: dict[str, tarfile.TarInfo] = {}
    seen: Counter[str] = Counter()
    for member in archive:
        path = posixpath.normpath(member.name)
        if member.islnk():  # `tar` stores the second name of a file as a link to the first
            member = files.get(posixpath.normpath(member.linkname), member)
        if member.isfile():
            files[path] = member
        if member.isdir():
            continue
        if any(map(is_hidden, path.split("/"))):
            notes.left_out[HIDDEN] += 1
        elif member.isfile():
            members[Name(path, seen[path])] = member
            seen[path] += 1
        else:
            notes.left_out["linked or special"] += 1
    if repeated := [path for path, count in seen.items() if count > 1 and is_image_name(path)]:
        notes.doubts.append(
            f"{file}: {len(repeated):,} names occur more than once, such as {repeated[0]}, and "
            "each counts as an image. If the later ones are corrections, unpack and repack it."
        )
    return members


def _check_end(file: str, archive: tarfile.TarFile, notes: Notes) -> None:
    """`tarfile` takes any header that it cannot read for the end. A few zeros mark the true one."""
    stream, zeros = archive.fileobj, 0
    assert stream is not None
    stream.seek(archive.offset)
    while block := stream.read(1 << 20):
        if block.strip(b"\0"):
            raise tarfile.ReadError(
                f"after {len(archive.getmembers()):,} members it is damaged, cut short or joined "
                "to another"
            )
        zeros += len(block)
    if not tarfile.BLOCKSIZE <= zeros <= _LONGEST_PADDING:
        end = f"ends in {zeros:,} empty bytes" if zeros else "lacks its end mark"
        notes.doubts.append(f"{file} {end}, so images may be missing. Check that it is whole.")


def _annotations(
    archive: tarfile.TarFile, members: dict[Name, tarfile.TarInfo], fields: Sequence[str]
) -> dict[Name, tuple[Name, str]]:
    """By stem, the member that holds one of `fields`, and its value: `7.cls`, or else `7.json`."""
    best: dict[Name, tuple[int, Name, str]] = {}
    for name, member in members.items():
        for rank, stem, value in _values(archive, name, member, fields):
            if stem not in best or rank < best[stem][0]:
                best[stem] = rank, name, value
    return {stem: (name, value) for stem, (_, name, value) in best.items()}


def _values(
    archive: tarfile.TarFile, name: Name, member: tarfile.TarInfo, fields: Sequence[str]
) -> Iterator[tuple[int, Name, str]]:
    for rank, ending in enumerate(fields):
        if name.path.lower().endswith(f".{ending.lower()}"):
            stem = name._replace(path=name.path[: -len(ending) - 1])
            yield rank, stem, _read(archive, member).decode("utf-8-sig", errors="replace").strip()
    if name.path.lower().endswith(".json"):
        try:
            record = json.loads(_read(archive, member))
        except ValueError:
            return
        key = usual_column(list(record), fields) if isinstance(record, dict) else None
        if key and isinstance(value := record[key], str | int | float | None):
            whole = isinstance(value, float) and value.is_integer()
            text = "" if value is None else str(int(value) if whole else value)
            yield len(fields), name.stem, text


def _read(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    content = archive.extractfile(member)
    assert content is not None
    return content.read()
