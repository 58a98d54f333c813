"""CSV and TSV lists of paths with optional labels, however they were saved."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.sources.base import Labelling
from mte.data.sources.columns import (
    IMAGE_NAMES,
    LABEL_NAMES,
    named_column,
    no_label_column,
    usual_column,
)
from mte.data.sources.files import FileSource, is_image_name, pack_paths

log = logging.getLogger(__name__)
_ROWS_EXAMINED = 100
_DELIMITERS = ",;\t| "
# Windows' Western encoding is the only legacy one tried: short lists cannot tell the rest apart.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NO_VALUE = re.compile(r"nan|null|#?n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # as spreadsheets write it
_FLOAT = re.compile(r"-?\d+(\.0+|(\.\d+)?E\+\d\d)")

Row = tuple[int, list[str]]  # the line number, and the cells


def open_list(path: str, config: DataConfig) -> FileSource:
    root, text = os.path.dirname(path), _read_text(path)
    try:
        delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(text, delimiter, root))
        head = list(islice(_rows(text, delimiter), _ROWS_EXAMINED))
        first_line, columns, has_header = _layout(path, head)
        body = [cells for line, cells in head if line >= first_line]
        image = _image_column(path, columns, body, config)
        label = _label_column(columns, image, has_header, body, config)
        paths, labels, strays = [], [], []
        unlabelled = None
        for line, cells in _rows(text, delimiter):
            if line < first_line:
                continue
            file = _as_path(_cell(cells, image), root)
            if not (is_image_name(file) or os.path.isfile(os.path.join(root, file))):
                strays.append(line)
                continue
            paths.append(file)
            if label is not None:
                labels.append(_as_label(_cell(cells, label)))
                unlabelled = unlabelled or (None if labels[-1] else line)
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as a list: {error}. Check its quotes.") from None

    if not any(os.path.isfile(os.path.join(root, file)) for file in paths[:_ROWS_EXAMINED]):
        raise UserError(
            f"None of the first files in {path} exists, such as '{_cell(body[0], image)}'. "
            "Paths must be absolute, or relative to the list's own folder."
        )
    if strays:
        log.warning(f"{path}: left out {len(strays)} rows with no image, from line {strays[0]}.")
    labelling: Labelling | str
    if label is None:
        labelling = no_label_column(columns) if len(columns) > 1 else "it lists only paths"
    else:
        labelling = f"line {unlabelled} has no label" if unlabelled else Labelling.by_name(labels)
    return FileSource(root, pack_paths(paths), labelling)


def _read_text(path: str) -> str:
    try:
        match = from_bytes(Path(path).read_bytes(), cp_isolation=_ENCODINGS, threshold=1).best()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in a known encoding. Save it as CSV in UTF-8.")
    return str(match).removeprefix("\ufeff")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Rows that are not blank."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        run_on = (cell.replace(delimiter, "\n").split("\n") for cell in cells if "\n" in cell)
        if any(is_image_name(part) for parts in run_on for part in parts):
            raise csv.Error(f"a quoted cell swallows the paths up to line {reader.line_num}")
        if any(cells):
            yield reader.line_num, cells


def _fit(text: str, delimiter: str, root: str) -> tuple[int, int]:
    """The right delimiter is the one that sets apart paths of files which exist."""
    try:
        rows = list(islice(_rows(text[:100_000], delimiter), _ROWS_EXAMINED))
    except csv.Error:  # a wrong delimiter may cause it; the right one will meet it again
        rows = list(islice(_rows(text[:100_000].replace('"', ""), delimiter), _ROWS_EXAMINED))
    files = [[_as_path(cell, root) for cell in cells if is_image_name(cell)] for _, cells in rows]
    existing = sum(any(os.path.isfile(os.path.join(root, f)) for f in row) for row in files)
    return existing, sum(map(bool, files))


def _layout(path: str, head: list[Row]) -> tuple[int, list[str], bool]:
    """The first line of data, the columns' names or numbers, and whether there is a header."""
    start = next((i for i, (_, cells) in enumerate(head) if any(map(is_image_name, cells))), None)
    if start is None:
        raise UserError(
            f"{path} lists no images. Give one path a row, with its ending, such as cats/1.jpg."
        )
    line, first = head[start]
    width = max(len(cells) for _, cells in head[start:])
    image = next(index for index, cell in enumerate(first) if is_image_name(cell))
    # A title above the table fills one cell, and a header about as many as the data does.
    for _, cells in reversed(head[:start]):
        if _cell(cells, image) and sum(map(bool, cells)) >= min(2, sum(map(bool, first))):
            return line, [_cell(cells, index) for index in range(width)], True
    return line, [str(index + 1) for index in range(width)], False


def _image_column(path: str, columns: list[str], body: list[list[str]], config: DataConfig) -> int:
    if config.image_column is not None:
        return columns.index(named_column(columns, config.image_column, "image_column"))
    found = [i for i in range(len(columns)) if any(is_image_name(_cell(row, i)) for row in body)]
    if len(found) == 1:
        return found[0]
    names = [columns[index] for index in found]
    if usual := usual_column(names, IMAGE_NAMES):
        return columns.index(usual)
    raise UserError(
        f"{path} has several columns of images ({', '.join(names)}). "
        "Name one with data.image_column."
    )


def _label_column(
    columns: list[str], image: int, has_header: bool, body: list[list[str]], config: DataConfig
) -> int | None:
    if config.label_column is not None:
        return columns.index(named_column(columns, config.label_column, "label_column"))
    if usual := usual_column(columns, LABEL_NAMES):
        return columns.index(usual)
    others = [
        index
        for index, name in enumerate(columns)
        if index != image and name and any(_cell(row, index) for row in body)
    ]
    if len(others) != 1 or is_image_name(_cell(body[0], others[0])):
        return None
    if has_header:
        log.info(f"Taking the column '{columns[others[0]]}' as the labels.")
    return others[0]


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _as_label(cell: str) -> str:
    """`3.0` is the class `3`, as pandas and spreadsheets may write it. `03` stays as it is."""
    if _FLOAT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return "" if _NO_VALUE.fullmatch(cell) else cell


def _as_path(cell: str, root: str) -> str:
    path = os.path.expanduser(cell.replace("\\", "/"))
    if path.isascii():
        return path
    # macOS stores an accent apart from its letter, and most other programs do not.
    forms = (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    return next((form for form in forms if os.path.exists(os.path.join(root, form))), path)
