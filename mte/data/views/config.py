"""The recipe's `views` section: which random changes turn an image into views."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mte.core.backbone import Size
from mte.core.config import CommaSeparated, Config, Share
from mte.data.config import PYTHON_PREFIX

# What each preset changes in the defaults below, which are the `natural` preset.
PRESETS: dict[str, dict[str, Any]] = {
    "natural": {},
    "grey": {"jitter_strength": (0.4, 0.4, 0, 0), "grey": 0, "solarize": 0},
    "aerial": {
        "vertical_flip": 0.5,
        "quarter_turn": 0.5,
        "jitter_strength": (0.4, 0.4, 0, 0),
        "grey": 0,
        "solarize": 0,
    },
    "supervised": {
        "global_count": 1,
        "global_scale": (0.08, 1),
        "jitter": 0,
        "grey": 0,
        "blur": 0,
        "solarize": 0,
        "randaugment": 9,
        "cutmix": 1,
        "erasing": 0.25,
    },
}


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


def _one_or_three(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) not in (1, 3):
        raise ValueError("give one probability, or three: first view, second view, local views")
    return values * (3 // len(values))


def _transform(value: Any) -> Any:
    if not (value is None or callable(value) or re.fullmatch(r"\w[\w.]*:\w+", str(value))):
        raise ValueError("give module:name, or a callable from Python")
    return value


def _stored_transform(value: Any) -> str | None:
    return (
        PYTHON_PREFIX + getattr(value, "__name__", type(value).__name__).strip("<>")
        if callable(value)
        else value
    )


Transform = Annotated[
    Any, AfterValidator(_transform), PlainSerializer(_stored_transform, when_used="json")
]
Sides = Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=2), CommaSeparated]
Area = Annotated[float, Field(gt=0, le=1)]
Scale = Annotated[tuple[Area, Area], CommaSeparated, AfterValidator(_ordered)]
Bounds = Annotated[tuple[PositiveFloat, PositiveFloat], CommaSeparated, AfterValidator(_ordered)]
HueShift = Annotated[float, Field(ge=0, le=0.5)]
Jitter = Annotated[  # brightness, contrast, saturation, hue
    tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, HueShift], CommaSeparated
]


class ViewsConfig(Config):
    preset: Literal["natural", "grey", "aerial", "supervised"] = "natural"
    transform: Transform = None  # in the place of the crops and the changes below

    size: Sides = (224,)
    global_count: PositiveInt = 2
    global_scale: Scale = (0.4, 1.0)
    local_size: Sides = (96,)
    local_count: NonNegativeInt = 0
    local_scale: Scale = (0.05, 0.4)
    aspect: Bounds = (3 / 4, 4 / 3)
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    pool: PositiveInt | None = None  # global views are drawn from so many fixed ones of each image

    flip: Share = 0.5
    vertical_flip: Share = 0.0
    quarter_turn: Share = 0.0
    jitter: Share = 0.8
    jitter_strength: Jitter = (0.4, 0.4, 0.2, 0.1)
    grey: Share = 0.2
    local_jitter_strength: Jitter | None = None  # None: as for the global views
    local_grey: Share | None = None  # likewise
    blur: Annotated[tuple[Share, ...], CommaSeparated, AfterValidator(_one_or_three)] = (
        1.0,
        0.1,
        0.5,
    )
    blur_sigma: Bounds = (0.1, 2.0)  # in pixels when `size` is 224, and in proportion otherwise
    solarize: Share = 0.2  # of the second global view

    randaugment: Annotated[float, Field(ge=0, le=10)] = 0.0  # the magnitude
    cutmix: NonNegativeFloat = 0.0  # α of the Beta distribution
    mixup: NonNegativeFloat = 0.0  # likewise
    erasing: Share = 0.0

    @property
    def image_size(self) -> Size:
        return self.size[0], self.size[-1]

    @property
    def local_image_size(self) -> Size:
        return self.local_size[0], self.local_size[-1]

    @property
    def mixes(self) -> bool:
        return bool(self.cutmix or self.mixup)

    @property
    def local_colours(self) -> dict[str, Any]:
        """The keys in which the local views' colours differ, by the global views' names."""
        own = {"jitter_strength": self.local_jitter_strength, "grey": self.local_grey}
        return {key: value for key, value in own.items() if value is not None}

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return PRESETS.get(str(values.get("preset")), {}) | values

    @model_validator(mode="after")
    def _check(self) -> Self:
        sizes = [self.image_size, *([self.local_image_size] if self.local_count else [])]
        if self.quarter_turn and any(height != width for height, width in sizes):
            raise ValueError("only square views can be turned; set views.quarter_turn=0")
        if self.mixes and (self.global_count > 1 or self.local_count):
            raise ValueError(
                "CutMix and Mixup mix labels, so they are for supervised training on one view; "
                "set views.preset=supervised, or views.cutmix=0 and views.mixup=0"
            )
        if self.pool is not None and (
            self.mixes or self.transform or self.pool < self.global_count
        ):
            raise ValueError(
                "a pool needs at least views.global_count views, and no CutMix, Mixup or "
                "views.transform; raise views.pool, or set it to null"
            )
        return self
