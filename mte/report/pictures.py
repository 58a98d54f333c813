"""Images and plots as data URIs, so that the page needs no other file."""

from base64 import b64encode
from io import BytesIO

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

_LONGEST_SIDE = 128
_LOSSLESS_SIDE = 64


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
