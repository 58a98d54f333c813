"""A timm model that its owner goes on using, behind the backbone seam."""

from typing import Any

import torch
from torch import nn

from mte.backbones.sizes import as_size
from mte.backbones.survey import stand_in
from mte.backbones.timm_adapter import TimmBackbone
from mte.backbones.timm_vit import adapter_for, drops_patches
from mte.core.backbone import Size
from mte.core.errors import UserError


def wrap_timm_model(model: nn.Module, image_size: int | Size | None = None) -> TimmBackbone:
    """A backbone whose `model` is this very model, which is left as it was.

    `image_size` is any size that the model takes, for the few that do not state one.
    """
    model = uncompiled_timm_model(model)
    if drops_patches(model):
        raise UserError(
            "The model drops patches in training, so its tokens form no grid. "
            "Build it with patch_drop_rate=0."
        )
    size = input_size(model) if image_size is None else as_size(image_size)
    arguments = {"in_chans": input_channels(model)}
    # All that an adapter tries out or freezes happens to the stand-in.
    with torch.inference_mode(False):
        double = stand_in(model)
        adapter = adapter_for(double)
        try:
            backbone = adapter(double, arguments, size)
        except UserError:  # as with global_pool="", when timm's head gives no single vector
            backbone = adapter(double, arguments, size, timm_pools=False)
    backbone.model, backbone.training = model, model.training
    return backbone


def uncompiled_timm_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    parts = ("forward_features", "forward_head", "num_features")
    if not isinstance(model, nn.Module) or not all(hasattr(model, part) for part in parts):
        raise UserError(
            f"A {type(model).__name__} is not a timm model. Give what timm.create_model returns, "
            "without features_only and without a wrapper such as DistributedDataParallel."
        )
    return model


def input_size(model: Any) -> Size:
    """The size that the model was built for."""
    for holder in (getattr(model, "patch_embed", None), model, getattr(model, "stem", None)):
        if size := getattr(holder, "img_size", None):
            return as_size(size)
    return as_size(getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224))[1:])


def input_channels(model: Any) -> int:
    first = (module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d))
    return getattr(model, "in_chans", None) or next(first, 3)
