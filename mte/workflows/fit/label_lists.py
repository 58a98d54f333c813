"""The lists of images to label: `mte fit` writes them, and reads them back once they are filled."""

import csv
import logging
import os
from itertools import count
from pathlib import Path

from mte.data.config import DataConfig
from mte.data.sources import Source, open_source
from mte.data.sources.labelling import Indices, Refusal
from mte.workflows.evaluate.results import write_csv

logger = logging.getLogger(__name__)

LABEL_NEXT = "label_next.csv"


def write_list(folder: Path, images: Source, places: Indices) -> Path:
    """Filled in, it is a SOURCE wherever it is saved, and its images keep their groups."""
    config, paths = images.config, [images.name(place) for place in places.tolist()]
    columns = {"path": paths, "label": [""] * len(places)}
    if images.is_files:  # the keys that read the source must read this too
        columns = {
            config.image_column or "path": [str(Path(path).absolute()) for path in paths],
            config.label_column or "label": columns["label"],
        }
    for groups in images.group_columns.values():
        if not groups.column.startswith("DICOM"):  # those are read from the files again
            columns[groups.column] = [name or "" for name in groups.subset(places).names()]
    read = {os.path.realpath(part) for part in _parts(images)}
    names = (f"label_next_{number}.csv" if number > 1 else LABEL_NEXT for number in count(1))
    free = (folder / name for name in names if os.path.realpath(folder / name) not in read)
    path = next(path for path in free if _holds_no_work(path, list(columns)))
    # A byte-order mark overrules data.encoding, and a spreadsheet's guess.
    is_plain = not config.encoding and all(map(str.isascii, map("".join, columns.values())))
    write_csv(path, columns, "utf-8" if is_plain else "utf-8-sig")
    return path


def with_filled_lists(folder: Path, images: Source) -> tuple[str, ...] | None:
    """The SOURCE with those of the folder's lists that label any of its unlabelled images."""
    lists = sorted(folder.glob("label_next*.csv")) if images.is_files else []
    if not (edited := [path for path in lists if not _holds_no_work(path)]):
        return None
    unlabelled = _files(images) - _files(images.labelled())
    filled = [path for path in edited if _labels_any(path, unlabelled, images.config)]
    for path in filled:
        logger.info(f"Reading the labels in {path} too.")
    return (*_parts(images), *map(str, filled)) if filled else None


def _labels_any(path: Path, files: set[str], config: DataConfig) -> bool:
    listed = open_source(str(path), config.model_copy(update={"cache_mb": 0}))
    if isinstance(listed.partial_labelling, Refusal):  # so that the user hears why
        return True
    return not files.isdisjoint(_files(listed.labelled()))


def _files(images: Source | None) -> set[str]:
    return {os.path.abspath(images.name(i)) for i in range(len(images))} if images else set()


def _parts(images: Source) -> list[str]:
    return [part.description for part in getattr(images, "parts", [images])]


def _holds_no_work(path: Path, header: list[str] | None = None) -> bool:
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            first, *rows = csv.reader(file)
    except (OSError, ValueError, csv.Error):
        return not os.path.lexists(path)
    is_ours = first == header if header else len(first) > 1
    return is_ours and all(len(row) == len(first) and not row[1] for row in rows)
