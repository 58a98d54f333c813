"""Decides whether the values of a label column are classes, and which of them are one."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mte.data.config import DataConfig
from mte.data.sources.columns import are_splits
from mte.data.sources.labelling import Labelling, Refusal, is_blank
from mte.data.sources.spelling import plain_name

log = logging.getLogger(__name__)
_NUMBER = re.compile(r"([-+]?(?:\d+|(?=[.,]\d)))([.,]\d+)?(e[-+]?\d+)?\s*[a-zμ°%/]{0,4}")
_MOST_FRACTIONS, _MOST_SCATTERED = 12, 20  # distinct values that may still be grades
_MARKS = re.compile(r"[;|,+&/\[\]()'\"]| and ")
AS_WRITTEN = "If each value is a class just as it is written, set data.exact_labels=true"


def as_classes(given: Labelling, config: DataConfig, where: str) -> Labelling | Refusal:
    """`given` itself, if it is right as it stands."""
    marker = config.unlabelled and plain_name(config.unlabelled)
    found = given.without(
        lambda name: is_blank(name) or bool(marker and plain_name(name) == marker)
    )
    if found.is_declared or config.exact_labels:
        return found
    if found.classes == ("-1",):  # as the hidden labels of a test set are
        return found.without(bool)
    merged = found.merged(plain_name)
    for check in (_splits, _measurements, _several_labels, _minus_one):
        if cause := check(merged):
            return Refusal(f"{cause}. {AS_WRITTEN}")
    kept = {plain_name(name): name for name in merged.classes}
    pairs = [(name, to) for name in found.classes if (to := kept[plain_name(name)]) != name]
    for one, other in pairs:
        # Letters, genotypes and chemical symbols differ by nothing but case.
        if len(one) <= 2 and one.casefold() == other.casefold():
            return Refusal(
                f"'{one}' and '{other}' may be one class or two. Spell one class in one way. "
                + AS_WRITTEN
            )
    if pairs:
        more = f", and {len(pairs) - 3} more alike" if len(pairs) > 3 else ""
        read = ", ".join(f"'{one}' is read as '{other}'" for one, other in pairs[:3])
        log.info(f"{where}: {read}{more}. data.exact_labels=true keeps them apart.")
    if "-1" in merged.classes and "0" in merged.classes:
        log.info(f"{where}: -1 is a class. If it means no label, set data.unlabelled=-1.")
    counts = np.bincount(merged.labels[merged.present], minlength=len(merged.classes))
    alone = [name for name, count in zip(merged.classes, counts, strict=True) if count == 1]
    if alone and 2 * np.sum(counts > 2) > len(counts):
        names = ", ".join(map(repr, alone[:3])) + " and more" * (len(alone) > 3)
        log.warning(f"{where}: only one image has the label {names}. Check that it is no slip.")
    return merged


def _splits(labelling: Labelling) -> str | None:
    if len(labelling.classes) < 2 or not are_splits(labelling.classes):
        return None
    names = ", ".join(labelling.classes)
    return f"{names} are splits and not classes. Give each as a source of its own"


def _measurements(labelling: Labelling) -> str | None:
    names, images = labelling.classes, int(labelling.present.sum())
    numbers = [match for name in names if (match := _NUMBER.fullmatch(plain_name(name)))]
    if len(numbers) < max(3, 0.8 * len(names)):  # a few may read "<0.1" or "unknown"
        return None
    if any(number[2] or number[3] for number in numbers):
        measured = len(numbers) > _MOST_FRACTIONS or (
            len(numbers) > 5 and 2 * len(numbers) > images
        )
    else:  # classes are counted from 0 or 1, or else have several images each
        values = [int(number[1]) for number in numbers]
        counted = min(values) <= 1 and max(values) - min(values) < 2 * len(values)
        measured = not counted and len(values) > max(_MOST_SCATTERED, images / 5)
    if not measured:
        return None
    return (
        f"its labels look like measurements ({len(names):,} values such as {names[1]} on "
        f"{images:,} images), and regression is not supported. Sort them into a few classes"
    )


def _several_labels(labelling: Labelling) -> str | None:
    """`a;b` in a column is two. `a, b` and `a b` may be one, so their parts must recur."""
    names = {name.casefold(): name for name in labelling.classes}
    parts = {name: {part.strip() for part in _MARKS.split(name)} - {""} for name in names}
    uses = Counter(part for each in parts.values() for part in each)
    several = [name for name in names if re.search(r"\w\W*[;|]\W*\w", name)]
    if not labelling.column:  # a folder's name is more likely meant as it stands
        several = [name for name in several if any(uses[part] > 1 for part in parts[name])]
    likely = [
        name
        for name in names
        if (len(parts[name]) > 1 and all(uses[part] > 1 for part in parts[name]))
        or (" " in name and all(word in names for word in name.split()))
        or re.fullmatch(r"\d+( \d+)+", name)
    ]
    likely = [name for name in likely if not re.fullmatch(r"\d ?\+ ?\d", name)]  # Gleason's grades
    # Among a thousand classes there may well be a tiger, a shark and a tiger shark.
    if not several and 50 * len(likely) <= len(names):
        return None
    return (
        f"'{names[(several or likely)[0]]}' looks like several labels of one image, which is not "
        "supported. Give each image one class, such as a column of yes and no for one finding"
    )


def _minus_one(labelling: Labelling) -> str | None:
    """It is a class among signs and among other negative numbers. Elsewhere it may mean none."""
    names = set(labelling.classes)
    if "-1" not in names or any(re.fullmatch(r"-[\d.]+", name) for name in names - {"-1"}):
        return None
    count = int(np.sum(labelling.labels == labelling.classes.index("-1")))
    if names == {"-1", "1"} or (names == {"-1", "0", "1"} and 2 * count <= labelling.present.sum()):
        return None
    return (
        f"{count:,} images have the label -1, which may be a class or mean that they have none. "
        "If they have none, set data.unlabelled=-1"
    )


def listed_twice(paths: Sequence[str], labels: Sequence[str | None]) -> str | None:
    if len(set(paths)) == len(paths):
        return None
    first: dict[str, str] = {}
    pairs = ((path, label) for path, label in zip(paths, labels, strict=True) if label)
    several = {path for path, label in pairs if first.setdefault(path, label) != label}
    if len(several) < 2:  # one is a slip
        return None
    return (
        f"{len(several):,} images, such as {min(several)}, are listed with several labels, which "
        "is not supported. Give each image one row and one class"
    )
