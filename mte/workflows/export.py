"""`mte export`: a backbone for code that does not have this package."""

import logging
import os
from pathlib import Path
from typing import Any

from mte.backbones.sizes import show_size
from mte.core.backbone import Size
from mte.core.errors import UserError
from mte.export.writing import check_destination, choose_format, write_export
from mte.models.encoder import read_encoder, resize_encoder
from mte.models.loading import load_backbone
from mte.models.weights.options import split_options

logger = logging.getLogger(__name__)


def export_backbone(
    model: str | os.PathLike[str],
    *,
    format: str,
    out: str | os.PathLike[str],
    image_size: int | str | Size | None = None,
) -> dict[str, Any]:
    """Write `model` as `timm`, `transformers`, `onnx` or `pt2`, then reload and compare it.

    Returns `path`, the `snippet` that loads it, and the largest `difference` between its features
    and the backbone's, relative to the largest feature.
    """
    chosen, path = choose_format(format), Path(out).expanduser()
    source = Path(split_options(os.fspath(model))[0]).expanduser()
    if path.exists() and path.resolve() in (source.resolve(), source.resolve().parent):
        raise UserError(f"{path} holds the model that is being exported. Choose another --out.")
    check_destination(path, chosen)
    encoder = load_backbone(model, image_size=image_size)
    # Another library would resize the position table in its own way, so that is done here.
    size = encoder.preprocessing.image_size
    encoder = resize_encoder(encoder, size).eval()
    code, difference = write_export(encoder, chosen, path)
    logger.info(
        f"Wrote {path} for images of size {show_size(size)}. Loaded again, it gives the same "
        f"features (to {difference:.1g} of the largest)."
    )
    if encoder.preprocessing.low and format in ("timm", "transformers"):
        logger.warning(
            f"The image transforms of {format} know nothing of this backbone's intensity range. "
            "Scale the pixels as the snippet does."
        )
    return {"path": str(path), "snippet": code, "difference": difference}


def usual_format(backbone_folder: Path) -> str:
    """timm if it can express the saved backbone, and else the one that can express any."""
    encoder = read_encoder(backbone_folder)
    return "pt2" if choose_format("timm").obstacle(encoder) else "timm"
