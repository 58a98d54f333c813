"""Classification: the task, and k-NN on it. An answer is an image's best classes, in order."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from mte.core.errors import UserError
from mte.data.labels import match_labels
from mte.data.sources import Source, open_source
from mte.evaluation.calibration import HeldOut
from mte.evaluation.duplicates import Contents
from mte.evaluation.features import Model, Rows, extract_features
from mte.evaluation.heads import Classifier, Head
from mte.evaluation.knn import HEADLINE_K, TEMPERATURE, rankings_across
from mte.evaluation.scores import classification_scores, percentage, rank_classes
from mte.evaluation.splits import Split, Tested, check_apart
from mte.evaluation.subsets import FOLDS, label_fraction
from mte.evaluation.task import EvaluationConfig, Outcome, Task, named_exclusions
from mte.evaluation.verdicts import account, verdict
from mte.models.encoder import Encoder

_REPORTED_KS = (10, 20, 100, 200)


class Classification(Task):
    metric = "top1"
    given: Any = None  # --train as the user named it, for a run's record

    def __init__(
        self, train: Source, test: Source | None, config: EvaluationConfig, hold_out: bool = False
    ) -> None:
        """Without `test`, each fold of `train` is tested in turn or, with `hold_out`, one."""
        train, test = train.labelled() or train, test and (test.labelled() or test)
        if test is not None and config.folds is not None:
            raise UserError("folds divides --train where there is no --test. Drop one of the two.")
        if test is not None:
            check_apart(train, test)
        classes, labels, _ = matched = match_labels(train, test or train)
        if len(np.unique(labels)) < 2:
            raise UserError(
                f"All training images belong to '{classes[labels[0]]}', so there is nothing "
                "to tell apart. Give --train a source with two classes or more."
            )
        split = partial(
            Split, folds=config.folds or FOLDS, seed=config.seed, check_overlap=config.check_overlap
        )
        teaching, test_labels = Contents(train), matched[2]
        testing = teaching if test is None else Contents(test)
        self.holds_out = test is None and hold_out  # the test images are a part of `train`
        if self.holds_out:
            held = split(teaching, testing, labels).folds == 0
            teaching, testing = (teaching.subset(np.flatnonzero(x)) for x in (~held, held))
            labels, test_labels = labels[~held], labels[held]
        chosen = label_fraction(labels, config.label_fraction, config.seed)
        if teaching is not testing and config.label_fraction < 1:
            teaching, labels = teaching.subset(chosen), labels[chosen]
        self.split, self.classes = split(teaching, testing, test_labels), tuple(classes)
        # Under cross-validation every image is tested, and only these are learnt from.
        self.teaches = torch.full((len(labels),), teaching is not testing)
        self.teaches[chosen if teaching is testing else []] = True
        self.train_labels, self.test_labels = torch.tensor(labels), torch.tensor(test_labels)

    @classmethod
    def open(cls, train: Any, test: Any, config: EvaluationConfig, hold_out: bool = False) -> Self:
        bank = open_source(train, config.data if config.augments else config.read_once())
        queries = None if test is None else open_source(test, config.read_once())
        task = cls(bank, queries, config, hold_out)
        task.given = train
        return task

    def features(
        self, encoder: Encoder, side: Contents, config: EvaluationConfig, model: Model | None = None
    ) -> Rows:
        return extract_features(encoder, side.source, config, model, self.noting(side))

    def scores(self, answers: Tensor, tested: Tested) -> dict[str, Any]:
        scores = classification_scores(answers, tested.labels, self.classes)
        return scores | account(answers[:, 0] == tested.labels, tested)

    def difference(self, answers: Tensor, baseline: Tensor, tested: Tested) -> dict[str, Any]:
        return verdict(answers[:, 0] == tested.labels, baseline[:, 0] == tested.labels, tested)

    def table(self, answers: Tensor, tested: Tested) -> dict[str, list[Any]]:
        return {
            "label": [self.classes[label] for label in tested.labels.tolist()],
            "prediction": [self.classes[label] for label in answers[:, 0].tolist()],
        }


class KnnConfig(EvaluationConfig):
    k: PositiveInt = HEADLINE_K
    temperature: PositiveFloat = TEMPERATURE


def evaluate_knn(encoder: Encoder, task: Classification, config: KnnConfig) -> Outcome:
    split, ks = task.split, sorted({config.k, *_REPORTED_KS})
    bank = task.features(encoder, split.train, config)
    queries = bank if split.cross_validated else task.features(encoder, split.test, config)
    options = {"device": encoder.device, "ks": ks, "temperature": config.temperature}
    ranked = rankings_across(split.folds, bank, task.train_labels, queries, task.teaches, **options)
    tested = task.tested(queries.indices)
    by_k = {str(k): percentage(x[tested.rows, 0] == tested.labels) for k, x in ranked.items()}
    excluded = {
        "train": named_exclusions(task.train, bank),
        "test": {} if queries is bank else named_exclusions(task.test, queries),
    }
    count, details = int(task.teaches[bank.indices].sum()), {"k": config.k, "top1_by_k": by_k}
    return Outcome(encoder, ranked[config.k], queries.indices, excluded, count, details)


def evaluate_head(
    encoder: Encoder,
    head: Head,
    task: Classification,
    config: EvaluationConfig,
    *,
    excluded: dict[str, str],
    details: dict[str, Any],
    held_out: HeldOut | None = None,
) -> Outcome:
    """The one pass over the test images. `excluded` names unreadable training images."""
    classifier = Classifier(encoder.backbone, head).to(encoder.device)
    logits = task.features(encoder, task.split.test, config, classifier)
    answers = torch.cat([rank_classes(block) for block in logits.values.split(1024)])
    left_out = {"train": excluded, "test": named_exclusions(task.test, logits)}
    count = len(task.train) - len(excluded)
    if task.holds_out:  # never the labels of --test, which must not shape what is saved
        tested = task.tested(logits.indices)
        held_out = logits.values[tested.rows], tested.labels
    return Outcome(
        encoder, answers, logits.indices, left_out, count, details, head, logits.values, held_out
    )
