"""Refuses a recipe that cannot work, and says which of MTE's parts a run really has."""

import logging
from collections.abc import Collection

from mte.backbones.sizes import show_size
from mte.backbones.small_resnet import SMALL, is_resnet
from mte.core.backbone import Backbone
from mte.core.batch import BatchSplit
from mte.core.errors import UserError
from mte.learner.learner import ObjectiveLearner, check_pairing
from mte.multitoken.config import CLS_KEYS, TEN_KEYS
from mte.multitoken.readout import MultiTokenReadout
from mte.objectives import find_objective
from mte.recipe.loading import Recipe

logger = logging.getLogger(__name__)

_REPLACED_BY_A_TRANSFORM = [
    *("global_scale", "aspect", "flip", "vertical_flip", "quarter_turn", "randaugment", "jitter"),
    *("jitter_strength", "grey", "blur", "blur_sigma", "solarize"),
]
_READ_BY_OPTIMIZER = {
    "adamw": {"betas", "eps"},
    "sgd": {"momentum"},
    "lars": {"lars_momentum", "lars_trust", "eps"},
}


def describe_mte(learner: ObjectiveLearner) -> str:
    """The parts that the run really has."""
    readout = learner.student.readout
    if not isinstance(readout, MultiTokenReadout):
        return "without MTE"
    pooled = f"{readout.count - readout.cls_count} pooled tokens"
    if readout.cls_count:
        return f"with MTE ({readout.cls_count} auxiliary CLS tokens and {pooled})"
    return f"with MTE ({pooled} only, and no auxiliary CLS tokens)"


def warn_of_idle_keys(recipe: Recipe, backbone: Backbone) -> None:
    stated = [key for key in CLS_KEYS if f"mte.{key}" in recipe.stated]
    if recipe.mte.enabled and recipe.mte.cls_tokens and not backbone.takes_extra_tokens and stated:
        logger.warning(
            "This backbone takes no auxiliary CLS tokens, so MTE has only pooled tokens, and these "
            f"keys have no effect: {', '.join(f'mte.{key}' for key in stated)}."
        )


def warn_of_a_single_cell(recipe: Recipe, backbone: Backbone) -> None:
    if backbone.grid(recipe.views.image_size) != (1, 1):
        return
    remedy = "Raise views.size"
    if is_resnet(getattr(backbone, "model", None)) and recipe.backbone.weights is None:
        remedy = f"Set backbone.args.stem_type={SMALL} for the small-image ResNet"
    logger.warning(
        f"At {show_size(recipe.views.image_size)} pixels this backbone ends in a 1×1 map, so its "
        f"last layers see no layout and little detail. {remedy}."
    )


def warn_of_idle_overrides(recipe: Recipe) -> None:
    """Of the keys that the caller gave. A recipe's own may rightly serve its other uses."""
    objective, given = find_objective(recipe.objective)[0], recipe.typed
    idle: dict[str, Collection[str]] = {}
    if not recipe.mte.enabled:
        idle["MTE is off"] = {key for key in given if key.startswith("mte.")} - {"mte.enabled"}
    elif not recipe.mte.cls_tokens:
        keys = [key for key in CLS_KEYS if key != "cls_tokens"]
        idle["mte.cls_tokens is 0"] = {f"mte.{key}" for key in keys}
    elif not recipe.mte.ten:
        idle["TEN is off"] = {f"mte.{key}" for key in TEN_KEYS}
    if not objective.has_teacher or objective.teacher_is_frozen:
        idle["This objective has no moving average"] = {
            "teacher.momentum",
            "teacher.final_momentum",
        }
    name = recipe.optimizer.name
    unread = set().union(*_READ_BY_OPTIMIZER.values()) - _READ_BY_OPTIMIZER[name]
    idle[f"The optimiser is {name}"] = {f"optimizer.{key}" for key in unread}
    if not recipe.views.local_count:
        idle["There are no local views"] = {"views.local_jitter_strength", "views.local_grey"}
    if recipe.views.transform is not None:
        keys = ["global_scale"] if recipe.views.local_count else _REPLACED_BY_A_TRANSFORM
        idle["views.transform makes the views"] = {f"views.{key}" for key in keys}
    for reason, candidates in idle.items():
        if found := sorted(set(candidates) & set(given)):
            logger.warning(f"{reason}, so these keys have no effect: {', '.join(found)}.")


def check_objective(recipe: Recipe) -> None:
    objective, name = find_objective(recipe.objective)[0], recipe.objective["name"]
    objective.check_views(recipe.views.global_count, recipe.views.local_count)
    if objective.teacher_is_frozen and recipe.teacher.weights is None:
        raise UserError(f"'{name}' learns from a frozen teacher. Add teacher.weights=MODEL.")
    if not objective.teacher_is_frozen and (recipe.teacher.weights or recipe.teacher.size):
        raise UserError(
            f"'{name}' has no frozen teacher. Drop teacher.weights and teacher.size; to start from "
            "weights, give backbone.weights."
        )


def check_backbone(recipe: Recipe, backbone: Backbone) -> None:
    check_pairing(find_objective(recipe.objective)[0], backbone)
    sizes = {"views.size": recipe.views.image_size}
    if recipe.views.local_count:
        sizes["views.local_size"] = recipe.views.local_image_size
    for key, size in sizes.items():
        try:
            backbone.grid(size)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None


def check_batch(learner: ObjectiveLearner, split: BatchSplit) -> None:
    if learner.couples_images() and split.per_device * split.processes < 2:
        raise UserError(
            "This run compares or normalises the images of a pass with each other, and a pass "
            "would hold one. Raise train.batch_size and train.device_batch_size to at least 2."
        )
