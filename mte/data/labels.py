"""Labels and groups across splits, matched by their names."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from mte.core.errors import UserError
from mte.data.sources.base import Source
from mte.data.sources.labelling import Indices, Labelling, Refusal
from mte.data.sources.spelling import plain_name

log = logging.getLogger(__name__)


def require_labels(source: Source, of_all: bool = True) -> Labelling:
    if not of_all and isinstance(source.partial_labelling, Labelling):
        return source.partial_labelling
    if isinstance(cause := source.labelling, Refusal):
        raise UserError(
            f"Labels are needed, and those of {source.description} cannot be used: {cause}."
        )
    if isinstance(source.labelling, str):
        if source.labelled() is not None:
            raise UserError(
                f"Every image needs a label here, and in {source.description} "
                f"{source.labelling}. Label them, or leave them out."
            )
        raise UserError(
            f"Labels are needed, and {source.description} has none: {source.labelling}. "
            "Use one folder per class, or a list or table with a label column."
        )
    return source.labelling


def match_labels(train: Source, test: Source) -> tuple[tuple[str, ...], Indices, Indices]:
    """The classes and both splits' labels. Classes found only in `test` come last."""
    first, second = require_labels(train), require_labels(test)
    if not train.config.exact_labels:
        second = _spelled_as(first, second)
    in_train, in_test = _occurring(first), _occurring(second)
    if not set(in_train) & set(in_test):
        raise UserError(
            f"{train.description} ({_some(in_train)}) and {test.description} ({_some(in_test)}) "
            "have no class in common. Classes are matched by name, so name them alike."
        )
    if untested := sorted(set(in_train) - set(in_test)):
        log.warning(f"{test.description} has no images of: {_some(untested)}.")
    if unseen := sorted(set(in_test) - set(in_train)):
        log.warning(f"{train.description} has no images of: {_some(unseen)}. They count as errors.")
    if first.classes == second.classes:
        return first.classes, first.labels, second.labels
    classes = first.classes + tuple(name for name in unseen if name not in first.classes)
    place = {name: index for index, name in enumerate(classes)}
    renumbered = np.array([place.get(name, -1) for name in second.classes], np.int64)
    return classes, first.labels, renumbered[second.labels]


def shared_groups(first: Source, second: Source) -> list[str]:
    """The groups that both have, as `first` spells them, by any column that both have.

    Each chooses its coarsest column, so one may go by site and the other by patient.
    """
    if first.groups is None or second.groups is None:
        return []
    ours, theirs = first.group_columns, second.group_columns
    pairs = [(ours[kind], theirs[kind]) for kind in ours if kind in theirs]
    # One site or device throughout says nothing against the patients being new.
    varied = [p for p in pairs if len({plain_name(n) for each in p for n in each.classes}) > 1]
    chosen: Any = first.partial_grouping, second.partial_grouping
    shared: dict[str, str] = {}
    for one, other in varied or pairs or [chosen]:
        known = set(map(plain_name, _occurring(other)))
        shared |= {plain_name(name): name for name in _occurring(one) if plain_name(name) in known}
    return sorted(shared.values())


def _spelled_as(model: Labelling, labelling: Labelling) -> Labelling:
    """Only short names can differ by nothing but case, as letters do."""
    usual = {
        plain_name(name): name for name in model.classes if len(name) > 2 or not name.isalpha()
    }
    taken = {*model.classes}
    classes = (n if n in taken else usual.get(plain_name(n), n) for n in labelling.classes)
    return replace(labelling, classes=tuple(classes))


def _occurring(labelling: Labelling) -> list[str]:
    return [labelling.classes[label] for label in np.unique(labelling.labels[labelling.present])]


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
