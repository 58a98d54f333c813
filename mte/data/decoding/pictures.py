"""The formats that Pillow reads."""

import logging
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mte.data.decoding.arrays import check_size, upright, without_alpha
from mte.data.pixels import Pixels

# Named, because Pillow would otherwise hand some formats to outside programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "TIFF", "AVIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS rules


def open_with_pillow(file: Any) -> Image.Image:
    Image.init()
    picture = Image.open(file, formats=[name for name in _PILLOW_FORMATS if name in Image.OPEN])
    check_size(picture.height * picture.width)
    return picture


def from_pillow(picture: Image.Image, channels: int | None) -> Pixels:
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
        pixels = without_alpha(pixels)
    return upright(pixels, orientation)


def from_deep_png(file: Any, picture: Image.Image, channels: int | None) -> Pixels:
    import imagecodecs  # Pillow keeps only 8 bits of a 16-bit colour PNG

    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on every interlaced file
    orientation = _orientation(picture)
    file.seek(0)
    pixels = np.atleast_3d(imagecodecs.png_decode(file.read()))
    if pixels.shape[2] in (2, 4) and channels != pixels.shape[2]:
        pixels = without_alpha(pixels)
    return upright(pixels, orientation)


def _orientation(picture: Image.Image) -> int | None:
    if picture.format == "TIFF":  # Pillow has already turned it
        return None
    try:
        return picture.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError):  # damaged metadata does not spoil the pixels
        return None
