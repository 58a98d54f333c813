"""The recipe's `backbone` section."""

import os
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from torch import nn

from mte.core.backbone import Pool
from mte.core.config import CommaSeparated, Config
from mte.core.errors import UserError

VIT = "vit"
VIT_POSITION = ("learned",)
# The keys that only `name: vit` reads. Any other backbone is shaped by its name and `args`.
VIT_KEYS = (
    "patch_size",
    "dim",
    "depth",
    "heads",
    "mlp_ratio",
    "registers",
    "layer_scale",
    "stem",
    "norm_eps",
)

OBJECT_PREFIX = "python:"  # stands for a model object in a stored recipe

# A path or a prefixed name, each with any options; an `Encoder`; or a timm model.
Model: TypeAlias = str | os.PathLike[str] | nn.Module


def model_name(model: Model) -> str:
    """A MODEL as it is printed and stored."""
    if isinstance(model, nn.Module):
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture")
        return OBJECT_PREFIX + (architecture or type(model).__name__)
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    raise UserError(f"A MODEL cannot be a {type(model).__name__}: {_MODEL_FORMS}.")


def _as_model(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | nn.Module | None):
        raise ValueError(_MODEL_FORMS)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _stored_model(model: Model | None) -> str | None:
    return None if model is None else model_name(model)


_MODEL_FORMS = "give a path, timm:NAME or hf:OWNER/NAME, an mte.Encoder or a timm model"
# The type of a key that holds a MODEL or None.
ModelSetting = Annotated[
    Any, BeforeValidator(_as_model), PlainSerializer(_stored_model, when_used="json")
]


class BackboneConfig(Config):
    name: str = VIT  # or a timm model's name, or module:Class
    weights: ModelSetting = None
    # Empty: the backbone's usual one, which is `learned` for a ViT and `none` for the rest.
    position: Annotated[tuple[str, ...], CommaSeparated] = Field(
        default_factory=lambda keys: VIT_POSITION if keys.get("name") == VIT else ()
    )
    pool: Pool | None = None  # None: what the schemes require, or else the backbone's usual one
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0  # at the last block, rising from 0
    args: dict[str, Any] = Field(default_factory=dict)  # for a timm model or your own class

    patch_size: PositiveInt = 16
    dim: PositiveInt = 384
    depth: PositiveInt = 12
    heads: PositiveInt = 6
    mlp_ratio: PositiveFloat = 4.0
    registers: NonNegativeInt = 0
    layer_scale: PositiveFloat | None = None  # the gains' starting value; None: no LayerScale
    stem: Literal["linear", "conv"] = "linear"
    norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _check_vit(self) -> Self:
        if self.name != VIT:
            return self
        if self.args:
            raise ValueError(
                "args is for timm models and your own classes. "
                f"Shape 'vit' with its own keys: {', '.join(VIT_KEYS)}."
            )
        if self.weights is not None:  # they give the shape; the defaults here mean nothing
            return self
        if self.dim % self.heads:
            divisors = [str(n) for n in range(1, min(self.dim, 32) + 1) if self.dim % n == 0]
            raise ValueError(
                f"dim {self.dim} cannot be divided among {self.heads} heads. "
                f"Set heads to one of {', '.join(divisors)}."
            )
        if self.dim * self.mlp_ratio < 1:
            raise ValueError(f"mlp_ratio {self.mlp_ratio} leaves the MLP no width. Raise it.")
        if self.stem == "conv" and (self.patch_size < 2 or self.patch_size.bit_count() != 1):
            raise ValueError(
                f"the convolutional stem halves the image, so patch_size {self.patch_size} is out "
                "of its reach. Use 2, 4, 8, 16 or 32, or stem=linear."
            )
        return self
