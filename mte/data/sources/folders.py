"""Flat, nested and class folders. A class is a folder directly below the root."""

import glob
import logging
import os
import shlex
from collections import Counter, deque
from pathlib import Path

import numpy as np

from mte.core.errors import UserError
from mte.data.sources.base import Labelling
from mte.data.sources.files import IMAGE_SUFFIXES, FileSource, is_hidden, is_image_name, pack_paths

log = logging.getLogger(__name__)
_UNSUPPORTED_IMAGES = {".heic", ".heif", ".dcm", ".nii", ".exr", ".jxl", ".dng", ".cr2", ".nef"}


def open_folder(root: str) -> FileSource:
    found, others = _walk(root)
    if not found:
        raise UserError(f"There are no images in {root}. {_remedy_for_empty(root, others)}")
    for suffix in sorted(_UNSUPPORTED_IMAGES & set(others)):
        log.warning(
            f"{root}: {others[suffix]:,} {suffix} files are left out; convert them to PNG or TIFF."
        )
    folders = sorted(found, key=lambda folder: folder.split(os.sep))
    counts = [found[folder].count(0) for folder in folders]
    labelling: Labelling | str
    if folders == [""]:
        labelling = "it has no class folders"
    elif "" in found:
        stray = os.fsdecode(found[""].partition(b"\0")[0])
        labelling = f"some images, such as {stray}, lie outside its class folders"
    else:
        tops = [folder.partition(os.sep)[0] for folder in folders]
        labelling = Labelling.by_name(tops, np.repeat(np.arange(len(tops)), counts))
    return FileSource(root, b"".join(found.pop(folder) for folder in folders), labelling)


def _walk(root: str) -> tuple[dict[str, bytes], Counter[str]]:
    """Each folder's packed image paths, and the number of other files by suffix."""
    found: dict[str, bytes] = {}
    others: Counter[str] = Counter()
    # Folders above the root count as seen, so a link to one does not draw in the root's siblings.
    seen = {_inode(parent) for parent in Path(root).resolve().parents}
    pending = deque([""])
    while pending:
        folder = pending.popleft()
        path = os.path.join(root, folder)
        images, subfolders = [], []
        try:
            if (inode := _inode(path)) in seen:
                continue
            seen.add(inode)
            with os.scandir(path) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    if _is_folder(entry):
                        subfolders.append((entry.name, entry.is_symlink()))
                    elif is_image_name(entry.name):
                        images.append(entry.name)
                    else:
                        others[os.path.splitext(entry.name)[1].lower()] += 1
        except OSError as error:
            raise UserError(f"Cannot list {path}: {error.strerror}. Mend or move it.") from None
        if images:
            images.sort()
            found[folder] = pack_paths(folder + name for name in images)
        for name, is_link in sorted(subfolders):
            # Links wait until last, so that a folder is found under its own name.
            (pending.append if is_link else pending.appendleft)(folder + name + os.sep)
    return found, others


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def _inode(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _remedy_for_empty(root: str, others: Counter[str]) -> str:
    for suffix in (".parquet", ".tar"):
        if others[suffix]:
            pattern = shlex.quote(os.path.join(glob.escape(root), "**", f"*{suffix}"))
            return f"It holds {suffix} files: name one, or a pattern such as {pattern}."
    held = ", ".join(f"{count:,} {suffix or 'plain'}" for suffix, count in others.most_common(3))
    return (f"It holds {held} files. " if held else "") + (
        f"Choose a folder with files that end in {', '.join(IMAGE_SUFFIXES)}."
    )
