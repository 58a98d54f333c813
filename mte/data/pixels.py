"""Stored pixels: their channels, and their way to the 0–1 range and to a backbone's input."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing

# (height, width, channels), upright, in the file's own type. Integers that the file itself marks
# as missing make it a masked array.
Pixels = NDArray[Any]
LUMA = (0.299, 0.587, 0.114)


class Unreadable(Exception):
    """One image cannot be used. The message gives the reason, without the image's name."""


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
    """The range where none is stated. No image fills 32 or 64 bits: they only hold smaller ones."""
    return (0, 255) if _is_wide(dtype) else type_range(dtype)


def _is_wide(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4


def missing(pixels: Pixels, nodata: float | None) -> NDArray[np.bool_]:
    absent = ~np.isfinite(np.asarray(pixels)) | np.ma.getmask(pixels)
    if nodata is not None:
        # Compared as float32, in which such values are usually stored and seldom typed exactly.
        with np.errstate(over="ignore"):
            absent |= np.asarray(pixels, np.float32) == np.float32(nodata)
    return absent


def scale_pixels(pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Plain 8-bit pixels as they are; all others as float32 in 0–1, missing ones at the mean."""
    low: Any = preprocessing.low
    high: Any = preprocessing.high
    if low is None or high is None:
        if pixels.dtype == np.uint8 and preprocessing.nodata is None:
            return pixels
        low, high = assumed_range(pixels.dtype)
        if _is_wide(pixels.dtype):
            values = np.asarray(pixels)[~missing(pixels, preprocessing.nodata)]
            if values.size and (values.min() < low or values.max() > high):
                raise UserError(
                    f"An image holds {pixels.dtype} values from {values.min()} to {values.max()}, "
                    "and that type does not tell black from white. State the range with data.low "
                    "and data.high, or convert the images to 8 or 16 bits."
                )
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.array(pixels, np.float32)
        scaled -= np.asarray(low, np.float32)
        scaled /= (np.asarray(high, np.float64) - low).astype(np.float32)
    scaled.clip(0, 1, out=scaled)
    if pixels.dtype.kind == "f" or preprocessing.nodata is not None or np.ma.is_masked(pixels):
        fill = np.asarray(preprocessing.mean, np.float32)
        np.copyto(scaled, fill, where=missing(pixels, preprocessing.nodata))
    return scaled


def unit_floats(images: Tensor) -> Tensor:
    """Scaled pixels as contiguous float32 in 0–1. Float input may be returned as it is."""
    if images.dtype != torch.uint8:
        return images.contiguous()
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def upload(values: Any, device: torch.device) -> Tensor:
    """Numbers as an int64 or float32 tensor on `device`, without making the host wait for it."""
    array = np.asarray(values)
    tensor = torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else np.float32))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def normalise_(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """In place, on (..., channels, height, width) in 0–1."""
    mean, std = upload([preprocessing.mean, preprocessing.std], images.device)[..., None, None]
    return images.sub_(mean).div_(std)
