"""Builds a backbone with its position schemes, and moves one to another image size."""

import copy
import inspect
import logging
from functools import partial
from typing import Any, get_args

from pydantic import Field, PositiveInt
from timm.models.swin_transformer import SwinTransformer

from mte.backbones.config import VIT, VIT_KEYS, VIT_POSITION, BackboneConfig
from mte.backbones.intermediates import block_features
from mte.backbones.swin import SwinBackbone
from mte.backbones.timm_models import create_timm_model, plain_vit_keys
from mte.backbones.timm_vit import adapter_for
from mte.backbones.vit import VisionTransformer
from mte.core.backbone import Backbone, Size
from mte.core.config import Config
from mte.core.errors import UserError, suggest
from mte.core.plugins import find_component
from mte.core.position import PositionScheme, Variance
from mte.core.randomness import seeded
from mte.position.selection import NONE, Selection

logger = logging.getLogger(__name__)
_TAKE_SCHEMES = (VisionTransformer, SwinBackbone)


class BackboneSpec(Config):
    """All that is needed to build a backbone again, apart from its weights."""

    backbone: BackboneConfig = BackboneConfig()
    position: dict[str, dict[str, Any]] = Field(default_factory=dict)  # options by scheme
    image_size: tuple[PositiveInt, PositiveInt]  # height, width; position tables follow it
    channels: PositiveInt = 3
    # The image size before any resizing. Swin's windows, and the kernels and counting tables of
    # some schemes, keep the shapes that it gave them.
    built_size: tuple[PositiveInt, PositiveInt] | None = None


def resolved_spec(spec: BackboneSpec) -> BackboneSpec:
    """The same backbone with nothing left to a default. A plain timm ViT becomes `vit`."""
    config, usual_pool = spec.backbone, "cls"
    if config.name != VIT:
        config = _without_vit_keys(config)
        if not _is_own_class(config.name) and (keys := plain_vit_keys(config)):
            usual_pool = keys.pop("pool")
            config = config.model_copy(update={"name": VIT, "args": {}, **keys})
    names = config.position or (VIT_POSITION if config.name == VIT else (NONE,))
    selection = Selection(names, spec.position)
    pool = selection.pool(config.pool) or (usual_pool if config.name == VIT else None)
    options = {name: values.model_dump(mode="json") for name, values in selection.options.items()}
    config = config.model_copy(update={"position": names, "pool": pool})
    return spec.model_copy(update={"backbone": config, "position": options})


def build_backbone(spec: BackboneSpec, seed: int = 0) -> Backbone:
    """A freshly initialised backbone. Its other weights do not depend on its position schemes."""
    spec = resolved_spec(spec)
    config, size = spec.backbone, spec.built_size or spec.image_size
    make_schemes = partial(Selection(config.position, spec.position).build, seed=seed)
    backbone: Any
    with seeded(seed, "backbone"):
        if config.name == VIT:
            backbone = VisionTransformer(config, size, spec.channels, make_schemes)
            backbone.feature_info = block_features(config.depth, config.dim, config.patch_size)
        elif _is_own_class(config.name):
            backbone = _build_own_class(config, size, spec.channels)
        else:
            model, arguments = create_timm_model(config, size, spec.channels)
            if type(model) is SwinTransformer:
                backbone = SwinBackbone(model, arguments, size, make_schemes)
            else:
                backbone = adapter_for(model)(model, arguments, size)
    if config.position != (NONE,) and not isinstance(backbone, _TAKE_SCHEMES):
        raise UserError(
            f"'{config.name}' takes no position scheme, because only plain ViTs and Swin are open "
            f"to them. Set backbone.position={NONE}, or choose one of those."
        )
    if config.pool not in (None, backbone.pool):
        raise UserError(
            f"'{config.name}' pools by '{backbone.pool}', not '{config.pool}'. "
            "Set backbone.pool=null."
        )
    _resize(backbone, spec.image_size, "off")
    return backbone


def resize_backbone(
    backbone: Backbone, spec: BackboneSpec, image_size: Size, variance: Variance = "off"
) -> tuple[Backbone, BackboneSpec]:
    """A copy whose position tables fit `image_size`, and the spec that builds it again."""
    if variance not in get_args(Variance):
        raise UserError(
            f"There is no variance correction '{variance}'. "
            + suggest(str(variance), get_args(Variance))
        )
    image_size = image_size[0], image_size[1]
    backbone.grid(image_size)
    if variance != "off" and not _has_table(backbone):
        logger.warning("The variance correction changes nothing: no position table is resized.")
    resized = copy.deepcopy(backbone)
    _resize(resized, image_size, variance)
    built_size = spec.built_size or spec.image_size
    sizes = {
        "image_size": image_size,
        "built_size": None if built_size == image_size else built_size,
    }
    return resized, spec.model_copy(update=sizes)


def _resize(backbone: Backbone, image_size: Size, variance: Variance) -> None:
    backbone.grid(image_size)
    if isinstance(backbone, _TAKE_SCHEMES):
        for scheme in backbone.position.schemes:
            scheme.resize(backbone.stage_grids(image_size), variance)


def _has_table(backbone: Backbone) -> bool:
    schemes = backbone.position.schemes if isinstance(backbone, _TAKE_SCHEMES) else []
    return any(type(scheme).resize is not PositionScheme.resize for scheme in schemes)


def _without_vit_keys(config: BackboneConfig) -> BackboneConfig:
    defaults = {key: BackboneConfig.model_fields[key].default for key in VIT_KEYS}
    if ignored := [key for key in VIT_KEYS if getattr(config, key) != defaults[key]]:
        logger.warning(
            "'%s' is shaped by its name and backbone.args, so these keys have no effect: %s.",
            config.name,
            ", ".join(f"backbone.{key}" for key in ignored),
        )
    return config.model_copy(update=defaults)


def _is_own_class(name: str) -> bool:
    source, colon, _ = name.partition(":")
    if colon and source in ("timm", "hf", "hf-hub", "hf_hub", "local-dir"):
        raise UserError(
            f"backbone.name cannot be '{name}': it names an architecture, with no prefix. "
            "Give published weights as backbone.weights=timm:NAME or hf:OWNER/NAME."
        )
    return bool(colon)


def _build_own_class(config: BackboneConfig, image_size: Size, channels: int) -> Backbone:
    own_class = find_component(config.name, {}, Backbone, "backbone.name")
    arguments: dict[str, Any] = {"image_size": image_size, "channels": channels}
    if config.drop_path:
        arguments["drop_path"] = config.drop_path
    try:
        inspect.signature(own_class).bind(**arguments, **config.args)
    except TypeError as error:
        raise UserError(
            f"'{config.name}' cannot be built with {arguments | config.args}: {error}. "
            "Change its constructor, or backbone.args."
        ) from None
    backbone = own_class(**arguments, **config.args)
    if not isinstance(getattr(backbone, "dim", None), int):
        raise UserError(f"'{config.name}' is incomplete. Set self.dim to its tokens' width.")
    return backbone
