"""What `mte fit` leaves in its folder: the classifier, the images to label next, and the page."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mte.core.files import staged
from mte.data.sources import Source
from mte.engine.parallel.launch import on_main
from mte.evaluation.calibration import HeldOut, sharpening
from mte.evaluation.duplicates import Contents, duplicate_sets
from mte.evaluation.familiarity import reference_of
from mte.evaluation.features import ReadingConfig, extract_features
from mte.evaluation.heads import Head, ProbeFeatures
from mte.evaluation.next_labels import most_useful
from mte.evaluation.subsets import Indices, stratified
from mte.evaluation.task import Outcome, Task
from mte.models.encoder import Encoder
from mte.report.sign_off import Answers, render_sign_off
from mte.workflows.evaluate import classifier
from mte.workflows.fit.label_lists import LABEL_NEXT, write_list
from mte.workflows.fit.lessons import labels_in

logger = logging.getLogger(__name__)

PAGE = "report.html"
FILES: tuple[str, ...] = (*classifier.FILES, PAGE, LABEL_NEXT)
_SAMPLE, _LISTED = 5000, 200


@dataclass(frozen=True)
class Scored:
    result: dict[str, Any]  # as `summarise` gives it
    task: Task
    outcome: Outcome  # of the model that is saved


def hand_over(
    folder: Path,
    encoder: Encoder,
    images: Source,
    config: ReadingConfig,
    *,
    head: Head | None = None,
    classes: Sequence[str] = (),
    held_out: HeldOut | None = None,
    scored: Scored | None = None,
    notes: Sequence[str] = (),
) -> Path | None:
    """Returns the list of images to label, unless none is left. All processes call it."""
    labels = labels_in(images)
    places = _sample(labels)
    contents, model = Contents(images.subset(places)), ProbeFeatures(encoder.backbone)
    logger.info(f"Comparing {len(places):,} images with each other.")
    rows = extract_features(encoder, contents.source, config, model, contents)
    contents = contents.subset(rows.indices)

    def write() -> Path | None:
        firsts = np.unique(duplicate_sets(contents.signatures(), contents.pixels))
        features, distinct = rows.values[firsts], places[rows.indices[firsts]]
        if head is None:
            encoder.save(folder / classifier.BACKBONE)
        else:
            groups = None if images.groups is None else images.groups[distinct]
            reference = reference_of(features, encoder.backbone.dim, groups)
            classifier.SavedClassifier.of(encoder, head, classes, reference, held_out).save(folder)
        known = int((labels[distinct] >= 0).sum())
        wanted = distinct[known:][most_useful(features[known:], features[:known], _LISTED)]
        listed = write_list(folder, images, wanted)
        answers = _answers(scored, held_out) if scored else None
        page = render_sign_off(images, encoder, answers, wanted.tolist(), listed.name, notes)
        with staged(folder / PAGE) as new:
            new.write_bytes(page)
        return listed if len(wanted) else None

    return on_main(write)


def _sample(labels: Indices) -> Indices:
    """The labelled images come first, so that a set of copies is known by a labelled one."""
    labelled, blank = np.flatnonzero(labels >= 0), np.flatnonzero(labels < 0)
    if not len(blank):
        return stratified(labels, _SAMPLE, seed=0)
    return np.concatenate([labelled, blank[stratified(labels[blank], _SAMPLE, seed=0)]])


def _answers(scored: Scored, held_out: HeldOut | None) -> Answers:
    task, outcome = scored.task, scored.outcome
    assert outcome.logits is not None
    tested = task.tested(outcome.indices)
    logits = outcome.logits[tested.rows] * (sharpening(*held_out) if held_out else 1)
    return Answers(
        scored.result,
        task.test.subset(outcome.indices[tested.rows]),
        task.classes,
        tested.labels.numpy(),
        outcome.answers[tested.rows, 0].numpy(),
        logits.softmax(1).amax(1).numpy(),
        len(held_out[1]) if held_out else 0,
    )
