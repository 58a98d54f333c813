"""How stored pixels become a backbone's input. It travels with the backbone."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from mte.core.config import Config


class Preprocessing(Config):
    """Per channel: x = clip((stored − low) / (high − low), 0, 1), then (x − mean) / std."""

    image_size: tuple[PositiveInt, PositiveInt]  # height, width
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    # None: the full range of each file's own integer type, or 0–1 for floats.
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    # Whether that None was settled for deep images too, so that no range may be estimated later.
    full_range: bool = False
    nodata: float | None = None  # a stored value that, like NaN, means "missing"
    # Evaluation resizes to image_size / crop_fraction and crops the centre; an image that
    # already has `image_size` is left alone.
    crop_fraction: float = 0.875
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"

    @property
    def channels(self) -> int:
        return len(self.mean)
