"""Imports a weights file that comes without a config: a state dict, or a training checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from mte.backbones.config import VIT, BackboneConfig
from mte.backbones.sizes import as_size
from mte.backbones.timm_models import plain_vit_keys
from mte.core.backbone import Size
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.models.encoder import Encoder
from mte.models.weights.checkpoint import FoundBackbone, find_backbone
from mte.models.weights.files import read_weights_file
from mte.models.weights.foreign import Loading, foreign_encoder
from mte.models.weights.from_timm import preprocessing_of, timm_encoder
from mte.models.weights.options import ModelOptions
from mte.models.weights.strict import some
from mte.models.weights.swin_layout import SWIN, is_swin, swin_arguments, swin_size
from mte.models.weights.vit_layout import (
    is_vit,
    square_size,
    vit_keys,
    with_timm_names,
    with_whole_table,
)

_USUAL_SIZE = (224, 224)
# Width and heads behind the `--arch` names of DINO and iBOT. MoCo v3 means others by them.
_DINO_ARCHS = {
    "vit_tiny": (192, 3),
    "deit_tiny": (192, 3),
    "vit_small": (384, 6),
    "deit_small": (384, 6),
    "vit_base": (768, 12),
    "vit_large": (1024, 16),
}


def import_file(
    path: Path, options: ModelOptions, stated: Mapping[str, Any], loading: Loading
) -> Encoder:
    """`stated` holds the `backbone` keys that the user gave."""
    checkpoint = find_backbone(read_weights_file(path), options.network, str(path))
    size = as_size(options.size) if options.size else None
    vit_tensors = with_timm_names(checkpoint.tensors)
    if any(name.startswith("position.") or "embeddings.cls_token" in name for name in vit_tensors):
        raise UserError(f"{path} cannot be read without its config.json. Give their folder.")
    loading.antialias = bool(options.antialias)
    if checkpoint.network:
        loading.notes.append(f"took the {checkpoint.network}")
    if checkpoint.left_out:
        loading.notes.append(f"left out {len(checkpoint.left_out)} tensors beside the backbone")
    if not options.mean and "." not in stated.get("name", ""):
        loading.notes.append("assumed ImageNet's mean and std")
    if stated.get("name", VIT) != VIT:
        return _named(checkpoint.tensors, stated, size, options, loading)
    if is_vit(vit_tensors):
        return _vit(replace(checkpoint, tensors=vit_tensors), stated, size, options, loading)
    if is_swin(checkpoint.tensors):
        keys = {"name": SWIN, "args": swin_arguments(checkpoint.tensors)}
        return _named(checkpoint.tensors, keys, size, options, loading)
    raise UserError(
        f"{path} holds neither a ViT nor a Swin: its tensors are {some(checkpoint.tensors)}. "
        f"If it is one of timm's architectures, name it, as in {path}#name=resnet50."
    )


def _vit(
    checkpoint: FoundBackbone,
    stated: Mapping[str, Any],
    size: Size | None,
    options: ModelOptions,
    loading: Loading,
) -> Encoder:
    source = loading.source
    tensors = checkpoint.tensors
    keys = vit_keys(tensors) | {"pool": "cls" if "cls_token" in tensors else "mean"}
    dim, heads = _DINO_ARCHS.get(str(checkpoint.dino_arch), (None, None))
    keys["heads"] = heads if dim == keys["dim"] else None
    keys |= {key: stated[key] for key in ("heads", "norm_eps") if key in stated}
    if keys["heads"] is None:
        raise UserError(
            f"{source} holds a ViT of width {keys['dim']}, but tensors cannot tell how many "
            f"attention heads it has. Give the number, as {source}#heads=N. At width 384, DINO, "
            "iBOT and MoBY have 6 and MoCo v3 has 12; at width 768 all have 12."
        )
    if "pos_embed" not in tensors:
        raise UserError(
            f"{source} holds a ViT without pos_embed, so its positions are unknown. "
            "If it is one of timm's architectures, add #name=NAME."
        )
    config = parse_config(BackboneConfig, keys, source)
    size = size or square_size(tensors, config.patch_size, source)
    tensors = with_whole_table(tensors, size, config.patch_size)
    preprocessing = _preprocessing(tensors, size, options, source)
    return foreign_encoder(config, tensors, size, preprocessing, loading, antialias=False)


def _named(
    tensors: dict[str, Tensor],
    stated: Mapping[str, Any],
    size: Size | None,
    options: ModelOptions,
    loading: Loading,
) -> Encoder:
    source = loading.source
    name, arguments = stated["name"], stated.get("args", {})
    vit = plain_vit_keys(BackboneConfig(name=name, args=arguments))
    card = timm.get_pretrained_cfg(name)
    if vit and "pos_embed" in tensors:
        tensors = with_timm_names(tensors)
        size = size or square_size(tensors, vit["patch_size"], source)
    elif is_swin(tensors):
        size = size or swin_size(tensors)
    size = size or (as_size(card.input_size[1:]) if card else _USUAL_SIZE)
    if card and "." in name:  # a tag names one set of weights, and so their preprocessing
        preprocessing = preprocessing_of(card.to_dict()).model_copy(update={"image_size": size})
    else:
        preprocessing = _preprocessing(tensors, size, options, source, card and card.first_conv)
    return timm_encoder(name, arguments, tensors, size, preprocessing, loading)


def _preprocessing(
    tensors: Mapping[str, Tensor], size: Size, options: ModelOptions, source: str, first: Any = None
) -> Preprocessing:
    """DINO, iBOT, MoCo v3 and MoBY all normalise with ImageNet's statistics."""
    layers = (first, "patch_embed.proj", "patch_embed.proj.0")
    filters = (tensors.get(f"{layer}.weight") for layer in layers)
    channels = next((f.shape[1] for f in filters if f is not None and f.ndim == 4), 3)
    if channels == 3:
        return Preprocessing(image_size=size, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
    if not (options.mean and options.std):
        raise UserError(
            f"{source} takes {channels}-channel images, and tensors cannot tell how those were "
            "normalised. Add #mean=… and #std=…, each with one value or one for every channel."
        )
    # The loader lays the options over these.
    return Preprocessing(image_size=size, mean=(0.0,) * channels, std=(1.0,) * channels)
