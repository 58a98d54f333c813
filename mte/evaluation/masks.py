"""Finds each image's mask, and reads it as one integer for each pixel."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from mte.core.errors import UserError
from mte.data.pixels import Unreadable
from mte.data.sources import Source

_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".npy")
_COLOUR = 1 << 24  # added to 0xRRGGBB, which keeps colours apart from class numbers


def find_masks(images: Source, folder: Path) -> list[Path]:
    """For `folder/images/a/b.jpg`, the file `folder/masks/a/b` with any lossless suffix."""
    listed: dict[Path, dict[Path, list[Path]]] = {}
    found = []
    for place in range(len(images)):
        name = images.name(place)
        stem = Path(name).relative_to(folder / "images").with_suffix("")
        if stem.parent not in listed:
            listed[stem.parent] = _masks_in(folder / "masks", stem.parent)
        masks = listed[stem.parent]
        if stem not in masks:
            raise UserError(
                f"{name} has no mask. Save it as {folder / 'masks' / stem}.png; JPEG will not do, "
                "because it changes the class numbers."
            )
        if len(masks[stem]) > 1:
            both = " and ".join(map(str, sorted(masks[stem])))
            raise UserError(f"{name} has more than one mask: {both}. Keep one.")
        found.append(masks[stem][0])
    return found


def _masks_in(root: Path, subfolder: Path) -> dict[Path, list[Path]]:
    """By their paths without suffix. Going straight to the folder passes through any links."""
    masks: dict[Path, list[Path]] = {}
    for path in (root / subfolder).glob("*"):
        if path.suffix.lower() in _SUFFIXES:
            masks.setdefault(subfolder / path.stem, []).append(path)
    return masks


def read_mask(path: Path) -> NDArray[np.int64]:
    """(height, width): grey values or palette indices, or else a code for each colour."""
    try:
        values = _stored_values(path)
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unreadable(f"its mask {path} cannot be read ({error})") from None
    if values.dtype.kind not in "biuf" or not np.array_equal(values, np.rint(values * 1.0)):
        raise UserError(f"The mask {path} holds values that are not whole. Store class numbers.")
    values = values.astype(np.int64)
    if values.ndim == 2:
        return values
    if values.ndim != 3 or values.shape[2] > 4:
        raise UserError(
            f"The mask {path} has the shape {values.shape}. Store one class number for each pixel."
        )
    if values.shape[2] < 3:
        return values[..., 0]
    red, green, blue = np.moveaxis(values[..., :3], 2, 0)
    return np.where((red == green) & (red == blue), red, _COLOUR + (red << 16 | green << 8 | blue))


def is_colour(value: int) -> bool:
    return value >= _COLOUR


def class_name(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if is_colour(value) else str(value)


def _stored_values(path: Path) -> NDArray:
    if path.suffix.lower() == ".npy":
        return np.load(path, allow_pickle=False)
    with Image.open(path) as image:
        if image.format == "JPEG":
            raise UserError(
                f"The mask {path} is a JPEG, which changes class numbers. Make it again as a PNG."
            )
        upright = ImageOps.exif_transpose(image)
        return np.asarray(upright.convert("L") if upright.mode == "1" else upright)
