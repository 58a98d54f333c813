"""Images and plots as data URIs, so that the page needs no other file."""

from base64 import b64encode
from contextlib import suppress
from io import BytesIO

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from mte.core.preprocessing import Preprocessing
from mte.data.pixels import Unreadable, scale_pixels, unit_floats
from mte.data.sources import Source
from mte.data.views.crops import as_tensor, resize
from mte.report.content import Picture

_LONGEST_SIDE = 128
_LOSSLESS_SIDE = 64
_PICTURE_SIDE = 96


def read_picture(
    preprocessing: Preprocessing, source: Source, row: int, label: str | None = None
) -> Picture:
    """The whole image, small, with its intensities as the model gets them."""
    small = torch.zeros(1, 1, 1)
    with suppress(Unreadable):  # it may have gone since it was first read
        pixels = source.read(row, preprocessing.channels, _PICTURE_SIDE)
        shrink = max(1, max(pixels.shape[:2]) / _PICTURE_SIDE)
        height, width = (max(1, round(side / shrink)) for side in pixels.shape[:2])
        image = as_tensor(scale_pixels(pixels, preprocessing))[:, :3]
        small = unit_floats(resize(image, (height, width), "bicubic")[0])
    return Picture(small, source.name(row), label)


def image_uri(pixels: Tensor) -> str:
    """From (channels, height, width) in 0–1. Of many channels, the first three are shown."""
    shown = pixels[:3] if len(pixels) >= 3 else pixels.mean(0, keepdim=True).expand(3, -1, -1)
    return _encode((shown.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def heat_uri(values: Tensor) -> str:
    """From (rows, columns), dark at its least and bright at its greatest."""
    low, high = values.aminmax()
    shares = ((values - low) / (high - low).clamp(min=1e-12)).cpu().numpy()
    return _encode(matplotlib.colormaps["magma"](shares, bytes=True)[..., :3])


def figure_uri(figure: Figure) -> str:
    buffer = BytesIO()
    figure.savefig(buffer, format="svg", transparent=True, metadata=_NO_METADATA)
    return _uri("image/svg+xml", buffer)


_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))


def _encode(rgb: np.ndarray) -> str:
    image, buffer = Image.fromarray(np.ascontiguousarray(rgb)), BytesIO()
    kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(buffer, kind, quality=90)
    return _uri(f"image/{kind}", buffer)


def _uri(kind: str, buffer: BytesIO) -> str:
    return f"data:{kind};base64,{b64encode(buffer.getvalue()).decode()}"
