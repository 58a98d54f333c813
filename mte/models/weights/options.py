"""What tensors cannot tell, written after a MODEL: `checkpoint.pth#heads=12#network=student`."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from mte.backbones.sizes import as_size
from mte.core.backbone import Pool, Size
from mte.core.config import CommaSeparated, Config
from mte.core.errors import UserError
from mte.core.overrides import configure
from mte.core.preprocessing import Preprocessing

Sides = Annotated[tuple[PositiveInt, ...], CommaSeparated, Field(min_length=1, max_length=2)]


class ModelOptions(Config):
    # For any MODEL.
    variance: Literal["off", "constant", "measured"] = "off"
    mean: Annotated[tuple[float, ...], CommaSeparated] | None = None
    std: Annotated[tuple[PositiveFloat, ...], CommaSeparated] | None = None
    # As the `backbone` keys of these names.
    heads: PositiveInt | None = None
    name: str | None = None
    pool: Pool | None = None
    norm_eps: PositiveFloat | None = None
    # Only for a weights file, which has no config.json to state them.
    network: Literal["teacher", "student"] | None = None
    size: Sides | None = None
    antialias: bool | None = None

    @property
    def trained_size(self) -> Size | None:
        return as_size(self.size) if self.size else None

    def backbone_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"heads", "name", "pool", "norm_eps"}, exclude_none=True)

    def file_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"network", "size", "antialias"}, exclude_none=True)

    def normalising(self, preprocessing: Preprocessing) -> Preprocessing:
        """`preprocessing` with `mean` and `std`, where they are given."""
        channels = preprocessing.channels
        given = self.model_dump(include={"mean", "std"}, exclude_none=True)
        for key, values in given.items():
            if len(values) not in (1, channels):
                raise UserError(
                    f"#{key} has {len(values)} values, but the backbone takes {channels}-channel "
                    "images. Give one value, or one for every channel."
                )
        update = {key: values * (channels // len(values)) for key, values in given.items()}
        return preprocessing.model_copy(update=update)


def parse_size(size: int | str | Size) -> Size:
    try:
        return as_size(TypeAdapter(Sides).validate_python(size))
    except ValidationError:
        raise UserError(
            f"The image size cannot be {size!r}. Give pixels, as 224, or as 96,128 (height, width)."
        ) from None


def split_options(model: str) -> tuple[str, ModelOptions]:
    """Where the weights are, and the options. A `#` in the name of an existing path stays."""
    location, settings = model, list[str]()
    while last := re.fullmatch(r"(.+)#(\w+=[^#]*)", location):
        if os.path.exists(os.path.expanduser(location)):
            break
        location = last[1]
        settings.insert(0, last[2])
    try:
        return location, configure(ModelOptions, settings)
    except UserError as error:
        raise UserError(f"In the options of {model} (each written #key=value): {error}") from None
