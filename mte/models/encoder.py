"""A backbone with all that is needed to use it, and the folder that stores one."""

import hashlib
import os
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mte.core.backbone import Backbone, Size
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.files import as_json, read_json, staged
from mte.core.position import Variance
from mte.core.preprocessing import Preprocessing
from mte.models.building import BackboneSpec, build_backbone, resize_backbone, resolved_spec
from mte.models.files import read_folder_tensors, write_tensors
from mte.models.strict import load_strictly

FORMAT = "mte-backbone"
FORMAT_VERSION = 1
# An export's record: at the top level of a folder's config.json, and in a graph's metadata.
EXPORT_KEY, EXPORT_VERSION = "mte", 1
_FILES = {"config.json", "model.safetensors"}
# A key that was added later enters a digest only where it is set, so stored digests stay true.
_FIRST_PREPROCESSING = {"image_size", "mean", "std", "low", "high", "full_range", "nodata"}
_FIRST_PREPROCESSING |= {"crop_fraction", "interpolation"}


class Encoder(nn.Module):
    """Maps normalised images, (batch, channels, height, width), to features, (batch, dim)."""

    def __init__(
        self, backbone: Backbone, spec: BackboneSpec, preprocessing: Preprocessing, name: str = ""
    ) -> None:
        super().__init__()
        self.backbone, self.spec, self.preprocessing = backbone, spec, preprocessing
        self.name = name  # the MODEL, as it was given

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers()), torch.empty(0)).device

    @property
    def feature_info(self) -> Any:
        """timm's `FeatureInfo`: channels and stride of each level of `forward_intermediates`."""
        return self.backbone.feature_info

    def replace(self, **parts: Any) -> "Encoder":
        """An encoder with these arguments of the constructor, which shares all the others."""
        names = ("backbone", "spec", "preprocessing", "name")
        return Encoder(**{name: getattr(self, name) for name in names} | parts)

    def digest(self, any_hardware: bool = False) -> str:
        """Changes when the weights or the preprocessing do. Stored files hold it, so it is fixed.

        With `any_hardware` it is of the weights alone, less the position tables, whose resizing
        rounds differently from one processor to another.
        """
        digest, tensors = hashlib.blake2b(digest_size=8), self.backbone.state_dict()
        if not any_hardware:
            keys = _FIRST_PREPROCESSING | set(self.preprocessing.model_dump(exclude_defaults=True))
            digest.update(self.preprocessing.model_dump_json(include=keys).encode())
        for name in tensors if any_hardware else sorted(tensors):
            if not (any_hardware and name.startswith("position.")):
                digest.update(b"" if any_hardware else name.encode())
                digest.update(tensors[name].cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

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
        folder = Path(os.path.expanduser(folder))
        if not _replaceable(folder):
            raise UserError(f"{folder} exists and is not a saved backbone. Choose another folder.")
        spec = resolved_spec(self.spec).model_dump(mode="json", exclude={"backbone": {"weights"}})
        config = {"format": FORMAT, "format_version": FORMAT_VERSION, **spec}
        config["preprocessing"] = self.preprocessing.model_dump(mode="json")
        with staged(folder) as new:
            new.mkdir()
            write_tensors(new / "model.safetensors", self.backbone.state_dict())
            (new / "config.json").write_text(as_json(config))


def resize_encoder(encoder: Encoder, image_size: Size, variance: Variance = "off") -> Encoder:
    """An encoder whose position tables and preprocessing are for `image_size`."""
    backbone, spec = encoder.backbone, encoder.spec
    if image_size != spec.image_size:
        backbone, spec = resize_backbone(backbone, spec, image_size, variance)
    preprocessing = encoder.preprocessing.model_copy(update={"image_size": image_size})
    return Encoder(backbone, spec, preprocessing, encoder.name)


def read_encoder(folder: Path) -> Encoder:
    """The encoder that `Encoder.save` wrote."""
    path = folder / "config.json"
    config = read_json(path, FORMAT_VERSION)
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
