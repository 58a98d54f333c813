"""The workers' half of making views: read one pass's images and crop them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from mte.core.preprocessing import Preprocessing
from mte.core.randomness import derive_seed, keyed_uniforms, uniforms
from mte.data.decoding import decode
from mte.data.pixels import Pixels, Unreadable, on_scale, scale_pixels, unit_floats
from mte.data.seeding import seeded_globals
from mte.data.sources.base import Source, Stream
from mte.data.views.config import ViewsConfig
from mte.data.views.crops import DRAWS_PER_BOX, TINY_SIDE, Boxes, Crops
from mte.data.views.transform import OwnTransform

_ATTEMPTS = 100  # unreadable images in a row before a place is given up


class Job(NamedTuple):
    step: int
    places: range
    indices: list[int]  # of the images for these places; a stream ignores them
    on_device: bool = False  # the images are there already, and are not read


class Cropped(NamedTuple):
    # The global views, and the local ones if there are any, each (views, batch, channels, height,
    # width). Empty if there are `boxes`, or if a place found no readable image.
    crops: list[Tensor]
    indices: np.ndarray  # of the images that were used
    unreadable: dict[str, str]
    view_ids: np.ndarray | None = None  # (global views, batch), with a pool
    finished: int = 0  # the first so many of `crops` are the user's views, to be only normalised
    boxes: Sequence[Boxes] = ()  # for each size of view, if the device is to crop
    images: Tensor | None = None  # (batch, height, width, channels), if it does not have them yet


class Cropper:
    def __init__(
        self,
        source: Source,
        views: ViewsConfig,
        preprocessing: Preprocessing,
        *,
        seed: int,
        reduced_decoding: bool = False,
        process: int = 0,
        processes: int = 1,
    ) -> None:
        self.source, self.preprocessing, self.seed = source, preprocessing, seed
        self.process, self.processes, self.pool = process, processes, views.pool
        groups = [
            (views.global_count, views.image_size, views.global_scale),
            (views.local_count, views.local_image_size, views.local_scale),
        ]
        self.transform = None if views.transform is None else OwnTransform(views)
        # Training stretches as evaluation will. Bounds that leave out 1 already allow for a shape.
        follows = preprocessing.framing == "whole" and views.aspect[0] <= 1 <= views.aspect[1]
        shape = (views.aspect, views.interpolation, views.image_size if follows else None)
        self.groups = [Crops(*group, *shape) for group in groups if group[0]]
        self.tiny_views = max(max(group.size) for group in self.groups) <= TINY_SIDE
        # An image this large still gives its smallest crop about the view's resolution.
        side = max(max(group.size) / math.sqrt(group.scale[0]) for group in self.groups)
        self.least_side = math.ceil(side) if reduced_decoding else None
        self.uncut: tuple[Any, Any] | None = None  # the shape and type that the device crops
        self.stream: Iterator[tuple[str, Any]] | None = None
        self.stream_seed = seed

    def restart_stream(self, step: int) -> None:
        self.stream, self.stream_seed = None, derive_seed(self.seed, "stream", step)

    def leave_to_device(self) -> Pixels | None:
        """The first image, if it is tiny. Batches of its like are no longer cropped here."""
        if not self.tiny_views or self.transform or isinstance(self.source, Stream):
            return None
        with self.source.fixed_draws(0):
            found = self._read(0, 0, 0, {})
        if found is None or max(found[1].shape[:2]) > TINY_SIDE:
            return None
        pixels = scale_pixels(found[1], self.preprocessing)
        self.uncut = pixels.shape, pixels.dtype
        return pixels

    def __call__(self, job: Job) -> Cropped:
        batch, channels = len(job.places), self.preprocessing.channels
        draws = [
            uniforms(
                self.seed, f"crops {number}", job.step, job.places, group.count * DRAWS_PER_BOX
            ).reshape(batch, group.count, DRAWS_PER_BOX)
            for number, group in enumerate(self.groups)
        ]
        indices, unreadable = np.array(job.indices), dict[str, str]()
        slots, finished = self._slots(job), 0
        if slots is not None:
            draws[0] = keyed_uniforms(self.seed, "crops", slots, DRAWS_PER_BOX)
        crops = [_Views(group, batch, channels) for group in self.groups]
        tiny: dict[Any, dict[int, Pixels]] = defaultdict(dict)
        for row, (place, index) in enumerate(zip(job.places, job.indices, strict=True)):
            if job.on_device:
                break
            with (
                seeded_globals(self.seed, "read", job.step, place)
                if self.source.is_random
                else nullcontext()
            ):
                found = self._read(index, job.step, place, unreadable)
            if found is None:
                return Cropped([], indices, unreadable)
            indices[row], pixels = found
            if slots is not None and indices[row] != index:
                slots[row] += (indices[row] - index) * self.pool
                draws[0][row] = keyed_uniforms(self.seed, "crops", slots[row], DRAWS_PER_BOX)
            pixels = scale_pixels(pixels, self.preprocessing)
            own = self.transform(pixels, self.seed, job.step, place) if self.transform else []
            finished = len(own)
            # The way depends on the image alone, so its views do not depend on its batch.
            if not own and self.tiny_views and max(pixels.shape[:2]) <= TINY_SIDE:
                tiny[pixels.shape, pixels.dtype][row] = pixels
                continue
            for group, views, numbers in zip(self.groups, crops, draws, strict=True):
                views.put(row, own.pop(0) if own else group.of_image(pixels, numbers[row]))
        view_ids = None if slots is None else slots.T
        if self.uncut and (job.on_device or len(tiny.get(self.uncut, ())) == batch):
            height, width, _ = self.uncut[0]
            boxes = [g.boxes(height, width, d) for g, d in zip(self.groups, draws, strict=True)]
            whole = torch.from_numpy(np.array([*tiny[self.uncut].values()])) if tiny else None
            return Cropped([], indices, unreadable, view_ids, boxes=boxes, images=whole)
        for alike in tiny.values():
            rows, stack = list(alike), np.array([*alike.values()])
            for group, views, numbers in zip(self.groups, crops, draws, strict=True):
                views.put(rows, group.of_tiny_images(stack, numbers[rows]))
        return Cropped([views.tensor for views in crops], indices, unreadable, view_ids, finished)

    def _slots(self, job: Job) -> np.ndarray | None:
        """(batch, global views): which of its pool's views each image shows, none twice."""
        if self.pool is None:
            return None
        order = uniforms(self.seed, "pool", job.step, job.places, self.pool).argsort(1)
        return order[:, : self.groups[0].count] + np.array(job.indices)[:, None] * self.pool

    def _read(
        self, index: int, step: int, place: int, unreadable: dict[str, str]
    ) -> tuple[int, Pixels] | None:
        """The image, or else one drawn for this step and place, which keeps the batch whole."""
        channels, source = self.preprocessing.channels, self.source
        for attempt in range(_ATTEMPTS):
            name = None
            try:
                if isinstance(source, Stream):
                    name, stored = next(self._stream(source))
                    pixels = decode(stored, channels, self.least_side)
                else:
                    pixels = source.read(index, channels, self.least_side)
                return index, on_scale(pixels, self.preprocessing)
            except Unreadable as error:
                unreadable[name or source.name(index)] = str(error)
                index = derive_seed(self.seed, "replacement", step, place, attempt) % len(source)
        return None

    def _stream(self, source: Stream) -> Iterator[tuple[str, Any]]:
        if self.stream is None:
            info = get_worker_info()
            worker, workers = (info.id, info.num_workers) if info else (0, 1)
            reader, readers = worker * self.processes + self.process, workers * self.processes
            self.stream = source.endless(reader, readers, self.stream_seed)
        return self.stream


class _Views:
    """A batch being filled. It stays uint8 until floats arrive."""

    def __init__(self, group: Crops, batch: int, channels: int) -> None:
        shape = (group.count, batch, *group.size, channels)
        self.tensor = torch.empty(shape, dtype=torch.uint8).permute(0, 1, 4, 2, 3)

    def put(self, rows: int | list[int], views: Tensor) -> None:
        if views.shape == self.tensor.shape:
            self.tensor = views
            return
        if views.dtype != self.tensor.dtype:
            views = unit_floats(views)
            self.tensor = unit_floats(self.tensor)
        self.tensor[:, rows] = views
