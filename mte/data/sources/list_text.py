"""A list's text as rows of cells, whatever its encoding and its delimiter."""

import codecs
import csv
import io
import logging
import os
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.sources.files import is_image_file, is_image_name

log = logging.getLogger(__name__)
ROWS_EXAMINED = 100
_DELIMITERS = ",;\t| "
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_USUAL_LEGACY = "cp1252"  # only one is tried, since short lists cannot tell them apart

Row = tuple[int, list[str]]  # the line number, and the cells


class ListText:
    def __init__(self, path: str, config: DataConfig) -> None:
        self.root, self.edition = os.path.dirname(path), config.edition
        self.text = _read_text(path, config.encoding)
        fits = {delimiter: self._fit(delimiter) for delimiter in _DELIMITERS}
        best = [delimiter for delimiter in fits if fits[delimiter] == max(fits.values())]
        self.delimiter = best[0]
        # The first rows may be bare paths, with labels only further down.
        if self.edition > 1 and any(delimiter in self.text for delimiter in best[1:]):
            self.delimiter = max(best, key=self._rows_with_images)

    def rows(self) -> Iterator[Row]:
        """Rows that are not blank. Raises `csv.Error`."""
        return self._rows(self.text, self.delimiter)

    def names_image(self, cell: str) -> bool:
        if is_image_name(cell, self.edition):
            return True
        return bool(cell) and is_image_file(self.root, self.as_path(cell), self.edition)

    def exists(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.root, path))

    def as_path(self, cell: str) -> str:
        path = os.path.expanduser(cell.replace("\\", "/"))
        if path.isascii():
            return path
        # macOS stores an accent apart from its letter, and most other programs do not.
        forms = (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
        return next((form for form in forms if os.path.exists(os.path.join(self.root, form))), path)

    def _rows(self, text: str, delimiter: str) -> Iterator[Row]:
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            run_on = (cell.replace(delimiter, "\n").split("\n") for cell in cells if "\n" in cell)
            if any(is_image_name(part, self.edition) for parts in run_on for part in parts):
                raise csv.Error(f"a quoted cell swallows the paths up to line {reader.line_num}")
            if any(cells):
                yield reader.line_num, cells

    def _fit(self, delimiter: str) -> tuple[int, int]:
        """The right delimiter is the one that sets apart paths of files which exist."""
        start = self.text[:100_000]
        try:
            rows = list(islice(self._rows(start, delimiter), ROWS_EXAMINED))
        except csv.Error:  # a wrong delimiter may cause it; the right one will meet it again
            rows = list(islice(self._rows(start.replace('"', ""), delimiter), ROWS_EXAMINED))
        files = [[self.as_path(c) for c in cells if self.names_image(c)] for _, cells in rows]
        return sum(any(map(self.exists, row)) for row in files), sum(map(bool, files))

    def _rows_with_images(self, delimiter: str) -> int:
        try:
            rows = self._rows(self.text, delimiter)
            return sum(any(map(self.names_image, cells)) for _, cells in rows)
        except csv.Error:  # chosen all the same if it is the first, and then reported
            return len(self.text) if delimiter == self.delimiter else 0


def _read_text(path: str, encoding: str | None) -> str:
    tried = [*_UNICODE, codecs.lookup(encoding or _USUAL_LEGACY).name]
    try:
        match = from_bytes(Path(path).read_bytes(), cp_isolation=tried, threshold=1).best()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    remedy = "name its encoding, as in data.encoding=cp1251 or cp932, or save it as CSV in UTF-8."
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in Unicode or {encoding or _USUAL_LEGACY}; {remedy}")
    text = str(match).removeprefix("\ufeff")
    if not match.encoding.startswith("utf") and not text.isascii():
        line = next(line for line in io.StringIO(text, None) if not line.isascii()).strip()[:80]
        note = f"{path} is not Unicode, and is read as {encoding or _USUAL_LEGACY}: {line!r}."
        if encoding is None:
            log.warning(f"{note} If that is garbled, {remedy}")
        else:
            log.info(note)
    return text
