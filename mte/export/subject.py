"""What is exported, and what a format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from mte.backbones.config import BackboneConfig
from mte.backbones.vit import VisionTransformer
from mte.core.backbone import Backbone, Size
from mte.core.preprocessing import Preprocessing


@dataclass(frozen=True)
class Subject:
    backbone: Backbone  # in eval mode, with its tables at `image_size`
    config: BackboneConfig
    preprocessing: Preprocessing
    antialias: bool  # how its position table is resized

    @property
    def image_size(self) -> Size:
        return self.preprocessing.image_size

    def why_not_a_stock_vit(self) -> str | None:
        if not isinstance(self.backbone, VisionTransformer):
            return f"the architecture '{self.config.name}'"
        if self.config.stem != "linear":
            return "a convolutional stem"
        if self.backbone.added_table(self.image_size) is None:
            return f"the position scheme {','.join(self.config.position)}"
        return None

    def stock_vit_tensors(self) -> dict[str, Tensor]:
        """Under timm's names, with whatever the schemes add to the input as `pos_embed`."""
        assert isinstance(self.backbone, VisionTransformer)
        table = self.backbone.added_table(self.image_size)
        assert table is not None
        tensors = self.backbone.state_dict().items()
        return {k: v for k, v in tensors if not k.startswith("position.")} | {"pos_embed": table}


@dataclass(frozen=True)
class Usage:
    """Code that is both printed for the user and run to check the export."""

    imports: str
    load: str  # defines `model`
    run: str  # defines `features` from `images`, a normalised float32 array


class Format(ABC):
    name: str
    requires: tuple[str, ...] = ()  # modules, which the extra of this format's name installs

    def obstacle(self, subject: Subject) -> str | None:
        """What about `subject` this format cannot express."""
        return None

    @abstractmethod
    def write(self, subject: Subject, folder: Path, record: Mapping[str, Any]) -> dict[str, Any]:
        """Write the weights into `folder`, and return the format's own part of config.json."""

    @abstractmethod
    def usage(self, subject: Subject, path: Path) -> Usage:
        """For the exported folder, or for a graph's own file."""


class GraphFormat(Format):
    """One file, `model.NAME`, that holds the record and so can stand alone."""

    @abstractmethod
    def holds_record(self, path: Path) -> bool: ...
