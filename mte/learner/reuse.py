"""Frozen work, done once: for student and teacher in a pass, and for a pooled view in a run."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from mte.core.backbone import Backbone
from mte.core.batch import Batch

Work = Callable[[Tensor], Tensor]  # from images to a row for each


class Memory:
    """Keeps the results of frozen work on the current pass's views, and on those of the pool.

    The pool's are kept in main memory, for as many of its views as fit in `limit` bytes.
    """

    def __init__(self, pooled_views: int = 0, limit: int = 0) -> None:
        self._pooled_views, self._limit = pooled_views, limit
        self._batch: Batch | None = None
        self._of_pass: list[tuple[Tensor, Tensor]] = []
        self._rows: Tensor | None = None
        self._known = np.zeros(pooled_views, bool)

    def begin(self, batch: Batch | None) -> None:
        self._batch, self._of_pass = batch, []

    @torch.no_grad()
    def recall(self, views: Tensor, work: Work) -> Tensor:
        """`work` on (views, batch, ...), with views and batch as one axis."""
        for earlier, rows in self._of_pass:
            if earlier is views:
                return rows
        batch, images = self._batch, views.flatten(0, 1)
        if batch and batch.view_ids is not None and views is batch.global_views and self._limit:
            rows = self._pooled(images, batch.view_ids.ravel(), work)
        else:
            rows = work(images)
        self._of_pass.append((views, rows))
        return rows

    def _pooled(self, images: Tensor, ids: np.ndarray, work: Work) -> Tensor:
        old, new = np.flatnonzero(self._known[ids]), np.flatnonzero(~self._known[ids])
        parts = []
        if len(new):
            parts.append(rows := work(images[new]))
            if self._rows is None:  # the system gives this memory only as it is written
                count = min(self._pooled_views, self._limit // rows[0].nbytes)
                self._rows = torch.empty(count, *rows.shape[1:], dtype=rows.dtype)
            fits = np.flatnonzero(ids[new] < len(self._rows))
            self._rows[ids[new[fits]]] = rows[fits].cpu()
            self._known[ids[new[fits]]] = True
        assert self._rows is not None
        parts.append(self._rows[ids[old]].to(images.device))
        return torch.cat(parts)[np.concatenate([new, old]).argsort()]


class Trunk(nn.Module):
    """The first `blocks` blocks of a copy of the student's backbone, which never train.

    A copy, since ZeRO 3 needs every process to run the student's own blocks equally often.
    """

    def __init__(self, backbone: Backbone, blocks: int, memory: Memory) -> None:
        super().__init__()
        self.backbone, self.blocks, self.memory = backbone, blocks, memory

    def forward(self, views: Tensor) -> Tensor:
        return self.memory.recall(views, lambda x: self.backbone.encode_first(x, self.blocks))


def is_repeatable(backbone: Backbone) -> bool:
    """Whether an image's way through it in training is free of chance and of the other images."""
    return not any(
        isinstance(part, _BatchNorm | _DropoutNd) and getattr(part, "p", 1)
        for part in backbone.modules()
    )
