"""Labels across splits, matched by the classes' names."""

import logging

import numpy as np

from mte.core.errors import UserError
from mte.data.sources.base import Source
from mte.data.sources.labelling import Indices, Labelling

log = logging.getLogger(__name__)


def require_labels(source: Source) -> Labelling:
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


def _occurring(labelling: Labelling) -> list[str]:
    return [labelling.classes[label] for label in np.unique(labelling.labels)]


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
