"""The page of `mte fit`: how good its classifier is, where it errs, and what to label next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mte.data.sources import Source
from mte.evaluation.subsets import Indices
from mte.models.encoder import Encoder
from mte.report.charts import answering_chart
from mte.report.page import render
from mte.report.pictures import read_picture
from mte.report.tables import Table

_CONFUSED, _ROWS, _ROWS_IN_A_PANEL, _MISTAKES, _WANTED = 16, 102, 17, 22, 55
_HEADER_LETTERS = 36  # longer names are numbered
_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Answers:
    """A score, and the images on which it rests."""

    result: Mapping[str, Any]
    images: Source
    classes: Sequence[str]
    labels: Indices
    predictions: Indices
    probabilities: NDArray[np.float32]
    calibrated_on: int  # the number of held-out labels


def render_sign_off(
    images: Source,
    encoder: Encoder,
    answers: Answers | None,
    wanted: Sequence[int],
    listed_in: str,
    notes: Sequence[str],
) -> bytes:
    """`wanted` are the places in `images` that the file `listed_in` names."""
    values: dict[str, Any] = {}
    if answers is not None:
        order = np.argsort(-answers.probabilities, kind="stable")
        hits = answers.labels == answers.predictions
        values = {
            "result": answers.result,
            "confusion": _confusion(answers),
            "classes": _classes(answers),
            "groups": _groups(answers),
            "thresholds": _thresholds(answers.probabilities, hits),
            "curve": answering_chart(hits[order]),
            "mistakes": order[~hits[order]][:_MISTAKES].tolist(),
        }
    return render(
        "sign_off.html",
        images=images,
        count=len(images.each_file_once()),
        labelled=len(labelled.each_file_once()) if (labelled := images.labelled()) else 0,
        size=encoder.preprocessing.image_size,
        picture_of=partial(read_picture, encoder.preprocessing),
        answers=answers,
        wanted=wanted,
        shown=_WANTED,
        listed_in=listed_in,
        notes=notes,
        **values,
    )


def _confusion(answers: Answers) -> Table:
    labels, predictions, count = answers.labels, answers.predictions, len(answers.classes)
    wrong = labels != predictions
    errors = np.bincount(np.concatenate([labels[wrong], predictions[wrong]]), minlength=count)
    shown = np.sort(np.argsort(-errors, kind="stable")[:_CONFUSED])
    names = columns = [answers.classes[label] for label in shown]
    if sum(map(len, names)) > _HEADER_LETTERS:
        columns = [str(number + 1) for number in range(len(shown))]
        names = list(map("{}. {}".format, columns, names))
    header, rows, shades = ["label", *columns], [], []
    note = "Each row is a label, and each column what the model said."
    for name, label in zip(names, shown, strict=True):
        said = np.bincount(predictions[labels == label], minlength=count)
        cells = [*said[shown], *[said.sum() - said[shown].sum()] * (count > len(shown))]
        rows.append([name, *(str(n or "") for n in cells)])
        shades.append([n / max(1, said.sum()) for n in cells])
    if count > len(shown):
        header.append("other")
        note += f" These are the {len(shown)} of {count:,} classes with the most mistakes."
    return Table("Confusion matrix", header, rows, note=note, shades=shades)


def _classes(answers: Answers) -> list[Table]:
    labels, predictions = answers.labels, answers.predictions
    have, said, right = (
        np.bincount(values, minlength=len(answers.classes))
        for values in (labels, predictions, labels[labels == predictions])
    )
    order = np.argsort(np.where(have, right / have.clip(1), 2), kind="stable")
    rows = [
        [answers.classes[c], f"{have[c]:,}", _share(right[c], said[c]), _share(right[c], have[c])]
        for c in order
    ]
    return _panels("Classes", ["class", "images", "precision", "recall"], rows)


def _groups(answers: Answers) -> list[Table]:
    scores, sizes = answers.result["per_group"] or {}, Counter(answers.images.spelled_groups())
    order = sorted(scores, key=scores.__getitem__)
    rows = [[name, f"{sizes[name]:,}", f"{scores[name]:.1f}"] for name in order]
    return _panels("Groups", ["group", "images", "accuracy"], rows)


def _panels(title: str, header: list[str], rows: list[list[str]]) -> list[Table]:
    """The first rows of a table, in parts that can stand side by side."""
    if 0 < len(rows) <= _ROWS_IN_A_PANEL:
        return [Table(title, header, rows)]
    starts = range(0, min(len(rows), _ROWS), _ROWS_IN_A_PANEL)
    parts = {start: rows[start : start + _ROWS_IN_A_PANEL] for start in starts}
    return [
        Table(f"{title} {start + 1} to {start + len(part)} of {len(rows):,}", header, part)
        for start, part in parts.items()
    ]


def _thresholds(probabilities: NDArray[np.float32], hits: NDArray[np.bool_]) -> Table:
    rows = []
    for least in (0, *_THRESHOLDS):
        kept = hits[probabilities >= least]
        shares = _share(len(kept), len(hits)), _share(kept.sum(), len(kept))
        rows.append([f"≥ {least:g}" if least else "any", f"{len(kept):,}", *shares])
    header = ["probability", "images", "answered", "accuracy"]
    note = "In per cent. A row with few images is a rough guide."
    return Table("Choosing a threshold", header, rows, note=note)


def _share(part: int, whole: int) -> str:
    return f"{100 * part / whole:.1f}" if whole else "–"
