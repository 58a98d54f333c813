"""A folder for `timm.create_model("local-dir:PATH", pretrained=True)`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from timm.models import PretrainedCfg

from mte.backbones.timm_adapter import TimmBackbone
from mte.export.formats import Format, Usage, antialiases, stock_vit_tensors, why_not_a_stock_vit
from mte.models.encoder import Encoder
from mte.models.weights.files import write_tensors

_VIT = "vit_small_patch16_224"  # any plain ViT is this one with other arguments
_VIT_NORM_EPS = 1e-6  # timm's config has no field for another


class Timm(Format):
    name = "timm"

    def obstacle(self, encoder: Encoder) -> str | None:
        config = encoder.spec.backbone
        if isinstance(encoder.backbone, TimmBackbone):
            schemes = ",".join(config.position)
            return None if schemes == "none" else f"the position scheme {schemes} on {config.name}"
        if config.norm_eps != _VIT_NORM_EPS:
            return f"a ViT whose LayerNorm has eps {config.norm_eps:g}"
        return why_not_a_stock_vit(encoder)

    def write(self, encoder: Encoder, folder: Path, record: Mapping[str, Any]) -> dict[str, Any]:
        backbone, preprocessing = encoder.backbone, encoder.preprocessing
        if isinstance(backbone, TimmBackbone):
            name, tensors = (
                encoder.spec.backbone.name.partition(".")[0],
                backbone.model.state_dict(),
            )
            arguments = {k: v for k, v in backbone.arguments.items() if k != "drop_path_rate"}
        else:
            name, tensors, arguments = _VIT, stock_vit_tensors(encoder), _vit_arguments(encoder)
            if arguments["pos_embed"] == "none":
                del tensors["pos_embed"]
        write_tensors(folder / "model.safetensors", tensors)
        stock = timm.get_pretrained_cfg(name) or PretrainedCfg()
        return {
            "architecture": name,
            "num_classes": 0,
            "num_features": backbone.dim,
            "model_args": {k: v for k, v in arguments.items() if k != "num_classes"},
            "pretrained_cfg": {
                "input_size": [preprocessing.channels, *preprocessing.image_size],
                "fixed_input_size": stock.fixed_input_size,
                "interpolation": preprocessing.interpolation,
                "crop_pct": preprocessing.crop_fraction,
                "crop_mode": "center",
                "mean": preprocessing.mean,
                "std": preprocessing.std,
                "num_classes": 0,
                "first_conv": stock.first_conv,
                "classifier": stock.classifier,
            },
        }

    def usage(self, encoder: Encoder, path: Path) -> Usage:
        backbone, run = encoder.backbone, "model(torch.from_numpy(images))"
        if isinstance(backbone, TimmBackbone) and not backbone.uses_timm_head:
            # Its head widens the features, and took no part in pretraining.
            axes = (1, 2) if getattr(backbone.model, "output_fmt", None) == "NHWC" else (2, 3)
            run = f"model.forward_features(torch.from_numpy(images)).mean({axes})"
        return Usage(
            "import timm\nimport torch",
            f"model = timm.create_model({f'local-dir:{path}'!r}, pretrained=True).eval()",
            f"features = {run}",
        )


def _vit_arguments(encoder: Encoder) -> dict[str, Any]:
    config, has_cls = encoder.spec.backbone, encoder.backbone.pool == "cls"
    tableless = config.position == ("none",)
    return {
        "img_size": encoder.preprocessing.image_size,
        "in_chans": encoder.preprocessing.channels,
        "patch_size": config.patch_size,
        "embed_dim": config.dim,
        "depth": config.depth,
        "num_heads": config.heads,
        "mlp_ratio": config.mlp_ratio,
        "reg_tokens": config.registers,
        "init_values": config.layer_scale,
        "class_token": has_cls,
        "global_pool": "token" if has_cls else "avg",
        "fc_norm": False,  # normalise the tokens, then pool
        "pos_embed": "none" if tableless else "learn",
        # timm antialiases, so it may resize the table only if this backbone would too.
        "dynamic_img_size": antialiases(encoder) or tableless,
    }
