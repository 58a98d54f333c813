"""Training batches as a pure function of the seed, the step and the place in the global batch."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from mte.core.batch import Batch, BatchSplit, upload
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.core.randomness import derive_seed
from mte.data.ahead import Batches, one_ahead
from mte.data.config import DataConfig
from mte.data.labels import require_labels
from mte.data.pixels import normalise_, unit_floats
from mte.data.sources.base import Source, Stream
from mte.data.unreadable import UnreadableImages
from mte.data.views import mixing
from mte.data.views.augment import Augmenter
from mte.data.views.config import ViewsConfig
from mte.data.views.cropper import Cropped, Cropper, Job
from mte.data.views.device_crops import DeviceCrops
from mte.data.workers import automatic_workers, run_jobs


class TrainLoader:
    def __init__(
        self,
        source: Source,
        views: ViewsConfig,
        preprocessing: Preprocessing,
        config: DataConfig,
        *,
        seed: int,
        split: BatchSplit,
        process: int,
        device: torch.device | str,
        with_labels: bool | Literal["some"],  # "some": an image that has none gets -1
    ) -> None:
        if split.size > len(source):
            raise UserError(
                f"The batch of {split.size:,} is larger than {source.description}, which holds "
                f"{len(source):,} images. Set train.batch_size={len(source)} or less."
            )
        if views.mixes and not with_labels:
            raise UserError(
                "CutMix and Mixup are for supervised training. Set views.cutmix=0 views.mixup=0."
            )
        if views.pool is not None and isinstance(source, Stream):
            raise UserError("A stream's images cannot each have a pool. Set views.pool=null.")
        self.source, self.views, self.seed = source, views, seed
        self.split, self.process, self.device = split, process, torch.device(device)
        self.steps_per_epoch = len(source) // split.size
        self.workers = automatic_workers(self.device) if config.workers is None else config.workers
        some = with_labels == "some" and not views.mixes
        self._labelling = require_labels(source, of_all=not some) if with_labels else None
        self._skipped = UnreadableImages(source, config.max_unreadable)
        self._preprocessing, self._cache_mb = preprocessing, config.cache_mb
        self._augment = Augmenter(views, preprocessing, seed, self.device)
        self._crop = Cropper(
            source,
            views,
            preprocessing,
            seed=seed,
            reduced_decoding=config.reduced_decoding,
            process=process,
            processes=split.processes,
        )

    @property
    def unreadable(self) -> list[str]:
        """The images that this process has found unreadable."""
        return sorted({*self._skipped.reasons, *self.source.warned_of})

    def batches(self, start_step: int, stop_step: int) -> Batches:
        """`split.accumulation` batches for each step."""
        batches = self._batches(range(start_step, stop_step))
        return one_ahead(batches, self.device) if self.device.type == "cuda" else batches

    @cached_property
    def _device_crops(self) -> DeviceCrops:
        return DeviceCrops(self._crop, self._cache_mb, self.device)

    def _batches(self, steps: range) -> Batches:
        self._crop.restart_stream(steps.start)
        jobs = self._jobs(steps, self._device_crops)  # made first, since it instructs the cropper
        results = run_jobs(self._crop, jobs, self.workers, self.device)
        with closing(results):
            for cropped, (step, places) in zip(results, self._passes(steps), strict=True):
                self._skipped.record(cropped.unreadable.items(), len(cropped.indices))
                if not (cropped.crops or cropped.boxes):
                    raise self._skipped.error()
                yield self._finish(cropped, step, places)

    def _passes(self, steps: range) -> Iterator[tuple[int, range]]:
        for step in steps:
            for accumulation_index in range(self.split.accumulation):
                yield step, self.split.places(self.process, accumulation_index)

    def _loaded(self, places: range) -> range:
        return mixing.paired_places(places, self.split.size) if self.views.mixes else places

    def _jobs(self, steps: range, device_crops: DeviceCrops) -> Iterator[Job]:
        order, ordered_epoch = np.zeros(0, np.int64), None
        for step, places in self._passes(steps):
            places = self._loaded(places)
            if isinstance(self.source, Stream):
                yield Job(step, places, list(places))
                continue
            epoch, within = divmod(step, self.steps_per_epoch)
            if epoch != ordered_epoch:
                random = np.random.default_rng(derive_seed(self.seed, "order", epoch))
                order, ordered_epoch = random.permutation(len(self.source)), epoch
            indices = order[within * self.split.size :][places.start : places.stop]
            yield Job(step, places, indices.tolist(), device_crops.holds(indices))

    def _finish(self, cropped: Cropped, step: int, places: range) -> Batch:
        loaded = self._loaded(places)
        global_views, *local_views = (
            normalise_(unit_floats(crops.to(self.device, non_blocking=True)), self._preprocessing)
            if number < cropped.finished
            else self._augment(
                crops, number == 1, step, loaded, None if number else cropped.view_ids
            )
            for number, crops in enumerate(cropped.crops or self._device_crops(cropped))
        )
        labels = None
        if self._labelling is not None:
            labels = upload(self._labelling.labels[cropped.indices], self.device)
            if self.views.mixes:
                classes, views = len(self._labelling.classes), self.views
                images, weights = mixing.mix(
                    global_views[0],
                    labels,
                    classes,
                    views.cutmix,
                    views.mixup,
                    seed=self.seed,
                    step=step,
                    places=loaded,
                )
                own = slice(places.start - loaded.start, places.stop - loaded.start)
                global_views, labels = images[None, own], weights[own]
        return Batch(
            global_views,
            local_views[0] if local_views else None,
            labels,
            step,
            places,
            cropped.view_ids,
        )
