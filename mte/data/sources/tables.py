"""A table that `datasets` has mapped into memory. Its images are decoded by our own reader."""

import os
from collections.abc import Iterable
from typing import Any

import datasets
import numpy as np

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.sources.base import Labelling, Source, spread
from mte.data.sources.columns import (
    IMAGE_NAMES,
    LABEL_NAMES,
    named_column,
    no_label_column,
    usual_column,
)

_IMAGES_IN_FINGERPRINT = 64


class TableSource(Source):
    def __init__(
        self, spec: str, rows: Any, config: DataConfig, identity: bytes, files: dict[str, int]
    ) -> None:
        self.spec, self.identity, self.features = spec, identity, rows.features
        self.table = rows.data  # pickles as the paths of its files, so workers share the memory
        self.image_column = image_column(spec, rows.features, config)
        self.files, self.ends = list(files), np.cumsum(list(files.values()))
        self.label_column = _label_column(rows.features, config)

    def __len__(self) -> int:
        return self.table.num_rows

    def name(self, index: int) -> str:
        return cell_name(self.spec, index, self._cell(index))

    def stored(self, index: int) -> Any:
        file = self.files[self.ends.searchsorted(index, "right")] if self.files else self.spec
        return cell_image(file, self._cell(index), self.features[self.image_column])

    def _cell(self, index: int) -> Any:
        return self.table.fast_slice(index, 1).column(self.image_column)[0].as_py()

    def _labelling(self) -> Labelling | str:
        if self.label_column is None:
            return no_label_column(list(self.features))
        feature, column = self.features[self.label_column], self.table.column(self.label_column)
        if not isinstance(feature, datasets.ClassLabel | datasets.Value):
            return f"the column '{self.label_column}' does not hold one label an image"
        values = column.to_numpy()
        if column.null_count or (values.dtype.kind in "if" and not (values >= 0).all()):
            return f"some rows have no '{self.label_column}'"
        if isinstance(feature, datasets.ClassLabel):
            return Labelling(tuple(feature.names), values.astype(np.int64))
        if values.dtype.kind == "f" and (values == values.round()).all():
            values = values.astype(np.int64)
        return Labelling.by_name(values.tolist())

    def _identity(self) -> Iterable[bytes]:
        yield self.identity
        yield from self._label_identity()
        for index in spread(len(self), _IMAGES_IN_FINGERPRINT):
            yield cell_identity(self._cell(index))


def image_column(spec: str, features: Any, config: DataConfig) -> str:
    columns = list(features)
    if config.image_column is not None:
        return named_column(columns, config.image_column, "image_column")
    found = [name for name in columns if _holds_files(features[name])]
    if column := found[0] if len(found) == 1 else usual_column(found or columns, IMAGE_NAMES):
        return column
    raise UserError(
        f"Cannot tell which column of {spec} holds the images ({', '.join(found or columns)}). "
        "Name it with data.image_column."
    )


def cell_image(file: str, cell: Any, feature: Any) -> Any:
    """The bytes, the path or the array in a cell. A path is relative to its own file's folder."""
    if isinstance(cell, dict):
        cell = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
    if isinstance(cell, str):
        return os.path.join(os.path.dirname(file), cell)
    return _array(cell, feature) if isinstance(cell, list) else cell


def _array(cell: list[Any], feature: Any) -> Any:
    """In the column's own type, which Python's numbers have lost."""
    while isinstance(feature, list) or hasattr(feature, "feature"):
        feature = feature[0] if isinstance(feature, list) else feature.feature
    try:
        return np.asarray(cell, getattr(feature, "dtype", None))
    except (TypeError, ValueError):  # ragged or with gaps: the decoder reports it as unreadable
        return cell


def cell_name(spec: str, index: int, cell: Any) -> str:
    path = cell.get("path") if isinstance(cell, dict) else cell
    return f"{spec}#{index}" + (f":{path}" if isinstance(path, str) and path else "")


def cell_identity(cell: Any) -> bytes:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else ascii(cell).encode()


def _label_column(features: Any, config: DataConfig) -> str | None:
    columns = list(features)
    if config.label_column is not None:
        return named_column(columns, config.label_column, "label_column")
    declared = [name for name in columns if isinstance(features[name], datasets.ClassLabel)]
    return declared[0] if len(declared) == 1 else usual_column(columns, LABEL_NAMES)


def _holds_files(feature: Any) -> bool:
    if isinstance(feature, datasets.Value):
        return "binary" in feature.dtype
    return isinstance(feature, datasets.Image) or (isinstance(feature, dict) and "bytes" in feature)
