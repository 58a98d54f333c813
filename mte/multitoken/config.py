"""The recipe's `mte` section. Each of the paper's ablations is one key."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mte.core.config import Config


class MultiTokenConfig(Config):
    enabled: bool = True
    cls_tokens: NonNegativeInt = 4
    mask: bool = True  # the global token and the patches do not attend to auxiliary CLS tokens
    cls_entry: Literal["input", "first_trained_block"] = "input"
    ten: bool = True
    ten_mlp_ratio: PositiveFloat = 4.0
    pooled_tokens: NonNegativeInt = 6
    pooling: Literal["adaptive", "mean", "max"] = "adaptive"
    kernel_size: PositiveInt | None = None  # None: 11 on a 14×14 grid, smaller on smaller ones
    shared_heads: bool = False
    distillation: bool = True
    identical_start: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled and not self.cls_tokens + self.pooled_tokens:
            raise ValueError(
                "cls_tokens and pooled_tokens are both 0. Raise one, or set mte.enabled=false."
            )
        if self.kernel_size is not None and self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd. Try {self.kernel_size + 1}.")
        return self
