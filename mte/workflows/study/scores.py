"""Scores one run of a study, by the protocols of `mte eval` and `mte analyze`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mte.core.errors import UserError
from mte.core.overrides import merge, parse_overrides
from mte.core.readout import GLOBAL
from mte.evaluation.analyses.tokens import AllTokens, fuse
from mte.evaluation.classification import Classification
from mte.evaluation.features import extract_features
from mte.evaluation.linear import LinearConfig, evaluate_linear
from mte.evaluation.sample import Sample
from mte.evaluation.scores import percentage
from mte.evaluation.verdicts import account
from mte.learner.learner import ObjectiveLearner
from mte.models.encoder import Encoder
from mte.multitoken.readout import MultiTokenReadout
from mte.recipe.loading import Recipe
from mte.workflows.analysis.robustness import score_shifts, score_sizes
from mte.workflows.evaluate.finetune import FinetuneConfig, finetune, read_finetune_config
from mte.workflows.study.file import StudyConfig


def tuning(recipe: Recipe, config: StudyConfig, sample: Sample) -> FinetuneConfig:
    """Runs of one seed are fine-tuned on the same labels."""
    if sample.split.cross_validated:
        raise UserError("Fine-tuning needs labels in data.train. Drop `finetune` from `scores`.")
    own = {"seed": recipe.seed, "device": recipe.train.device, "data.workers": recipe.data.workers}
    return read_finetune_config(merge(parse_overrides(own), config.finetune), None)


def scored(
    encoder: Encoder,
    learner: ObjectiveLearner,
    recipe: Recipe,
    config: StudyConfig,
    sample: Sample,
    device: torch.device,
) -> dict[str, Any]:
    """`scores` are percentages: `knn`, `linear`, `classifier`, `shift_4`, `size_48_measured` …

    `accounts` holds what stands beside each of those that `scores` names.
    """
    encoder.to(device)
    workers = recipe.data.workers
    reading = LinearConfig.model_validate({"seed": recipe.seed, "data": {"workers": workers}})
    sample, bank, queries = replace(sample, seen=encoder.seen).read(
        lambda side: extract_features(encoder, side.source, reading, contents=side)
    )
    tested, hits = sample.tested(queries), {}
    if "classifier" in config.scores:
        with torch.no_grad():
            head = learner.student.heads[GLOBAL].to(device)
            answers = head(queries.values.to(device)[None]).argmax(-1).cpu()
        hits["classifier"] = answers[tested.rows] == tested.labels
    if "linear" in config.scores:
        task = Classification(
            sample.bank, None if sample.split.cross_validated else sample.queries, reading
        )
        task.split = sample.split  # which has compared the images already
        outcome = evaluate_linear(encoder, task, reading)
        hits["linear"] = outcome.answers[tested.rows, 0] == tested.labels
    if "finetune" in config.scores:
        keys = tuning(recipe, config, sample)
        outcome = finetune(encoder, Classification(sample.bank, sample.queries, keys), keys, None)
        hits["finetune"] = outcome.answers[tested.rows, 0] == tested.labels
    if "fused" in config.scores:
        sides, readout = [bank, queries], learner.evaluated().readout
        if isinstance(readout, MultiTokenReadout):
            model, count = AllTokens(encoder.backbone, readout).to(device), 1 + readout.count
            sides = [
                fuse(extract_features(encoder, side, reading, model), count, [*range(1, count)])
                for side in (sample.bank, sample.queries)
            ]
        hits["fused"] = sample.hits(sides[0], sides[1], device)
    if "knn" in config.scores or config.shifts or config.sizes:
        hits["knn"] = sample.hits(bank, queries, device)
    scores = {name: percentage(each) for name, each in hits.items()}
    if config.shifts or config.sizes:
        scoring = (bank, sample, reading)
        for pixels, score in score_shifts(encoder, config.shifts, *scoring).items():
            scores[f"shift_{pixels}"] = score
        for side, by_correction in score_sizes(encoder, config.sizes, *scoring).items():
            for correction, score in by_correction.items():
                scores[f"size_{side}_{correction}".removesuffix("_off")] = score
    # Every seed is scored on the same images, so a difference needs each image's own outcome.
    accounts = {
        name: account(each, tested) | {"hits": np.packbits(each.numpy()).tobytes().hex()}
        for name, each in hits.items()
    }
    sizes = tested.groups and Counter(tested.groups)
    return {
        "scores": scores,
        "accounts": accounts,
        "group_sizes": sizes,
        "n_test": len(tested.rows),
    }
