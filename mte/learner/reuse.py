"""Frozen work, done once: for student and teacher in a pass, and for a fixed view in a run."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from mte.core.backbone import Backbone
from mte.core.batch import Batch
from mte.core.compiling import compiling, region
from mte.core.learner import Autocast
from mte.core.network import FrozenWork


class Trunk:
    """The first `blocks` of a backbone that never trains, or all of a frozen teacher.

    Its results on `views.pool` are kept in main memory, for as many views as fit in `limit` bytes.
    """

    def __init__(self, backbone: Backbone, blocks: int, view_count: int, limit: int) -> None:
        self._backbone, self._blocks, self._limit = backbone, blocks, limit
        self._rows: Tensor | None = None
        self._known = np.zeros(view_count, bool)

    @torch.no_grad()
    def work_on(self, batch: Batch, autocast: Autocast) -> FrozenWork:
        images = batch.global_views.flatten(0, 1)
        if batch.view_ids is None or not self._limit:
            rows = _first_blocks(self._backbone, images, self._blocks, autocast)
        else:
            with compiling(None), autocast():  # the number of new views varies
                rows = self._recall(images, batch.view_ids.ravel())
        return FrozenWork(batch.global_views, self._blocks, rows)

    def _recall(self, images: Tensor, ids: NDArray[np.int64]) -> Tensor:
        parts = []
        old, new = np.flatnonzero(self._known[ids]), np.flatnonzero(~self._known[ids])
        if len(new):
            parts.append(rows := self._backbone.encode_first(images[new], self._blocks))
            if self._rows is None:  # the system gives this memory only as it is written
                count = min(len(self._known), self._limit // rows[0].nbytes)
                self._rows = torch.empty(count, *rows.shape[1:], dtype=rows.dtype)
            fits = np.flatnonzero(ids[new] < len(self._rows))
            self._rows[ids[new[fits]]] = rows[fits].cpu()
            self._known[ids[new[fits]]] = True
        assert self._rows is not None
        parts.append(self._rows[ids[old]].to(images.device))
        return torch.cat(parts)[np.concatenate([new, old]).argsort()]


@region
def _first_blocks(backbone: Backbone, images: Tensor, blocks: int, autocast: Autocast) -> Tensor:
    with autocast():
        return backbone.encode_first(images, blocks)


def is_repeatable(backbone: Backbone) -> bool:
    """Whether an image's way through it in training is free of chance and of the other images."""
    return not any(
        isinstance(part, _BatchNorm | _DropoutNd) and getattr(part, "p", 1)
        for part in backbone.modules()
    )
