"""k-NN accuracy during training, by the protocol of `mte eval knn`."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from mte.backbones.pixels import pixel_size
from mte.core.collectives import process_index
from mte.core.config import Config
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.data.evaluation import EvalBatch
from mte.data.labels import match_labels
from mte.data.sources import Source
from mte.data.sources.base import Stream
from mte.evaluation.features import Model, ReadingConfig, collect, frozen, own_batches
from mte.evaluation.knn import HEADLINE_K, knn_rankings
from mte.evaluation.scores import percentage
from mte.evaluation.subsets import hold_out, stratified

logger = logging.getLogger(__name__)

_KEPT_BYTES = 2**30
_QUERY_SHARE = 0.2  # of `val`, when it has to supply the bank too


class MonitorConfig(Config):
    every: NonNegativeInt | None = None  # steps; null: each quarter of the run; 0: its ends only
    bank: PositiveInt | None = 50_000  # the most training images that vote; null: all
    queries: PositiveInt | None = 10_000  # the most validation images scored; null: all
    use_train: bool = False  # without data.val, cross-validate on the labels of data.train

    def due(self, step: int, total_steps: int) -> bool:
        every = -(-total_steps // 4) if self.every is None else self.every
        return step in (0, total_steps) or (every > 0 and step % every == 0)


class KnnMonitor:
    """Scores the same images at every call, so that a run's scores compare. All processes call it.

    If `train` has no labels or is a stream, `val` is divided into the bank and the queries.
    """

    def __init__(
        self,
        train: Source,
        val: Source,
        preprocessing: Preprocessing,
        config: MonitorConfig,
        *,
        device: torch.device,
        workers: int | None = None,
    ) -> None:
        if val.labels is not None and (isinstance(train, Stream) or train.labels is None):
            bank, queries = hold_out(val.labels, _QUERY_SHARE, seed=0)
            if not len(queries):
                raise UserError(
                    "data.train has no labels, and data.val has only one image of each class, so "
                    "k-NN has nothing to score. Add labelled images, or set data.val=null."
                )
            logger.info("data.train gives no labelled bank, so k-NN votes with most of data.val.")
            train, val = val.subset(bank), val.subset(queries)
        _, train_labels, val_labels = match_labels(train, val)
        self._preprocessing, self._device = preprocessing, device
        self._bank = _Images(train, train_labels, config.bank, device, workers)
        self._queries = _Images(val, val_labels, config.queries, device, workers)

    def __call__(self, backbone: Model) -> float:
        """Top-1 in per cent. `backbone` is on the monitor's device, and is left as it was."""
        return self._score(backbone, self._preprocessing)

    def pixel_score(self) -> float:
        """The score of the pixels themselves, made smaller if the images are large."""
        size = pixel_size(self._preprocessing.image_size)
        return self._score(
            nn.Flatten(), self._preprocessing.model_copy(update={"image_size": size})
        )

    def _score(self, model: Model, preprocessing: Preprocessing) -> float:
        bank, bank_labels = self._bank.features(model, preprocessing)
        queries, labels = self._queries.features(model, preprocessing)
        ranked = knn_rankings(bank, bank_labels, queries, device=self._device)[HEADLINE_K]
        return percentage(ranked[:, 0] == labels)


class _Images:
    """A fixed choice of labelled images. Small ones are decoded once and kept."""

    def __init__(
        self,
        source: Source,
        labels: NDArray,
        limit: int | None,
        device: torch.device,
        workers: int | None,
    ) -> None:
        if limit is not None and limit < len(source):
            chosen = stratified(labels, limit, seed=0)
            source, labels = source.subset(chosen), labels[chosen]
        self._source, self._labels = source, labels
        self._device, self._reading = device, ReadingConfig.with_workers(workers)
        self._kept: dict[Preprocessing, list[EvalBatch]] = {}
        self._reported: set[int] = set()

    def features(self, model: Model, preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
        """The features and labels of the readable images."""
        batches = own_batches(self._source, preprocessing, self._device, self._reading)
        values = len(self._source) * preprocessing.channels * np.prod(preprocessing.image_size)
        if 4 * values <= _KEPT_BYTES:
            if preprocessing not in self._kept:
                self._kept[preprocessing] = [replace(b, images=b.images.cpu()) for b in batches]
            # Copies, in case the model changes its input in place.
            batches = (
                replace(batch, images=batch.images.to(self._device, copy=True))
                for batch in self._kept[preprocessing]
            )
        with frozen(model, self._device):
            features = collect(lambda b: model(b.images), batches, self._source, self._device)
        for place, reason in features.excluded:
            if place not in self._reported and process_index() == 0:
                logger.warning("k-NN leaves out %s: %s", self._source.name(place), reason)
            self._reported.add(place)
        return features.values, torch.from_numpy(self._labels[features.indices]).long()
