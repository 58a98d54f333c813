"""What tensors cannot tell, written after a MODEL: `checkpoint.pth#heads=12#network=student`."""

import os
import re
from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from mte.core.backbone import Pool
from mte.core.config import CommaSeparated, Config
from mte.core.errors import UserError
from mte.core.overrides import configure


class ModelOptions(Config):
    # For any MODEL.
    variance: Literal["off", "constant", "measured"] = "off"
    mean: Annotated[tuple[float, ...], CommaSeparated] | None = None
    std: Annotated[tuple[PositiveFloat, ...], CommaSeparated] | None = None
    # For a weights file, which has no config.json to state them.
    heads: PositiveInt | None = None
    name: str | None = None
    network: Literal["teacher", "student"] | None = None
    size: Annotated[tuple[PositiveInt, ...], CommaSeparated] | None = None
    pool: Pool | None = None
    norm_eps: PositiveFloat | None = None
    antialias: bool | None = None


FILE_OPTIONS = ("heads", "name", "network", "size", "pool", "norm_eps", "antialias")


def split_options(model: str) -> tuple[str, ModelOptions]:
    """Where the weights are, and the options. A `#` in the name of an existing path stays."""
    location, settings = model, list[str]()
    while not os.path.exists(location) and (last := re.fullmatch(r"(.+)#(\w+=[^#]*)", location)):
        location = last[1]
        settings.insert(0, last[2])
    try:
        return location, configure(ModelOptions, settings)
    except UserError as error:
        raise UserError(f"In the options of {model} (each written #key=value): {error}") from None
