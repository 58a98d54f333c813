"""The one reader of images. The format is told from the content, never from the name."""

import io
import logging
import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from torch import Tensor

from mte.data.pixels import Pixels, Unreadable, type_range, with_channels

MAX_PIXELS = 150_000_000
MAX_VALUES = 4 * MAX_PIXELS  # pixels × bands

# Named, because Pillow would otherwise hand some formats to outside programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "TIFF", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # places in the header

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS rules


def decode(image: Any, channels: int | None = None, least_side: int | None = None) -> Pixels:
    """A path, a file's bytes, a Pillow image, an array or a channels-first tensor as pixels.

    A JPEG may come back reduced as far as `least_side`. Raises `Unreadable`.
    """
    try:
        pixels = _decode(image, channels, least_side)
    except (Unreadable, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Unreadable("it is not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"it is past the limit of {MAX_PIXELS:,} pixels; tile it") from None
    except Exception as error:  # damaged files make decoders raise nearly anything
        raise Unreadable(getattr(error, "strerror", None) or str(error) or repr(error)) from None
    return with_channels(_usual_type(pixels), channels)


def _decode(image: Any, channels: int | None, least_side: int | None) -> Pixels:
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            return _from_file(file, channels, least_side)
    if isinstance(image, bytes):
        return _from_file(io.BytesIO(image), channels, least_side)
    if isinstance(image, Image.Image):
        return _from_pillow(image, channels)
    if isinstance(image, Tensor):
        tensor = image.detach().cpu()
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        return array.transpose(1, 2, 0) if array.ndim == 3 else _bands_last(array, channels)
    if isinstance(image, np.ndarray):
        return _bands_last(image, channels)
    raise Unreadable("it is empty" if image is None else f"a {type(image).__name__} is no image")


def _from_file(file: Any, channels: int | None, least_side: int | None) -> Pixels:
    head = file.read(32)
    file.seek(0)
    if not head:
        raise Unreadable("the file is empty")
    if head.startswith(b"\x93NUMPY"):
        return _from_npy(file, channels)
    if head.startswith(_TIFF_SIGNATURES):
        return _from_tiff(file, channels)
    picture = _open_with_pillow(file)
    if picture.format == "PNG" and head[_PNG_DEPTH] == 16 and head[_PNG_COLOUR_TYPE] != 0:
        return _from_deep_png(file, picture, channels)
    if least_side:
        picture.draft(None, (least_side, least_side))
    return _from_pillow(picture, channels)


def _open_with_pillow(file: Any) -> Image.Image:
    Image.init()
    picture = Image.open(file, formats=[name for name in _PILLOW_FORMATS if name in Image.OPEN])
    _check_size(picture.height * picture.width)
    return picture


def _from_pillow(picture: Image.Image, channels: int | None) -> Pixels:
    # Other libraries switch this on for the whole process, and half a JPEG then passes as whole.
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        picture.load()
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient
    orientation = _orientation(picture)
    if picture.mode == "1":
        picture = picture.convert("L")
    elif picture.mode in ("P", "PA") and picture.has_transparency_data:
        picture = picture.convert("RGBA")
    elif picture.mode not in ("L", "LA", "RGB", "RGBA", "F") and picture.mode[0] != "I":
        picture = picture.convert("RGB")
    pixels = np.atleast_3d(np.asarray(picture))
    if picture.format == "PPM" and picture.mode == "I":  # Pillow widens a 16-bit PGM
        pixels = pixels.astype(np.uint16)
    if picture.mode in ("LA", "RGBA") and channels != pixels.shape[2]:
        pixels = _without_alpha(pixels)
    return _upright(pixels, orientation)


def _from_deep_png(file: Any, picture: Image.Image, channels: int | None) -> Pixels:
    import imagecodecs  # Pillow keeps only 8 bits of a 16-bit colour PNG

    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on every interlaced file
    orientation = _orientation(picture)
    file.seek(0)
    pixels = np.atleast_3d(imagecodecs.png_decode(file.read()))
    if pixels.shape[2] in (2, 4) and channels != pixels.shape[2]:
        pixels = _without_alpha(pixels)
    return _upright(pixels, orientation)


def _from_npy(file: Any, channels: int | None) -> Pixels:
    npy = np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    shape, _, _ = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)
    _check_size(math.prod(sorted(shape)[-2:]), math.prod(shape))
    file.seek(0)
    return _bands_last(np.load(file, allow_pickle=False), channels)


def _from_tiff(file: Any, channels: int | None) -> Pixels:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        _check_size(page.imagelength * page.imagewidth, series.size)
        kinds = tifffile.PHOTOMETRIC
        if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
            file.seek(0)  # palette, CMYK and the like need Pillow's colour conversion
            return _from_pillow(_open_with_pillow(file), channels)
        pixels = _tiff_bands_last(series.asarray(maxworkers=1), series.axes, channels)
        orientation, nodata = page.tags.valueof("Orientation"), page.tags.valueof("GDAL_NODATA")

    if pixels.dtype.kind in "bu":
        white = 2**page.bitspersample - 1
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        pixels = white - pixels if page.photometric == kinds.MINISWHITE else pixels
        pixels = (pixels * (255 / white)).round().astype(np.uint8) if white < 255 else pixels
    declares_alpha = tuple(page.extrasamples) in ((1,), (2,)) and pixels.shape[2] in (2, 4)
    if declares_alpha and channels != pixels.shape[2] and (channels or _is_mask(pixels[..., -1])):
        pixels = _without_alpha(pixels)
    # In an 8-bit file the tagged value is nearly always black or white, and a true colour too.
    if nodata is not None and pixels.dtype != np.uint8:
        pixels = np.ma.masked_array(pixels, pixels == float(nodata))
    return _upright(pixels, orientation)


def _tiff_bands_last(array: Pixels, axes: str, channels: int | None) -> Pixels:
    if "Q" in axes:  # an array that was saved without saying what its axes are
        return _bands_last(array, channels)
    others = [axis for axis, length in zip(axes, array.shape, strict=True) if length > 1]
    others = [axis for axis in others if axis not in "YX"]
    if len(others) > 1 or set(others) & set("ZT"):
        raise Unreadable(f"it is a stack with axes {axes}; save each plane as a file")
    array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
    return array.reshape(*array.shape[:2], -1)


def _bands_last(array: Pixels, channels: int | None) -> Pixels:
    """Of an array's first and last axis, the bands are the one that is clearly shorter."""
    while array.ndim > 3 and array.shape[0] == 1:
        array = array[0]
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3:
        first, middle, last = array.shape
        if last == channels != first or last < min(first, middle) or last <= min(first, 4):
            return array
        if first == channels != last or first < min(middle, last) or first <= 4:
            return array.transpose(1, 2, 0)
    raise Unreadable(
        f"an array of shape {array.shape} is not clearly one image; "
        "save one image a file, and set data.channels if it has more bands than rows"
    )


def _usual_type(pixels: Pixels) -> Pixels:
    if pixels.size == 0 or pixels.dtype.kind not in "buif":
        raise Unreadable(f"{pixels.dtype} values of shape {pixels.shape} are not pixels")
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * 255
    if pixels.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.ma.filled(pixels.astype(np.float32, copy=False), np.nan)
    return np.require(pixels, pixels.dtype.newbyteorder("="), ["C", "W"])


def _check_size(pixels: int, values: int = 0) -> None:
    if pixels > MAX_PIXELS or values > MAX_VALUES:
        raise Unreadable(
            f"it is past the limit of {MAX_PIXELS:,} pixels or {MAX_VALUES:,} values; tile it"
        )


def _is_mask(band: Pixels) -> bool:
    """Many writers declare any fourth band to be alpha. True alpha is mostly opaque or clear."""
    return bool(np.isin(band, (0, type_range(band.dtype)[1])).mean() > 0.5)


def _without_alpha(pixels: Pixels) -> Pixels:
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if colour.min() != colour.max() or alpha.min() == alpha.max():
        return colour
    # One flat grey: the drawing is in the alpha channel, so show it on a contrasting ground.
    white = type_range(pixels.dtype)[1]
    ground = white if colour.max() < white / 2 else 0
    shown = ground + (colour.astype(np.float64) - ground) * alpha / white
    return (shown if pixels.dtype.kind == "f" else shown.round()).astype(pixels.dtype)


def _orientation(picture: Image.Image) -> int | None:
    if picture.format == "TIFF":  # Pillow has already turned it
        return None
    try:
        return picture.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError):  # damaged metadata does not spoil the pixels
        return None


def _upright(pixels: Pixels, orientation: int | None) -> Pixels:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
