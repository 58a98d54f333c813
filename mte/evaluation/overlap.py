"""Counts the test images that a model has been shown in training."""

import logging

import numpy as np
import torch

from mte.core.collectives import process_index
from mte.data.labels import require_labels
from mte.data.sources import Source
from mte.data.sources.base import Stream
from mte.data.workers import automatic_workers
from mte.evaluation.duplicates import Signatures, also_in, signatures
from mte.evaluation.sharing import join_shares, own_share
from mte.evaluation.subsets import Indices, stratified

logger = logging.getLogger(__name__)

_IMAGES_PER_WORKER = 1024
_MOST_COMPARED = 50_000


def can_vote(
    train: Source,
    test: Source,
    device: torch.device,
    most_voters: int | None = _MOST_COMPARED,
    most_queries: int | None = _MOST_COMPARED,
) -> bool:
    """Whether the labels of `train` give a fair k-NN score on `test`. All processes call it."""
    bank, queries = None if isinstance(train, Stream) else train.labelled(), test.labelled()
    if not bank or not queries:
        return False
    if not set(bank.label_names() or ()) & set(queries.label_names() or ()):
        return _refusing("have no class in common")
    if shared_groups(bank, queries):
        return _refusing("share a group")
    voters, asked = (
        source.subset(stratified(require_labels(source).labels, most or len(source), seed=0))
        for source, most in ((bank, most_voters), (queries, most_queries))
    )
    seen = count_overlap(voters, asked, device, train.config.workers)
    if seen and process_index() == 0:
        least = "At least " if len(voters) < len(bank) else ""
        logger.warning(f"{least}{seen:,} of {len(asked):,} images of data.val are in data.train.")
    # Only a part of the bank was compared, and the rest holds as many in proportion.
    return 2 * seen * len(bank) / len(voters) <= len(asked) or _refusing("are largely the same")


def _refusing(reason: str) -> bool:
    logger.info(f"The training and validation images {reason}, so the first do not vote in k-NN.")
    return False


def count_overlap(train: Source, test: Source, device: torch.device, workers: int | None) -> int:
    """All processes call it."""
    return int(also_in(*(_of(source, device, workers) for source in (train, test))).sum())


def count_overlap_of_folds(
    images: Source, folds: Indices, device: torch.device, workers: int | None
) -> int:
    """The images that also occur in another fold."""
    rows = _of(images, device, workers)
    return sum(int(also_in(rows[folds != f], rows[folds == f]).sum()) for f in np.unique(folds))


def shared_groups(train: Source, test: Source) -> list[str]:
    return sorted(set(train.group_names() or ()) & set(test.group_names() or ()))


def _of(source: Source, device: torch.device, workers: int | None) -> Signatures:
    own = source.subset(np.arange(len(source))[own_share(len(source), 1)])
    if workers is None:
        workers = min(automatic_workers(device), len(own) // _IMAGES_PER_WORKER)
    return join_shares(torch.from_numpy(signatures(own, workers)), device).numpy()
