"""Refuses a recipe that cannot work, and says which of MTE's parts a run really has."""

import logging

from mte.backbones.sizes import show_size
from mte.backbones.small_resnet import SMALL, is_resnet
from mte.core.backbone import Backbone
from mte.core.batch import BatchSplit
from mte.core.errors import UserError
from mte.learner.learner import ObjectiveLearner, check_pairing
from mte.multitoken.config import CLS_KEYS
from mte.multitoken.readout import MultiTokenReadout
from mte.objectives import find_objective
from mte.recipe.idle import idle_keys
from mte.recipe.loading import Recipe

logger = logging.getLogger(__name__)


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
    for switch, reason, keys in idle_keys(recipe):
        # One who sets the switch knows of it, and their file's keys may serve its other uses.
        given = recipe.typed if switch in recipe.stated else recipe.stated
        if found := sorted(keys & given):
            logger.warning(
                f"{reason}, so these keys have no effect: {', '.join(found)}. "
                f"Change {switch}, or drop them."
            )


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
