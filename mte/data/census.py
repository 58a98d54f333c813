"""Reads many images in full, to count their sizes and types and to find the unreadable ones."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from mte.data.pixels import Unreadable, missing, with_channels
from mte.data.sources import Source
from mte.data.workers import run_jobs

_IMAGES_PER_JOB = 64


@dataclass
class Kind:
    """The images of one type and channel count."""

    images: int = 0
    with_missing_values: int = 0
    lowest: float | None = None
    highest: float | None = None


@dataclass
class Census:
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    kinds: dict[tuple[str, int], Kind] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Seen:
    shape: tuple[int, ...]
    dtype: str
    extremes: tuple[float, ...]  # empty if every value is missing
    has_missing: bool


def take_census(
    source: Source, indices: list[int], channels: int | None, nodata: float | None, workers: int
) -> Census:
    """An image that cannot give `channels` counts as unreadable."""
    census, console = Census(), Console(stderr=True)
    jobs = [indices[i : i + _IMAGES_PER_JOB] for i in range(0, len(indices), _IMAGES_PER_JOB)]
    results = run_jobs(partial(_look, source, channels, nodata), jobs, workers, torch.device("cpu"))
    hidden = not console.is_terminal
    for found in track(
        results, "Reading", len(jobs), console=console, transient=True, disable=hidden
    ):
        for index, seen in found.items():
            if isinstance(seen, str):
                census.unreadable[source.name(index)] = seen
                continue
            height, width, bands = seen.shape
            census.sizes[height, width] += 1
            kind = census.kinds.setdefault((seen.dtype, bands), Kind())
            kind.images += 1
            kind.with_missing_values += seen.has_missing
            known = [v for v in (kind.lowest, kind.highest, *seen.extremes) if v is not None]
            kind.lowest, kind.highest = min(known, default=None), max(known, default=None)
    return census


def _look(
    source: Source, channels: int | None, nodata: float | None, indices: list[int]
) -> dict[int, _Seen | str]:
    found: dict[int, _Seen | str] = {}
    for index in indices:
        try:
            pixels = source.read(index)
            try:
                with_channels(pixels[:1, :1], channels)
            except Unreadable:  # its last band may yet be alpha, or its alpha a band
                pixels = source.read(index, channels)
        except Unreadable as error:
            found[index] = str(error)
            continue
        can_lack = pixels.dtype.kind == "f" or nodata is not None or np.ma.is_masked(pixels)
        values = pixels[~missing(pixels, nodata)] if can_lack else pixels
        extremes = (float(np.min(values)), float(np.max(values))) if values.size else ()
        found[index] = _Seen(pixels.shape, pixels.dtype.name, extremes, values.size < pixels.size)
    return found
