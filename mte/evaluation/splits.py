"""Which labelled images may be compared: every score takes its folds and its test images here."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.labels import shared_groups
from mte.data.pixels import Pixels
from mte.data.sources import Source, open_source
from mte.data.sources.columns import group_key
from mte.evaluation.duplicates import Contents, duplicate_sets, joined, remembered
from mte.evaluation.scores import widening
from mte.evaluation.subsets import FOLDS, Indices, assign_folds
from mte.models.seen import Seen, digests

logger = logging.getLogger(__name__)

NEW_GROUPS, MORE_IMAGES = "new groups", "more images like these"


class NothingToScore(UserError):
    """The images allow no fair score."""


@dataclass(frozen=True)
class Tested:
    """The images that count in a score."""

    rows: Indices  # among the answers that were offered
    labels: Tensor
    units: Indices  # images with the same code are not independent
    groups: Sequence[str] | None = None
    holds_for: str = MORE_IMAGES
    folds: int | None = None
    overlap: int | None = None  # the number left out as training images; None if not checked
    learnt: int = 0  # the number left out because the model learnt their labels

    @property
    def wider(self) -> float:
        return widening(len(self.groups or ()), self.folds)


class Split:
    """`train` teaches, and `test` with its `labels` is scored. One source is cross-validated.

    Nothing is read before it is needed, so a pass for features can bring the signatures.
    """

    def __init__(
        self,
        train: Contents,
        test: Contents,
        labels: Indices,
        *,
        folds: int = FOLDS,
        seed: int = 0,
        check_overlap: bool = True,
    ) -> None:
        self.train, self.test, self.labels = train, test, labels
        self.cross_validated, self.check_overlap = train is test, check_overlap
        self._fold_count, self._seed = folds, seed
        self._learnt: dict[Seen, NDArray[np.bool_]] = {}
        if self.cross_validated:
            check_groups(test.source, labels)

    @cached_property
    def units(self) -> Indices:
        """A code for each test image, shared within a group and between duplicates."""
        _, first, inverse = np.unique(self._originals, return_index=True, return_inverse=True)
        if (groups := self.test.source.groups) is None:
            return first[inverse]
        groups = np.unique(groups, return_inverse=True)[1]
        units = joined(groups.max() + 1, (groups, groups[first[inverse]]))[groups]
        # A blank image in every group would make one unit of them all.
        return units if 2 * np.bincount(units).max() <= len(units) else groups

    @cached_property
    def folds(self) -> Indices | None:
        if not self.cross_validated:
            return None
        try:
            if self.test.source.groups is not None:
                return assign_folds(self.labels, self.units, self._fold_count, self._seed)
            first, inverse = np.unique(self.units, return_inverse=True)
            return assign_folds(self.labels[first], None, self._fold_count, self._seed)[inverse]
        except UserError as error:
            raise NothingToScore(str(error)) from None

    @cached_property
    def overlapping(self) -> NDArray[np.bool_]:
        """The test images that also teach, through a duplicate."""
        if self.folds is None:
            return self._originals < 0
        return np.isin(self._originals, self._originals[self.folds != self.folds[self._originals]])

    def tested(self, places: Indices, seen: Seen) -> Tested:
        """Of the test images at `places`, for models that have `seen` this."""
        if seen not in self._learnt:
            # The groups may have had other names, or none, when the model learnt their labels.
            own = self._learnt_by(seen) & ~self.overlapping
            self._learnt[seen] = np.isin(self.units, self.units[own])
        overlap = self.overlapping[places]
        learnt = self._learnt[seen][places] & ~overlap
        rows = np.flatnonzero(~overlap & ~learnt)
        if not len(rows):
            raise NothingToScore(_why_none_is_left(len(places), int(learnt.sum())))
        source, places = self.test.source, places[rows]
        names, plain, column = source.spelled_groups(), source.group_names(), _kind(source)
        seen = seen if self.cross_validated else seen | groups_of(self.train.source)
        is_new = column and plain and seen.is_new(column, (plain[place] for place in places))
        return Tested(
            rows,
            torch.from_numpy(self.labels[places]),
            self.units[places],
            names and [names[place] for place in places],
            NEW_GROUPS if is_new else MORE_IMAGES,
            None if self.folds is None else int(self.folds.max()) + 1,
            int(overlap.sum()) if self.check_overlap else None,
            int(learnt.sum()),
        )

    @cached_property
    def _originals(self) -> Indices:
        """For each test image, the first that is the same picture; negative for one of `train`."""
        if not self.check_overlap:
            return np.arange(len(self.labels))
        if self.cross_validated:
            return duplicate_sets(self.test.signatures(), self.test.pixels)
        start = len(self.train.source)

        def read(row: int) -> Pixels:
            return self.train.pixels(row) if row < start else self.test.pixels(row - start)

        rows = np.concatenate([self.train.signatures(), self.test.signatures()])
        return duplicate_sets(rows, read, start)[start:] - start

    def _learnt_by(self, seen: Seen) -> NDArray[np.bool_]:
        for data in map(json.loads, sorted(seen.sources)):
            if (source := _reopened(data)) is not None:
                seen |= labels_of(source)
            elif self.cross_validated and self.check_overlap:
                raise NothingToScore(
                    f"The model learnt the labels of {data['train']}, which cannot be opened to "
                    "see whether these are the same images. Restore it, give other images as "
                    "--test, or add check_overlap=false if none of these was among them."
                )
        names = self.test.source.group_names() if seen.taught else None
        learnt = np.zeros(len(self.labels), bool)
        if names:
            learnt |= [each in seen.taught for each in digests(_kind(self.test.source), names)]
        if seen.learnt is not None:
            learnt |= remembered(seen.learnt, self.test.signatures())
        return learnt


def labels_of(source: Source, device: torch.device | None = None) -> Seen:
    """What learning these images' labels shows a model. All processes call it."""
    seen = groups_of(source)
    return replace(seen, learnt=Contents(source).signatures(device), taught=seen.groups)


def groups_of(source: Source) -> Seen:
    """What training on these images shows a model, with or without their labels."""
    try:
        return Seen.of_groups(_kind(source), source.group_names() or ())
    except UserError:  # the columns are ambiguous, which matters only to a score on them
        return Seen.of_groups()


def check_apart(train: Source, test: Source) -> None:
    if shared := shared_groups(train, test):
        raise UserError(
            f"{len(shared):,} groups, such as '{shared[0]}', are in both --train and --test. "
            f"Split the images by group, as `mte eval` does without --test. {_way_out(test)}"
        )
    if train.grouped_by and not test.grouped_by:
        logger.warning(
            f"--test has no '{train.grouped_by}', so it may hold the same ones as --train, which "
            "would raise the score. Add that column."
        )


def check_groups(source: Source, labels: Indices) -> None:
    """A class can be named rightly only if another group has it too."""
    if (groups := source.groups) is None:
        return
    spans = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0])
    if (spans > 1).sum() < 2:
        raise NothingToScore(
            f"Keeping each '{source.grouped_by}' of {source.description} on one side leaves "
            "nothing to test, as that takes two classes that each occur in two groups or more. "
            f"Label images of more groups. {_way_out(source)}"
        )


def _way_out(source: Source) -> str:
    others = sorted({each.column for each in source.group_columns.values()} - {source.grouped_by})
    other = f"Or group them by data.group_column={' or '.join(others)}. " if others else ""
    return f"{other}If the images are independent, set data.group_column=null."


def _kind(source: Source) -> str | None:
    """What its groups are of, however the column is spelled."""
    return (column := source.grouped_by) and group_key(column)


def _reopened(data: dict) -> Source | None:
    """A `data` section's training images, if they are at hand without a download."""
    if "hf:" in str(data["train"]):
        return None
    data = data | {"group_column": data.get("group_column") or "auto"}
    config = DataConfig(**{key: data[key] for key in data.keys() & DataConfig.model_fields})
    try:
        return open_source(config.train, config.model_copy(update={"cache_mb": 0}))
    except UserError:
        return None


def _why_none_is_left(count: int, learnt: int) -> str:
    if learnt:
        return (
            f"The model learnt the labels of {learnt:,} of the {count:,} test images, or of their "
            "groups, and none is left to score. Give new images. If other groups only have the "
            "same names, rename them or set data.group_column=null."
        )
    return (
        f"All {count:,} test images are also training images, so none is left to score. Leave out "
        "--test to have them split, or add check_overlap=false to follow a published protocol."
    )
