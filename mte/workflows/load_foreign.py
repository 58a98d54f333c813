"""Turns weights in timm's layout into an encoder."""

import torch
import torch.nn.functional as F

from mte.backbones.config import VIT
from mte.backbones.weights.portable import Weights
from mte.backbones.weights.strict import load_strictly
from mte.core.position import Stage
from mte.position.selection import NONE
from mte.position.table import sincos_table
from mte.workflows.backbone import BackboneSpec, build_backbone, resolved_spec
from mte.workflows.encoder import Encoder


def assemble(weights: Weights, source: str) -> tuple[Encoder, list[str]]:
    """The encoder, and notes on what was chosen or left out."""
    config, tensors, position = weights.backbone, dict(weights.tensors), {}
    if config.name == VIT and "pos_embed" in tensors:
        scheme, table = _scheme_of(weights), tensors.pop("pos_embed")
        config = config.model_copy(update={"position": (scheme,)})
        if scheme != NONE:
            tensors[f"position.{scheme}.table"] = table
            position = {scheme: {"antialias": weights.antialias}}
    spec = BackboneSpec(
        backbone=config,
        position=position,
        image_size=weights.image_size,
        channels=weights.preprocessing.channels,
    )
    backbone = build_backbone(spec)
    holder = backbone if config.name == VIT else backbone.get_submodule("model")
    extra = tensors.keys() - holder.state_dict().keys()
    spare = {name for name in extra if name.partition(".")[0] in weights.spare}
    load_strictly(holder, {k: v for k, v in tensors.items() if k not in spare}, source)
    notes = list(weights.notes)
    if spare:
        notes.append("left out " + ", ".join(sorted({name.partition(".")[0] for name in spare})))
    return Encoder(backbone, resolved_spec(spec), weights.preprocessing), notes


def _scheme_of(weights: Weights) -> str:
    """A table that was never trained, such as MoCo v3's, stays fixed in further training."""
    config, table = weights.backbone, weights.tensors["pos_embed"].float()
    if not table.any():
        return NONE
    grid = weights.image_size[0] // config.patch_size, weights.image_size[1] // config.patch_size
    if config.dim % 4 == 0 and table.ndim == 3:
        fixed = sincos_table(Stage(config.dim, config.heads, range(config.depth), grid))
        fixed = F.pad(fixed, (0, 0, table.shape[1] - fixed.shape[1], 0))
        if table.shape == fixed.shape and torch.allclose(table, fixed, atol=1e-3):
            return "sincos"
    return "learned"
