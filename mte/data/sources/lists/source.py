"""CSV and TSV lists of paths with optional labels and groups."""

import logging
import re
from dataclasses import replace

import numpy as np

from mte.data.config import DataConfig
from mte.data.sources import columns
from mte.data.sources.classes import AS_WRITTEN, listed_twice
from mte.data.sources.file_source import FileSource, pack_paths
from mte.data.sources.labelling import Labelling, Refusal, is_blank
from mte.data.sources.lists.table import ListTable

log = logging.getLogger(__name__)
_FEW_VALUES = 20
_FLOAT = re.compile(r"-?\d+(\.0+|(\.\d+)?E\+\d\d)")


def open_list(path: str, config: DataConfig) -> FileSource:
    table = ListTable(path, config)
    source = FileSource(table.root, pack_paths(table.paths))
    source.columns = names = table.columns
    label, others = columns.label_column(names, config), []
    if label is None and config.label_column is None:
        others = table.other_columns(but=columns.group_columns(names, config.named_groups, ()))
        label = columns.only_column(others, config)
        if label and columns.names_record(label) and not config.exact_labels:
            label = None
    groups = columns.group_columns(names, config.group_column, [names[table.image], label])
    source.given_groups = [_column(name, table.cells(name)) for name in groups]
    source.given_labels = columns.no_label_column(names)
    if label is not None:
        source.given_labels = _labels(table, label, groups, config, is_guess=bool(others))
    # Taken literally, a list's only other column is its labels, and none of several is.
    source.passed_over = bool(others) and (len(others) == 1) == isinstance(source.given_labels, str)
    return source


def _column(name: str, cells: list[str]) -> Labelling:
    """`3.0` is `3`, as pandas and spreadsheets may write it. `03` stays as it is."""
    whole = {x: int(float(x)) for x in set(cells) if _FLOAT.fullmatch(x) and float(x).is_integer()}
    return Labelling.by_name([whole.get(cell, cell) for cell in cells], column=name)


def _labels(
    table: ListTable, name: str, groups: list[str], config: DataConfig, is_guess: bool
) -> Labelling | str:
    cells = table.cells(name)
    labelling = _column(name, cells)
    if fault := table.overfull([name, *groups]):
        return Refusal(fault)
    if not config.exact_labels:
        if doubt := _lost_cell(table, cells) or listed_twice(table.paths, cells):
            return Refusal(f"{doubt}. {AS_WRITTEN}")
        if is_guess and (holds := _other_than_classes(labelling, bool(table.header))):
            return f"the column '{name}' seems to hold {holds}. If not, set data.label_column"
    if is_guess and table.header:
        log.info(f"{table.path}: the column '{name}' is taken as the labels.")
    gaps = np.flatnonzero(~labelling.without(is_blank).present)[:1]
    return replace(labelling, remark="".join(f"line {table.rows[i][0]} has no label" for i in gaps))


def _lost_cell(table: ListTable, labels: list[str]) -> str | None:
    """A row may leave out its last cells, but then its label is not like one of those."""
    if all(len(row) >= len(table.header) for _, row in table.rows):
        return None
    rows = list(zip(table.rows, labels, strict=True))
    full = {(row[-1], label) for (_, row), label in rows if len(row) >= len(table.header)}
    foreign = {last for last, _ in full} - {label for _, label in full} - {""}
    for (line, _), label in rows:
        if label in foreign:
            return (
                f"line {line} has fewer cells than the header, so '{label}' may not be its label. "
                "Give every row all of its cells, even the empty ones"
            )
    return None


def _other_than_classes(labelling: Labelling, has_header: bool) -> str | None:
    names = labelling.without(is_blank).classes
    if names and columns.are_splits(names):
        return "splits"
    numbered = not has_header and all(map(str.isdigit, names))  # as in ImageNet's lists
    recur = len(names) <= max(_FEW_VALUES, len(labelling.labels) / 2)
    return None if recur or numbered else "identifiers or measurements, which seldom recur"
