"""A backbone with all that is needed to use it, and the folder that stores one."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mte.backbones.weights.files import read_folder_tensors, read_json
from mte.backbones.weights.strict import load_strictly
from mte.core.backbone import Backbone
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.export.staging import staged, write_json, write_tensors
from mte.workflows.backbone import BackboneSpec, build_backbone, resolved_spec

FORMAT = "mte-backbone"
FORMAT_VERSION = 1
_FILES = {"config.json", "model.safetensors"}


class Encoder(nn.Module):
    """Maps normalised images, (batch, channels, height, width), to features, (batch, dim)."""

    def __init__(self, backbone: Backbone, spec: BackboneSpec, preprocessing: Preprocessing):
        super().__init__()
        self.backbone = backbone
        self.spec = spec
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, image: Any) -> Tensor:
        """A file or an image as this encoder's input, (channels, height, width)."""
        from mte.data.evaluation import preprocess  # the readers are slow to import

        return preprocess(image, self.preprocessing)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `model.safetensors` and `config.json`. Only a saved backbone is replaced."""
        folder = Path(folder)
        if not _replaceable(folder):
            raise UserError(f"{folder} exists and is not a saved backbone. Choose another folder.")
        spec = resolved_spec(self.spec).model_dump(mode="json", exclude={"backbone": {"weights"}})
        config = {"format": FORMAT, "format_version": FORMAT_VERSION, **spec}
        config["preprocessing"] = self.preprocessing.model_dump(mode="json")
        with staged(folder) as new:
            new.mkdir()
            write_tensors(new / "model.safetensors", self.backbone.state_dict())
            write_json(new / "config.json", config)


def read_encoder(folder: Path) -> Encoder:
    """The encoder that `Encoder.save` wrote."""
    path = folder / "config.json"
    config = read_json(path)
    version = config.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this version of mte reads "
            f"{FORMAT_VERSION}. Upgrade mte-pretrain."
        )
    del config["format"]
    try:
        stored = config.pop("preprocessing", {})
        preprocessing = parse_config(Preprocessing, stored, "preprocessing")
        spec = parse_config(BackboneSpec, config)
    except UserError as error:
        raise UserError(f"{path} is not as it was saved. Restore it.\n{error}") from None
    backbone = build_backbone(spec)
    load_strictly(backbone, read_folder_tensors(folder), str(folder))
    return Encoder(backbone, spec, preprocessing)


def _replaceable(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()} - {".DS_Store"}
    return not names or (
        names == _FILES and read_json(folder / "config.json").get("format") == FORMAT
    )
