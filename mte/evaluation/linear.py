"""The linear probe, on features that are cached or computed afresh from augmented images."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mte.core.batch import BatchSplit
from mte.core.collectives import process_count, process_index
from mte.core.errors import UserError
from mte.data.loader import TrainLoader
from mte.data.views.config import ViewsConfig
from mte.evaluation.calibration import HeldOut, spread
from mte.evaluation.classification import Classification, evaluate_head
from mte.evaluation.duplicates import Contents
from mte.evaluation.features import (
    default_batch_size,
    extract_features,
    frozen,
    readable_images,
)
from mte.evaluation.grid import ProbeGrid, Trial
from mte.evaluation.heads import Classifier, Head, ProbeFeatures
from mte.evaluation.probe import (
    Probe,
    ProbeConfig,
    choose,
    fit_cached,
    split_training,
    train_cached,
)
from mte.evaluation.scores import RANKS, percentage, rank_classes
from mte.evaluation.splits import NothingToScore, Split
from mte.evaluation.subsets import Indices
from mte.evaluation.task import Outcome, named_exclusions
from mte.evaluation.whitening import Whitener
from mte.models.encoder import Encoder

_ENOUGH_TO_CALIBRATE = 300  # held-out images; with fewer, all are cross-validated


class LinearConfig(ProbeConfig):
    mode: Literal["cached", "augmented"] = "cached"

    @property
    def augments(self) -> bool:
        return self.mode == "augmented"


def evaluate_linear(encoder: Encoder, task: Classification, config: LinearConfig) -> Outcome:
    if config.mode == "augmented":
        if task.split.cross_validated:
            raise UserError("mode=augmented is not cross-validated. Give --test, or mode=cached.")
        return _evaluate_augmented(encoder, task, config)

    model = ProbeFeatures(encoder.backbone)
    features = task.features(encoder, task.split.train, config, model)
    values, labels = features.values, task.train_labels[features.indices]
    columns, teaches = model.columns(values.shape[1]), task.teaches[features.indices]

    def logits_of(head: Head, rows: Tensor) -> Tensor:
        return F.linear(values[rows, columns[head.features]], head.weight, head.bias)

    def fit(rows: Tensor, warn: bool) -> tuple[Probe, Tensor]:
        """And the rows that chose it."""
        if not rows.any():
            raise UserError("A fold has no images to learn from. Use more labelled images.")
        own = values if rows.all() else values[rows]
        groups = _groups(task, features.indices[rows.numpy()])
        kept, held = map(torch.from_numpy, split_training(labels[rows].numpy(), config, groups))
        arguments = own, labels[rows], (kept, held), columns, len(task.classes), config
        probe = fit_cached(*arguments, score=accuracy, device=encoder.device, warn=warn)
        return probe, rows.nonzero()[held, 0]

    (probe, held), excluded = fit(teaches, warn=True), named_exclusions(task.train, features)
    head, details = probe.head, {"mode": config.mode, **probe.details}
    held_out: HeldOut | None = logits_of(probe.candidate, held), labels[held]
    if not _ENOUGH_TO_CALIBRATE <= len(held) < teaches.sum():
        taught = task.split.train.subset(features.indices[teaches.numpy()])
        own = values[teaches, columns[head.features]]
        held_out = _out_of_fold(probe, taught, own, labels[teaches], config, encoder)
    if task.split.folds is None:
        return evaluate_head(
            encoder, head, task, config, excluded=excluded, details=details, held_out=held_out
        )
    folds = torch.from_numpy(task.split.folds[features.indices])
    answers, logits = labels.new_empty(len(labels), RANKS), torch.empty(len(labels), len(head.bias))
    for fold in folds.unique():
        held = folds == fold
        own = logits_of(fit(teaches & ~held, warn=False)[0].head, held)
        answers[held] = rank_classes(own)
        # Each fold chooses a rate of its own, and with it a scale.
        logits[held] = own * spread(logits_of(head, held)) / (spread(own) or 1)
    left_out, count = {"train": excluded, "test": {}}, int(teaches.sum())
    return Outcome(
        encoder, answers, features.indices, left_out, count, details, head, logits, held_out
    )


def _out_of_fold(
    probe: Probe,
    images: Contents,
    values: Tensor,  # only the columns that the probe reads
    labels: Tensor,
    config: LinearConfig,
    encoder: Encoder,
) -> HeldOut | None:
    """Every training image's logits, from the chosen head as it is trained on the other folds."""
    try:
        folds = Split(images, images, labels.numpy(), check_overlap=config.check_overlap).folds
    except NothingToScore:
        return None
    assert folds is not None
    chosen, classes = Trial(**probe.details["chosen"], loss=0), len(probe.head.bias)
    run, logits = {chosen.features: slice(0, values.shape[1])}, torch.empty(len(labels), classes)
    for held in (torch.from_numpy(folds == fold) for fold in np.unique(folds)):
        whitener = Whitener.fit(values[~held], encoder.backbone.dim, encoder.device)
        grid = ProbeGrid(run, (chosen.rate,), classes, whitener)
        train_cached(grid, values, labels, (~held).nonzero()[:, 0], config)
        head = grid.head(chosen)
        logits[held] = F.linear(values[held], head.weight, head.bias)
    return logits, labels


def _groups(task: Classification, indices: Indices) -> Indices | None:
    return None if task.train.groups is None else task.train.groups[indices]


def accuracy(predictions: Tensor, labels: Tensor) -> float:
    return percentage(predictions == labels)


def _evaluate_augmented(encoder: Encoder, task: Classification, config: LinearConfig) -> Outcome:
    """The published protocol: random crops and flips, and features as the backbone gives them."""
    model = ProbeFeatures(encoder.backbone)
    # Training would put another image in an unreadable one's place, so those are found first.
    readable = readable_images(encoder, task.train, config, task.noting(task.split.train))
    task.tested(np.arange(len(task.test)))  # a refusal comes before the training
    labels = task.train_labels[readable.indices].numpy()
    parts = split_training(labels, config, _groups(task, readable.indices))
    kept, held = (readable.indices[part] for part in parts)
    per_process = min(config.train.batch_size, len(kept)) // process_count()
    if not per_process:
        raise UserError(
            f"A batch of {min(config.train.batch_size, len(kept))} images cannot be shared among "
            f"{process_count()} processes. Use fewer processes, or mode=cached."
        )
    loader = TrainLoader(
        task.train.subset(kept),
        _crops_and_flips(encoder),
        encoder.preprocessing,
        config.data,
        seed=config.seed,
        split=BatchSplit(per_process, process_count()),
        process=process_index(),
        device=encoder.device,
        with_labels=True,
    )
    steps = config.train.total_steps(loader.steps_per_epoch)
    pass_size = config.images_per_pass or default_batch_size(encoder.preprocessing, encoder.device)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for batch in loader.batches(0, steps):
            assert batch.labels is not None
            passes = batch.global_views[0].split(pass_size)
            with config.autocast(encoder.device):
                features = torch.cat([model(images) for images in passes])
            yield features.float(), batch.labels

    values = extract_features(encoder, task.train.subset(held), config, model).values
    width = values.shape[1]
    whitener = Whitener.identity(width, encoder.device)
    grid = ProbeGrid(model.columns(width), config.rates, len(task.classes), whitener)
    with frozen(model, encoder.device):
        grid.fit(batches(), steps, shared=True)
    winner, details = choose(grid, values, task.train_labels[held], accuracy)
    head, details = grid.head(winner), {"mode": config.mode, **details}
    logits = Classifier(encoder.backbone, head).logits(values)
    held_out = (logits, task.train_labels[held]) if len(kept) < len(labels) else None
    excluded = named_exclusions(task.train, readable)
    return evaluate_head(
        encoder, head, task, config, excluded=excluded, details=details, held_out=held_out
    )


def _crops_and_flips(encoder: Encoder) -> ViewsConfig:
    size = encoder.preprocessing.image_size
    return ViewsConfig(preset="supervised", size=size, randaugment=0, cutmix=0, erasing=0)
