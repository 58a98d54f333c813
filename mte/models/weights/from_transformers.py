"""Imports ViT and DINOv2 folders in the layout of transformers, without that library."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from mte.backbones.config import BackboneConfig
from mte.backbones.sizes import as_size
from mte.core.backbone import Size
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.files import read_json
from mte.core.preprocessing import Preprocessing
from mte.models.encoder import Encoder
from mte.models.weights.files import read_folder_tensors
from mte.models.weights.foreign import Loading, foreign_encoder
from mte.models.weights.transformers_names import to_timm_names
from mte.models.weights.vit_layout import mlp_ratio, with_whole_table

logger = logging.getLogger(__name__)
MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")


def check_supported(config: Mapping[str, Any], source: str) -> None:
    model_type = config["model_type"]
    if model_type not in MODEL_TYPES:
        problem = f"a '{model_type}' model"
    elif config.get("use_swiglu_ffn"):
        problem = "a model with SwiGLU blocks"
    elif config.get("hidden_act", "gelu") != "gelu":
        problem = f"a model with the activation '{config['hidden_act']}'"
    else:
        return
    raise UserError(
        f"{source} is {problem}. From transformers, only plain ViT and DINOv2 models are read. "
        "If it is an image backbone that timm publishes too, give it as timm:NAME."
    )


def import_transformers_folder(
    folder: Path, config: Mapping[str, Any], loading: Loading
) -> Encoder:
    source = loading.source
    model_type, dim = config["model_type"], config["hidden_size"]
    is_vit = model_type == "vit"
    keys = {
        "patch_size": as_size(config["patch_size"])[0],
        "dim": dim,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "mlp_ratio": mlp_ratio(config["intermediate_size"], dim) if is_vit else config["mlp_ratio"],
        "registers": config["num_register_tokens"] if model_type.endswith("registers") else 0,
        "layer_scale": None if is_vit else config.get("layerscale_value") or 1.0,
        "norm_eps": config["layer_norm_eps"],
    }
    backbone, size = parse_config(BackboneConfig, keys, source), as_size(config["image_size"])
    stored = read_folder_tensors(folder)
    # A model with a task's head keeps the backbone under its type's name.
    tensors = to_timm_names({k.removeprefix(f"{model_type}."): v for k, v in stored.items()})
    if "embeddings.mask_token" in tensors:
        tensors["mask_token"] = tensors.pop("embeddings.mask_token")
    if not config.get("qkv_bias", True):
        for name in [name for name in tensors if name.endswith("qkv.weight")]:
            tensors[name.removesuffix("weight") + "bias"] = tensors[name].new_zeros(3 * dim)
    return foreign_encoder(
        backbone,
        with_whole_table(tensors, size, backbone.patch_size),
        size,
        _preprocessing(_processor(folder, config, source), size, config.get("num_channels", 3)),
        loading,
        antialias=model_type == "dinov2_with_registers",
        spare=("pooler", "decoder"),
    )


def _processor(folder: Path, config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The image processor's settings, over those that are usual for the architecture."""
    usual: dict[str, Any] = {"image_mean": 0.5, "image_std": 0.5, "resample": Resampling.BILINEAR}
    if config["model_type"] != "vit" and config.get("num_channels", 3) == 3:
        usual = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
    if (path := folder / "preprocessor_config.json").is_file():
        return usual | {key: value for key, value in read_json(path).items() if value is not None}
    if "mte" not in config:
        logger.warning(
            f"{source} has no {path.name}. Unless #mean=… and #std=… say otherwise, images are "
            f"normalised with mean {usual['image_mean']} and std {usual['image_std']}."
        )
    return usual


def _preprocessing(processor: Mapping[str, Any], native: Size, channels: int) -> Preprocessing:
    resized = _size(processor.get("size", native))
    cropped = processor.get("do_center_crop", True) and "crop_size" in processor
    size = _size(processor["crop_size"]) if cropped else resized
    mean, std = processor["image_mean"], processor["image_std"]
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # Theirs apply to 8-bit values times a factor, and ours to values in 0–1.
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 9)

    def per_channel(values: Any) -> tuple[float, ...]:
        values = [values] * channels if isinstance(values, int | float) else values
        return tuple(value / white for value in values[:channels])

    return Preprocessing(
        image_size=size,
        mean=per_channel(mean),
        std=per_channel(std),
        crop_fraction=min(min(size) / min(resized), 1.0),
        interpolation="bilinear" if processor.get("resample") == Resampling.BILINEAR else "bicubic",
    )


def _size(size: Any) -> Size:
    if isinstance(size, Mapping):
        return as_size(size.get("shortest_edge") or (size["height"], size["width"]))
    return as_size(size)
