"""Counts the test images that a model has been shown in training."""

import numpy as np
import torch

from mte.data.sources import Source
from mte.data.workers import automatic_workers
from mte.evaluation.duplicates import Signatures, also_in, signatures
from mte.evaluation.sharing import join_shares, own_share
from mte.evaluation.subsets import Indices

_IMAGES_PER_WORKER = 1024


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
