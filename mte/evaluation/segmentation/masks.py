"""Finds each image's mask, and reads it as one integer for each pixel."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from mte.core.errors import UserError
from mte.data.pixels import Unreadable
from mte.data.sources import Source
from mte.data.sources.files import is_hidden

logger = logging.getLogger(__name__)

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
    stored = {path for masks in listed.values() for paths in masks.values() for path in paths}
    if spare := sorted(stored - set(found)):
        logger.warning(f"{len(spare):,} masks have no image and are left out, such as {spare[0]}.")
    return found


def _masks_in(root: Path, subfolder: Path) -> dict[Path, list[Path]]:
    """By their paths without suffix. Going straight to the folder passes through any links."""
    masks: dict[Path, list[Path]] = {}
    for path in (root / subfolder).glob("*"):
        if path.suffix.lower() in _SUFFIXES and not is_hidden(path.name) and not path.is_fifo():
            masks.setdefault(subfolder / path.stem, []).append(path)
    return masks


@dataclass
class Palettes:
    """What the masks' values stand for, which tells whether palette indices name the classes."""

    meanings: set[tuple[int, int]] = field(default_factory=set)  # used indices with their colours
    tables: set[bytes] = field(default_factory=set)
    plain: set[int] = field(default_factory=set)  # the values of masks without a palette

    def add(self, values: NDArray[np.int64], palette: NDArray[np.int64] | None) -> None:
        if palette is None:
            self.plain.update(values.tolist())
        else:
            self.meanings.update(zip(values.tolist(), palette[values].tolist(), strict=True))
            self.tables.add(palette.tobytes())


def palettes_disagree(first: Palettes, second: Palettes) -> bool:
    """Among themselves, or with masks that have no palette and hold the same colours."""
    meanings, plain = first.meanings | second.meanings, first.plain | second.plain
    indices, colours = {index for index, _ in meanings}, {colour for _, colour in meanings}
    one_to_one = len(indices) == len(colours) == len(meanings)
    differ = len(first.tables | second.tables) > 1 and not one_to_one
    return differ or len(colours & plain) > len(indices & plain)


def read_mask(path: Path) -> tuple[NDArray[np.int64], NDArray[np.int64] | None]:
    """(height, width) of grey values, palette indices or colours' codes; and each index's code."""
    try:
        values, palette = _stored_values(path)
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unreadable(f"its mask {path} cannot be read ({error})") from None
    if values.dtype.kind not in "biuf" or not np.array_equal(values, np.rint(values * 1.0)):
        raise UserError(f"The mask {path} holds values that are not whole. Store class numbers.")
    values = values.astype(np.int64)
    if values.ndim == 2:
        return values, palette
    if values.ndim != 3 or values.shape[2] > 4:
        raise UserError(
            f"The mask {path} has the shape {values.shape}. Store one class number for each pixel."
        )
    return (values[..., 0] if values.shape[2] < 3 else _colour_codes(values)), palette


def _colour_codes(colours: NDArray[np.int64]) -> NDArray[np.int64]:
    red, green, blue = np.moveaxis(colours[..., :3], -1, 0)
    return np.where((red == green) & (red == blue), red, _COLOUR + (red << 16 | green << 8 | blue))


def is_colour(value: int) -> bool:
    return value >= _COLOUR


def class_name(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if is_colour(value) else str(value)


def _stored_values(path: Path) -> tuple[NDArray, NDArray[np.int64] | None]:
    if path.suffix.lower() == ".npy":
        return np.load(path, allow_pickle=False), None
    with Image.open(path) as image:
        if image.format == "JPEG":
            raise UserError(
                f"The mask {path} is a JPEG, which changes class numbers. Make it again as a PNG."
            )
        upright = ImageOps.exif_transpose(image)
        values = np.asarray(upright.convert("L") if upright.mode == "1" else upright)
        if upright.mode not in ("P", "PA"):
            return values, None
        colours = np.array(upright.getpalette() or (), np.int64).reshape(-1, 3)
        return values, _colour_codes(np.pad(colours, ((0, 256 - len(colours)), (0, 0))))
