"""A backbone with all that is needed to use it, and the folder that stores one."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mte.backbones.weights.files import check_version, read_folder_tensors, read_json
from mte.backbones.weights.strict import load_strictly
from mte.core.backbone import Backbone, Size
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.position import Variance
from mte.core.preprocessing import Preprocessing
from mte.export.staging import staged, write_json, write_tensors
from mte.workflows.backbone import BackboneSpec, build_backbone, resize_backbone, resolved_spec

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

    def forward_intermediates(self, images: Tensor, *arguments: Any, **options: Any) -> Any:
        """Intermediate feature maps, with the arguments and the result of timm's method."""
        backbone: Any = self.backbone
        if not hasattr(backbone, "forward_intermediates"):
            raise UserError(
                f"{type(backbone).__name__} gives no intermediate maps. Define "
                "forward_intermediates on it, or use backbone.encode(images).patches for the last."
            )
        return backbone.forward_intermediates(images, *arguments, **options)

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


def resize_encoder(encoder: Encoder, image_size: Size, variance: Variance = "off") -> Encoder:
    """An encoder whose position tables and preprocessing are for `image_size`."""
    backbone, spec = encoder.backbone, encoder.spec
    if image_size != spec.image_size:
        backbone, spec = resize_backbone(backbone, spec, image_size, variance)
    preprocessing = encoder.preprocessing.model_copy(update={"image_size": image_size})
    return Encoder(backbone, spec, preprocessing)


def read_encoder(folder: Path) -> Encoder:
    """The encoder that `Encoder.save` wrote."""
    path = folder / "config.json"
    config = read_json(path)
    check_version(config, FORMAT_VERSION, path)
    del config["format"], config["format_version"]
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
