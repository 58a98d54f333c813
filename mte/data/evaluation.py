"""Images as evaluation sees them: resized, cropped at the centre, and never replaced."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.data.decoding import decode
from mte.data.pixels import (
    Pixels,
    Unreadable,
    assumed_range,
    missing,
    normalise_,
    scale_pixels,
    unit_floats,
)
from mte.data.sources.base import Source
from mte.data.sources.labelling import Indices
from mte.data.views.crops import as_tensor, resize
from mte.data.workers import automatic_workers, run_jobs

log = logging.getLogger(__name__)
_LONGEST_ASPECT = 16  # a longer strip is shortened before it is resized, to bound the memory


@dataclass(frozen=True)
class EvalBatch:
    images: Tensor  # (batch, channels, height, width), normalised; empty if none was readable
    indices: Indices  # of these images in the source
    unreadable: list[tuple[int, str]]  # indices and reasons


class _Loaded(NamedTuple):
    images: Tensor
    indices: Indices
    unreadable: dict[int, str]
    misfit: str | None


def eval_batches(
    source: Source,
    preprocessing: Preprocessing,
    *,
    batch_size: int,
    device: torch.device | str,
    indices: ArrayLike | None = None,
    workers: int | None = None,
) -> Iterator[EvalBatch]:
    """Each image once and in order."""
    device = torch.device(device)
    chosen = np.arange(len(source)) if indices is None else np.asarray(indices, np.int64)
    jobs = [chosen[start : start + batch_size] for start in range(0, len(chosen), batch_size)]
    if workers is None:  # a worker repays its start only over several batches
        workers = min(automatic_workers(device), len(jobs) // 4)
    work = partial(_load, source, preprocessing)
    for number, loaded in enumerate(run_jobs(work, jobs, workers, device)):
        if number == 0 and loaded.misfit:
            log.warning(f"{source.description}: {loaded.misfit}")
        images = unit_floats(loaded.images.to(device, non_blocking=True))
        unreadable = list(loaded.unreadable.items())
        yield EvalBatch(normalise_(images, preprocessing), loaded.indices, unreadable)


def preprocess(image: Any, preprocessing: Preprocessing) -> Tensor:
    """A path, bytes, a Pillow image, an array or a tensor as (channels, height, width) input."""
    try:
        pixels = decode(image, preprocessing.channels)
    except Unreadable as error:
        name = image if isinstance(image, str | os.PathLike) else "the image"
        raise UserError(f"Cannot read {name}: {error}. Check the file.") from None
    if misfit := _misfit([_thinned(pixels)], preprocessing):
        log.warning(misfit)
    images = torch.from_numpy(np.array(_fit(pixels, preprocessing))).permute(2, 0, 1)
    return normalise_(unit_floats(images), preprocessing)


def _load(source: Source, preprocessing: Preprocessing, indices: Indices) -> _Loaded:
    images, samples, unreadable = [], [], {}
    for index in indices.tolist():
        try:
            with source.fixed_draws(index):
                pixels = source.read(index, preprocessing.channels)
        except Unreadable as error:
            unreadable[index] = str(error)
            continue
        images.append(_fit(pixels, preprocessing))
        if pixels.dtype != np.uint8 or preprocessing.low is not None:
            samples.append(_thinned(pixels))
    if len({image.dtype for image in images}) > 1:
        images = [i / np.float32(255) if i.dtype == np.uint8 else i for i in images]
    stack = np.array(images).reshape(-1, *preprocessing.image_size, preprocessing.channels)
    tensor = torch.from_numpy(stack if images else stack.astype(np.uint8)).permute(0, 3, 1, 2)
    kept = indices[~np.isin(indices, list(unreadable))]
    return _Loaded(tensor, kept, unreadable, _misfit(samples, preprocessing))


def _fit(pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Scaled, and at the backbone's size."""
    height, width = preprocessing.image_size
    if pixels.shape[:2] == (height, width):
        return scale_pixels(pixels, preprocessing)
    longest = _LONGEST_ASPECT * min(pixels.shape[:2]) * max(height, width) // min(height, width)
    pixels = _centre(pixels, min(pixels.shape[0], longest), min(pixels.shape[1], longest))
    rows, columns = pixels.shape[:2]
    # Rounded as torchvision's Resize and CenterCrop do, so that published scores carry over.
    least_rows = max(height, math.floor(height / preprocessing.crop_fraction))
    least_columns = max(width, math.floor(width / preprocessing.crop_fraction))
    size = (
        max(least_rows, least_columns * rows // columns),
        max(least_columns, least_rows * columns // rows),
    )
    image = as_tensor(scale_pixels(pixels, preprocessing))
    resized = resize(image, size, preprocessing.interpolation)[0].permute(1, 2, 0)
    return _centre(resized.numpy(), height, width)


def _centre(pixels: Pixels, height: int, width: int) -> Pixels:
    top, left = round((pixels.shape[0] - height) / 2), round((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width]


def _thinned(pixels: Pixels) -> Pixels:
    return pixels[:: 1 + len(pixels) // 32, :: 1 + pixels.shape[1] // 32].copy()


def _misfit(samples: list[Pixels], preprocessing: Preprocessing) -> str | None:
    """A warning if the backbone's intensity range would leave these images black or white."""
    shares = []
    for sample in samples:
        low, high = assumed_range(sample.dtype)
        if preprocessing.low is not None and preprocessing.high is not None:
            low, high = min(preprocessing.low), max(preprocessing.high)
        elif sample.dtype == np.uint8:
            continue
        values = sample[~missing(sample, preprocessing.nodata)].astype(np.float64)
        shares.append((values - low) / (high - low))
    share = np.concatenate(shares) if shares else np.zeros(0)
    if share.size == 0 or np.ptp(share) == 0:
        return None
    if np.mean((share < -0.1) | (share > 1.1)) > 0.25:
        problem = "lie largely outside the backbone's intensity range, and are clipped"
    elif np.ptp(share) < 0.1:
        problem = f"use only {np.ptp(share):.1%} of the backbone's intensity range"
    else:
        return None
    return f"The {samples[0].dtype} pixels {problem}. Rescale them to match its training images."
