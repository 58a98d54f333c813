"""Tells without a model which images are the same picture, whatever their names or formats.

A signature is a small thumbnail in 8-bit levels, followed by how far re-encoding may move it.
Brightness and contrast are kept, for they are often all that tells two look-alikes apart.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from mte.data.pixels import LUMA, Pixels, Unreadable, assumed_range, missing
from mte.data.sources.base import Source
from mte.data.sources.labelling import Indices
from mte.data.workers import automatic_workers, run_jobs

Signatures = NDArray[np.float32]  # (images, LENGTH); the row of an unreadable image is NaN

_SIDE, _COLOUR_SIDE, _SEARCH_SIDE = 12, 2, 4
LENGTH = _SIDE**2 + 2 * _COLOUR_SIDE**2 + 1  # grey, two colour differences, the tolerance

# JPEG's noise averages out over a cell of the thumbnail, so it falls with the image's side.
_NOISE_TIMES_SIDE, _LEAST_TOLERANCE, _MOST_TOLERANCE = 80, 0.5, 3.0  # root mean square, in levels
_SHARE_OF_CONTRAST = 0.15  # or all faint images would be one picture
_WORST_CELL = 4  # tolerances; noise is spread out, and a defect is not
_CANDIDATES = 8
_IMAGES_PER_JOB, _QUERY_BLOCK = 256, 2048


def signature(pixels: Pixels) -> NDArray[np.float32]:
    """One decoded image, of any size, depth and number of bands, as (LENGTH,) numbers."""
    bands = pixels.shape[2]
    if pixels.dtype.kind == "f" or np.ma.is_masked(pixels):
        pixels = np.where(missing(pixels, None), 0, np.asarray(pixels)).astype(pixels.dtype)
    low, high = assumed_range(pixels.dtype)
    planes = np.stack([_shrunk(pixels[..., band], _SIDE) for band in range(bands)], 2)
    small = (planes.astype(np.float64) - low) * (255 / (high - low))
    grey = small @ LUMA if bands == 3 else small.mean(2)
    colours = [_shrunk(small[..., band] - grey, _COLOUR_SIDE) for band in (0, -1)]

    noise = _NOISE_TIMES_SIDE / min(pixels.shape[:2])
    tolerance = np.clip(noise, _LEAST_TOLERANCE, _MOST_TOLERANCE)
    if pixels.dtype != np.uint8:  # deep images often fill a small part of their type's range
        tolerance *= min(1, (float(pixels.max()) - float(pixels.min())) / (high - low))
    tolerance = min(tolerance, _SHARE_OF_CONTRAST * grey.std())
    values = np.concatenate([grey, *colours, tolerance], axis=None)
    return values.clip(-1e18, 1e18).astype(np.float32)  # their squares must stay finite


def signatures(source: Source, workers: int | None = None) -> Signatures:
    """One row for each image of the source. `workers=None` chooses their number."""
    cpu, count = torch.device("cpu"), len(source)
    jobs = [range(at, min(at + _IMAGES_PER_JOB, count)) for at in range(0, count, _IMAGES_PER_JOB)]
    if workers is None:
        workers = min(automatic_workers(cpu), len(jobs) // 4)
    rows = np.empty((count, LENGTH), np.float32)
    for job, part in zip(jobs, run_jobs(partial(_read, source), jobs, workers, cpu), strict=True):
        rows[job.start : job.stop] = part
    return rows


def also_in(first_signatures: Signatures, second_signatures: Signatures) -> NDArray[np.bool_]:
    """For each image of the second set, whether the same picture is in the first."""
    found = np.zeros(len(second_signatures), bool)
    for _, in_second in matching_pairs(first_signatures, second_signatures):
        found[in_second] = True
    return found


def matching_pairs(first: Signatures, second: Signatures) -> Iterator[tuple[Indices, Indices]]:
    """Block by block, rows of `first` and of `second` that show the same picture.

    Each row of `second` is paired with a few of its copies at most.
    """
    known, asked = (np.flatnonzero(np.isfinite(rows[:, -1])) for rows in (first, second))
    if not len(known):
        return
    tree = KDTree(_search_keys(first)[known])
    asked = asked[np.argsort(second[asked, -1])]  # a block then searches no further than it must
    for start in range(0, len(asked), _QUERY_BLOCK):
        block = asked[start : start + _QUERY_BLOCK]
        reach = float(second[block[-1], -1]) * np.sqrt(LENGTH - 1) + 1e-9
        _, nearest = tree.query(
            _search_keys(second[block]), _CANDIDATES, distance_upper_bound=reach
        )
        rows, ranks = np.nonzero(nearest < len(known))
        in_first, in_second = known[nearest[rows, ranks]], block[rows]
        same = _same_picture(first[in_first], second[in_second])
        yield in_first[same], in_second[same]


def contrast(rows: Signatures) -> NDArray[np.float32]:
    """The standard deviation of each grey thumbnail, in levels."""
    return rows[:, : _SIDE**2].std(1)


def _same_picture(first: Signatures, second: Signatures) -> NDArray[np.bool_]:
    tolerance = np.minimum(first[:, -1], second[:, -1])
    gaps = np.abs(first[:, :-1] - second[:, :-1])
    close = np.sqrt(np.square(gaps).mean(1)) <= tolerance
    return close & (gaps.max(1) <= _WORST_CELL * tolerance)


def _search_keys(rows: Signatures) -> NDArray[np.float32]:
    """A coarser thumbnail, scaled so that two keys are never further apart than their rows."""
    cell = _SIDE // _SEARCH_SIDE
    grey = rows[:, : _SIDE**2].reshape(-1, _SEARCH_SIDE, cell, _SEARCH_SIDE, cell)
    return grey.sum((2, 4)).reshape(-1, _SEARCH_SIDE**2) / cell


def _read(source: Source, indices: range) -> Signatures:
    rows = np.full((len(indices), LENGTH), np.nan, np.float32)
    for row, index in enumerate(indices):
        try:
            with source.fixed_draws(index):
                rows[row] = signature(source.decode(source.stored(index)))  # past the cache
        except Unreadable:
            continue
    return rows


def _shrunk(plane: NDArray, side: int) -> NDArray[np.float32]:
    picture = Image.fromarray(np.asarray(plane, np.float32))
    return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))
