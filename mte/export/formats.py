"""What a format must provide. It gets an encoder in eval mode, with its tables at its size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from mte.backbones.vit import VisionTransformer
from mte.core.preprocessing import Preprocessing
from mte.models.encoder import Encoder


@dataclass(frozen=True)
class ExportedHead:
    """A linear classifier that is exported with its backbone."""

    network: nn.Module  # from images to logits, as `mte predict` runs it
    classes: tuple[str, ...]
    weight: Tensor  # (classes, columns): the global tokens, then any patch mean
    bias: Tensor  # (classes,)
    reads_earlier_blocks: bool
    reads_patch_mean: bool
    # From images to the logits and `unfamiliar`, with a method for the `distances` behind that.
    flagging: Any = None


def network_of(encoder: Encoder, head: ExportedHead | None) -> nn.Module:
    return encoder.backbone if head is None else head.network


def output_name(head: ExportedHead | None) -> str:
    return "features" if head is None else "logits"


def why_not_a_stock_vit(encoder: Encoder) -> str | None:
    config = encoder.spec.backbone
    if not isinstance(encoder.backbone, VisionTransformer):
        return f"the architecture '{config.name}'"
    if config.stem != "linear":
        return "a convolutional stem"
    if encoder.backbone.added_table(encoder.preprocessing.image_size) is None:
        return f"the position scheme {','.join(config.position)}"
    return None


def stock_vit_tensors(encoder: Encoder) -> dict[str, Tensor]:
    """Under timm's names, with whatever the schemes add to the input as `pos_embed`."""
    assert isinstance(encoder.backbone, VisionTransformer)
    table = encoder.backbone.added_table(encoder.preprocessing.image_size)
    assert table is not None
    tensors = encoder.backbone.state_dict().items()
    return {k: v for k, v in tensors if not k.startswith("position.")} | {"pos_embed": table}


def why_not_foldable(preprocessing: Preprocessing) -> str | None:
    """Other libraries' transforms only subtract and divide."""
    if preprocessing.window:
        return "an intensity window, since its transforms cannot clip"
    return None if preprocessing.nodata is None else "a no-data value"


def folded(preprocessing: Preprocessing, divisor: float) -> tuple[list[float], list[float]]:
    """The mean and std that also apply the intensity range, to stored values over `divisor`."""
    mean, std = np.array([preprocessing.mean, preprocessing.std])
    if preprocessing.low is not None:
        low, high = np.array([preprocessing.low, preprocessing.high]) / divisor
        mean, std = low + mean * (high - low), std * (high - low)
    return mean.tolist(), std.tolist()


def antialiases(encoder: Encoder) -> bool:
    """How its position table is resized."""
    return any(options.get("antialias") for options in encoder.spec.position.values())


@dataclass(frozen=True)
class Usage:
    """Code that is both printed for the user and run to check the export."""

    imports: str
    load: str  # defines `model`, and with a head `classes`
    run: str  # defines `features` or `logits` from `images`, a normalised float32 array
    # If that also defines `unfamiliar`: from images, the distances that the export decides it by.
    distances: Callable[[Any], Any] | None = None


class Format(ABC):
    name: str
    requires: tuple[str, ...] = ()  # modules, which the extra of this format's name installs
    flags_unfamiliar = False

    def obstacle(self, encoder: Encoder, head: ExportedHead | None = None) -> str | None:
        """What about them this format cannot express."""
        return None

    @abstractmethod
    def write(
        self, encoder: Encoder, head: ExportedHead | None, folder: Path, record: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Write the weights into `folder`, and return the format's own part of config.json."""

    @abstractmethod
    def usage(self, encoder: Encoder, head: ExportedHead | None, path: Path) -> Usage:
        """For the exported folder, or for a graph's own file."""


class GraphFormat(Format):
    """One file, `model.NAME`, that holds the record and so can stand alone."""

    @abstractmethod
    def holds_record(self, path: Path) -> bool: ...
