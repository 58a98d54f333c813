"""Stored pixels: their channels, and their way to the 0–1 range and to a backbone's input."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mte.core.batch import upload
from mte.core.errors import UserError
from mte.core.preprocessing import LUMA, Preprocessing

# (height, width, channels), upright, in the file's own type. Integers that the file itself marks
# as missing make it a masked array.
Pixels = NDArray[Any]
FLAT = 0.1  # images that span less of the range than this have lost their contrast
MARGIN = 0.1  # of the range; a value that is further outside it counts as clipped
MOST_CLIPPED = 0.25


class Unreadable(Exception):
    """One image cannot be used. The message gives the reason, without the image's name."""


class Stated(NamedTuple):
    """What a file says of its values. It rides on the pixels' type, and so outlives any slicing."""

    depth: str
    black: float
    white: float
    padding: float = -np.inf  # values up to this one only surround the picture

    def on(self, pixels: Pixels) -> Pixels:
        return pixels.view(np.dtype(pixels.dtype.char, metadata={"stated": self}))


def stated(dtype: np.dtype[Any]) -> Stated | None:
    return dtype.metadata.get("stated") if dtype.metadata else None


def depth_of(dtype: np.dtype[Any]) -> str:
    return said.depth if (said := stated(dtype)) else dtype.name


def with_channels(pixels: Pixels, channels: int | None) -> Pixels:
    """Grey becomes colour and colour grey; any other mismatch has no safe reading."""
    found = pixels.shape[2]
    if channels in (None, found):
        return pixels
    if (found, channels) == (1, 3):
        return np.repeat(pixels, 3, axis=2)
    if (found, channels) == (3, 1):
        grey = (np.asarray(pixels) @ np.array(LUMA))[..., None]
        if np.ma.is_masked(pixels):
            grey = np.ma.masked_array(grey, missing(pixels, None).any(2, keepdims=True))
        return (grey if pixels.dtype.kind == "f" else grey.round()).astype(pixels.dtype)
    raise Unreadable(f"it has {found} channels where {channels} are expected")


def type_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def assumed_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Where the model states none. No image fills 32 or 64 bits: they only hold smaller ones."""
    if said := stated(dtype):
        return said.black, said.white
    return (0, 255) if _is_wide(dtype) else type_range(dtype)


def intensity_range(dtype: np.dtype[Any], preprocessing: Preprocessing) -> tuple[Pixels, Pixels]:
    """The stored values that become 0 and 1: one for each channel, or one for all."""
    if preprocessing.low is None or preprocessing.high is None:
        black, white = np.array(assumed_range(dtype), np.float64)[:, None]
        return black, white
    low, high = np.array([preprocessing.low, preprocessing.high])
    own, theirs = _white(preprocessing.depth), _white(depth_of(dtype))
    if own and theirs and high.max() > own / 2:  # the same picture, stored in other bits
        return low * (theirs / own), high * (theirs / own)
    return low, high


def _white(depth: str | None) -> int | None:
    return 2 ** int(bits[1]) - 1 if (bits := re.fullmatch(r"(\d+)-bit", depth or "")) else None


def _is_wide(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4


def missing(pixels: Pixels, nodata: float | None) -> NDArray[np.bool_]:
    """The values that no measurement may count."""
    absent = _absent(pixels, nodata)
    return absent | (pixels <= said.padding) if (said := stated(pixels.dtype)) else absent


def _absent(pixels: Pixels, nodata: float | None) -> NDArray[np.bool_]:
    absent = ~np.isfinite(np.asarray(pixels)) | np.ma.getmask(pixels)
    if nodata is not None:
        # Compared as float32, in which such values are usually stored and seldom typed exactly.
        with np.errstate(over="ignore"):
            absent |= np.asarray(pixels, np.float32) == np.float32(nodata)
    return absent


def scale_pixels(pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Plain 8-bit pixels as they are; all others as float32 in 0–1, missing ones at the mean."""
    if pixels.dtype == np.uint8 and preprocessing.low is None and preprocessing.nodata is None:
        return pixels
    low, high = intensity_range(pixels.dtype, preprocessing)
    if preprocessing.low is None and _is_wide(pixels.dtype):
        values = np.asarray(pixels)[~missing(pixels, preprocessing.nodata)]
        if values.size and (values.min() < low[0] or values.max() > high[0]):
            raise UserError(
                f"An image holds {pixels.dtype} values from {values.min()} to {values.max()}, "
                "and that type does not tell black from white. State the range with data.low "
                "and data.high, or convert the images to 8 or 16 bits."
            )
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.subtract(np.asarray(pixels), low, dtype=np.float32).view(np.float32)
        scaled /= (high - low).astype(np.float32)
    scaled.clip(0, 1, out=scaled)
    if pixels.dtype.kind == "f" or preprocessing.nodata is not None or np.ma.is_masked(pixels):
        fill = np.asarray(preprocessing.mean, np.float32)
        np.copyto(scaled, fill, where=_absent(pixels, preprocessing.nodata))
    return scaled


def on_scale(pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
    """`pixels`, unless they are plainly of another depth than the model's range: `Unreadable`.

    One image may rightly be dark or bright, so this lets more pass than the check of a source.
    """
    if preprocessing.low is None and (pixels.dtype == np.uint8 or stated(pixels.dtype)):
        return pixels
    low, high = intensity_range(pixels.dtype, preprocessing)
    thinned = pixels[:: 1 + len(pixels) // 32, :: 1 + pixels.shape[1] // 32]
    shares = ((np.asarray(thinned) - low) / (high - low))[~missing(thinned, preprocessing.nodata)]
    if not shares.size:
        return pixels
    if preprocessing.low is None:
        clipped = np.mean(abs(shares - 0.5) > 0.5 + MARGIN) > MOST_CLIPPED
        unsettled = pixels.itemsize == 2 and not preprocessing.full_range
        flat = unsettled and 0 < int(pixels.max()) - int(pixels.min()) < FLAT * (high - low)[0]
    else:
        clipped = not preprocessing.may_clip and np.median(shares) > 3
        flat = pixels.dtype == np.uint8 and np.all(255 - low < FLAT * (high - low))
    if clipped or flat:
        raise Unreadable(
            f"the model reads {low.min():g} to {high.max():g} as black to white, which leaves its "
            f"{depth_of(pixels.dtype)} values {'clipped' if clipped else 'flat'}; rescale it, or "
            "state the range with data.low and data.high"
        )
    return pixels


def unit_floats(images: Tensor) -> Tensor:
    """Scaled pixels as contiguous float32 in 0–1. Float input may be returned as it is."""
    if images.dtype != torch.uint8:
        return images.contiguous()
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def normalise_(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """In place, on (..., channels, height, width) in 0–1."""
    mean, std = upload([preprocessing.mean, preprocessing.std], images.device)[..., None, None]
    return images.sub_(mean).div_(std)
