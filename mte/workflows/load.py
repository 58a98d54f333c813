"""One strict loader behind every MODEL."""

import os
from pathlib import Path

from mte.backbones.weights.options import split_options
from mte.core.backbone import Size
from mte.core.errors import UserError
from mte.workflows.backbone import resize_backbone
from mte.workflows.encoder import Encoder, read_encoder


def load_backbone(
    model: str | os.PathLike[str], *, image_size: int | Size | None = None
) -> Encoder:
    """The backbone that MODEL names, on the CPU and in eval mode."""
    location, options = split_options(os.fspath(model))
    folder = Path(location)
    folder = folder / "backbone" if (folder / "backbone").is_dir() else folder
    if not (folder / "config.json").is_file():
        raise UserError(f"There is no backbone at {location}. Check the path.")
    encoder = read_encoder(folder)
    if image_size is not None:
        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        backbone, spec = resize_backbone(encoder.backbone, encoder.spec, size, options.variance)
        preprocessing = encoder.preprocessing.model_copy(update={"image_size": size})
        encoder = Encoder(backbone, spec, preprocessing)
    return encoder.eval()
