"""`mte export`: a backbone, or a classifier, for code that does not have this package."""

import logging
import os
from pathlib import Path
from typing import Any

from mte.backbones.config import Model, model_name
from mte.backbones.sizes import show_size
from mte.core.backbone import Size
from mte.core.errors import UserError
from mte.core.messages import called_by_user
from mte.evaluation.familiarity import Flagging
from mte.evaluation.heads import Classifier
from mte.export.formats import ExportedHead, Format
from mte.export.writing import check_destination, choose_format, write_export
from mte.models.encoder import Encoder, read_encoder, resize_encoder
from mte.models.loading import load_backbone
from mte.models.weights.options import parse_size, split_options
from mte.workflows.evaluate.classifier import DESCRIPTION, read_classifier

logger = logging.getLogger(__name__)


@called_by_user()
def export_backbone(
    model: Model,
    *,
    format: str,
    out: str | os.PathLike[str],
    image_size: int | str | Size | None = None,
    head: bool = False,
) -> dict[str, Any]:
    """Write `model` as `timm`, `transformers`, `onnx` or `pt2`, then reload and compare it.

    With `head`, `model` is the `out` folder of `fit`, a probe or fine-tuning, and the export
    gives logits. Returns `path`, the `snippet` that runs it, and the largest `difference` between
    its outputs and the original's, relative to the largest output.
    """
    chosen, path = choose_format(format), Path(out).expanduser()
    source = Path(split_options(model_name(model))[0]).expanduser()
    if path.exists() and path.resolve() in (source.resolve(), source.resolve().parent):
        raise UserError(f"{path} holds the model that is being exported. Choose another --out.")
    check_destination(path, chosen)
    if head:
        encoder, exported_head = _load_classifier(model_name(model), image_size, chosen)
    else:
        encoder, exported_head = load_backbone(model, image_size=image_size), None
    # Another library would resize the position table in its own way, so that is done here.
    size = encoder.preprocessing.image_size
    encoder = resize_encoder(encoder, size).eval()
    code, difference = write_export(encoder, exported_head, chosen, path)
    outputs = "logits as `mte predict`" if head else "features"
    logger.info(
        f"Wrote {path} for images of size {show_size(size)}. Loaded again, it gives the same "
        f"{outputs} (to {difference:.1g} of the largest)."
    )
    if not head and (source / DESCRIPTION).is_file():
        logger.warning(
            f"{source} is a classifier, and its head was left out: this export gives features. "
            "Add --head for one that gives classes."
        )
    if encoder.preprocessing.low and format in ("timm", "transformers"):
        logger.info(
            f"The intensity range is folded into the mean and std of {format}'s transforms. Unlike "
            "the snippet, they do not clip values outside it."
        )
    return {"path": str(path), "snippet": code, "difference": difference}


def _load_classifier(
    model: str, image_size: int | str | Size | None, format: Format
) -> tuple[Encoder, ExportedHead]:
    """Exactly as it was trained, for a head fits no other features."""
    location = split_options(model)[0]
    if location != model:
        raise UserError(
            f"--head exports a classifier as it is, so it takes no options. Give {location}."
        )
    saved = read_classifier(Path(location).expanduser())
    size, head = saved.encoder.preprocessing.image_size, saved.head
    if image_size is not None and parse_size(image_size) != size:
        raise UserError(
            f"The head in {location} was trained at size {show_size(size)}. Drop --image-size, or "
            "train it again with that --image-size."
        )
    network, reference = Classifier(saved.encoder.backbone, head).eval(), saved.reference
    if reference and not format.flags_unfamiliar:
        logger.info("This export gives only logits. --format onnx also flags unfamiliar images.")
    return saved.encoder, ExportedHead(
        network,
        saved.classes,
        head.weight,
        head.bias,
        head.reads_earlier_blocks,
        head.reads_patch_mean,
        Flagging(network, reference).eval() if reference and format.flags_unfamiliar else None,
    )


def usual_format(backbone_folder: Path) -> str:
    """timm if it can express the saved backbone, and else the one that can express any."""
    encoder = read_encoder(backbone_folder)
    return "pt2" if choose_format("timm").obstacle(encoder) else "timm"
