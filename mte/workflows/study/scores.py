"""Scores one run of a study, by the protocols of `mte eval` and `mte analyze`."""

import torch

from mte.core.readout import GLOBAL
from mte.evaluation.classification import Classification
from mte.evaluation.features import extract_features
from mte.evaluation.linear import LinearConfig, evaluate_linear
from mte.evaluation.sample import Sample
from mte.evaluation.scores import percentage
from mte.learner.learner import ObjectiveLearner
from mte.models.encoder import Encoder
from mte.recipe.loading import Recipe
from mte.workflows.analysis.robustness import score_shifts, score_sizes
from mte.workflows.study.file import StudyConfig


def score_run(
    encoder: Encoder,
    learner: ObjectiveLearner,
    recipe: Recipe,
    config: StudyConfig,
    sample: Sample,
    device: torch.device,
) -> dict[str, float]:
    """Percentages: `knn`, `linear`, `classifier`, `shift_4`, `size_48`, `size_48_measured` …"""
    encoder.to(device)
    workers = recipe.data.workers
    reading = LinearConfig.model_validate({"seed": recipe.seed, "data": {"workers": workers}})
    queries = extract_features(encoder, sample.queries, reading)
    scores = {}
    if "classifier" in config.scores:
        with torch.no_grad():
            head = learner.student.heads[GLOBAL].to(device)
            answers = head(queries.values.to(device)[None]).argmax(-1).cpu()
        scores["classifier"] = percentage(answers == sample.labels_of(queries))
    if "linear" in config.scores:
        task = Classification(
            sample.bank, sample.queries if sample.folds is None else None, reading
        )
        outcome = evaluate_linear(encoder, task, reading)
        scores["linear"] = task.scores(outcome.answers, outcome.indices)["top1"]
    if "knn" in config.scores or config.shifts or config.sizes:
        bank = extract_features(encoder, sample.bank, reading)
        scores["knn"] = sample.accuracy(bank, queries, device)
        scoring = (bank, sample, reading)
        for pixels, score in score_shifts(encoder, config.shifts, *scoring).items():
            scores[f"shift_{pixels}"] = score
        for side, by_correction in score_sizes(encoder, config.sizes, *scoring).items():
            for correction, score in by_correction.items():
                scores[f"size_{side}_{correction}".removesuffix("_off")] = score
    return scores
