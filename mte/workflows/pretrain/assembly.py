"""Builds all that a recipe describes. Writes nothing."""

import logging
import os
from dataclasses import dataclass

import torch

from mte.core.backbone import Backbone
from mte.core.batch import BatchSplit
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.data.labels import require_labels
from mte.data.loader import TrainLoader
from mte.data.scaling import fit_preprocessing
from mte.data.sources import Source, open_source
from mte.data.views.variance import variance_warning
from mte.engine.config import split_batch
from mte.engine.parallel.launch import Processes
from mte.engine.run.folder import read_manifest
from mte.engine.run.trackers import check_trackers
from mte.evaluation.monitor import KnnMonitor, watched_images
from mte.learner.learner import ObjectiveLearner, build_learner
from mte.learner.teachers import FrozenTeacher
from mte.models.building import BackboneSpec, build_backbone
from mte.models.encoder import Encoder, resize_encoder
from mte.objectives import find_objective
from mte.recipe.loading import Recipe
from mte.workflows.pretrain.checks import (
    check_backbone,
    check_batch,
    check_objective,
    warn_of_idle_keys,
)
from mte.workflows.pretrain.choices import decide
from mte.workflows.pretrain.start_from import EarlierRun

logger = logging.getLogger(__name__)

_USUAL_CHANNELS, _USUAL_CLASSES = 3, 1000


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe
    source: Source
    start: Encoder  # holds the student's backbone
    frozen_teacher: Encoder | None
    learner: ObjectiveLearner
    split: BatchSplit
    loader: TrainLoader
    total_steps: int
    knn: KnnMonitor | None
    earlier: str | None  # the fingerprint of `train.start_from`


def assemble(
    recipe: Recipe,
    processes: Processes,
    start: Encoder | None = None,
    source: Source | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Assembly:
    """`start` stands in for the recipe's backbone, and `source` for its `data.train`.

    `out` is the folder that may hold this run already. The result's recipe has no `auto` left.
    """
    if recipe.undecided:
        check_objective(recipe)
        source = _training_source(recipe) if source is None else source
        recipe = decide(recipe, source, processes, read_manifest(out)["identity"])
    split = split_batch(recipe.train, processes.count)
    check_objective(recipe)
    check_trackers(recipe.train.trackers)
    earlier = None if recipe.train.start_from is None else EarlierRun(recipe.train.start_from)
    draft = None
    if start is None and recipe.backbone.weights is None:
        # Built before any data is read, so that an impossible recipe fails at once.
        draft = _new_backbone(recipe, _USUAL_CHANNELS)
    source = _training_source(recipe) if source is None else source
    if recipe.views.pool is not None and source.is_random:
        raise UserError(
            "views.pool fixes the views of each image, and data.train gives another version of it "
            "at every read. Set views.pool=null, or take the random transform out of the dataset."
        )
    if earlier is not None:
        recipe = earlier.with_its_parts(recipe)
    if start is None:
        start = _starting_encoder(
            recipe, source, draft, earlier.preprocessing() if earlier else None
        )
    check_backbone(recipe, start.backbone)
    classes = None if source.classes is None else len(source.classes)
    teacher = _frozen_teacher(recipe)
    learner = _new_learner(recipe, start, teacher, classes, len(source))
    if earlier is not None:
        earlier.hand_over(learner, start.spec, recipe.optimizer)
    check_batch(learner, split)
    if warning := variance_warning(recipe.views, start.preprocessing, source):
        logger.warning(warning)

    loader = TrainLoader(
        source,
        recipe.views,
        start.preprocessing,
        recipe.data,
        seed=recipe.seed,
        split=split,
        process=processes.index,
        device=processes.device,
        with_labels=learner.objective.needs_labels,
    )
    total_steps = recipe.train.total_steps(loader.steps_per_epoch)
    knn = _knn_monitor(recipe, source, start.preprocessing, processes.device)
    _reuse_frozen_work(recipe, learner, len(source))
    _apply_speed_settings(recipe, learner)
    return Assembly(
        recipe,
        source,
        start,
        teacher,
        learner,
        split,
        loader,
        total_steps,
        knn,
        None if earlier is None else earlier.fingerprint,
    )


def learner_without_data(recipe: Recipe) -> tuple[ObjectiveLearner, int]:
    """A learner to size up before `data.train` is known, and its number of channels."""
    if recipe.undecided:
        raise UserError("This recipe chooses settings from the images. Add data.train=FOLDER.")
    check_objective(recipe)
    size = recipe.views.image_size
    if recipe.backbone.weights is None:
        plain = Preprocessing(image_size=size, mean=(0,) * 3, std=(1,) * 3)
        start = Encoder(
            _new_backbone(recipe, _USUAL_CHANNELS), _spec(recipe, _USUAL_CHANNELS), plain
        )
    else:
        start = recipe.starting_weights(size)
    learner = _new_learner(recipe, start, _frozen_teacher(recipe), _USUAL_CLASSES)
    return learner, start.preprocessing.channels


def _new_backbone(recipe: Recipe, channels: int) -> Backbone:
    backbone = build_backbone(_spec(recipe, channels), recipe.seed)
    check_backbone(recipe, backbone)
    return backbone


def _new_learner(
    recipe: Recipe,
    start: Encoder,
    teacher: Encoder | None,
    classes: int | None,
    images: int | None = None,
) -> ObjectiveLearner:
    warn_of_idle_keys(recipe, start.backbone)
    frozen = None
    if teacher is not None:
        frozen = FrozenTeacher(teacher.backbone, teacher.preprocessing, start.preprocessing)
    return build_learner(
        start.backbone,
        recipe.objective,
        recipe.mte_for(start.backbone),
        image_size=recipe.views.image_size,
        classes=classes,
        seed=recipe.seed,
        frozen_teacher=frozen,
        batch_size=recipe.train.batch_size,
        images=images,
        frozen_blocks=recipe.optimizer.frozen_blocks,
    )


def _spec(recipe: Recipe, channels: int) -> BackboneSpec:
    return BackboneSpec(
        backbone=recipe.backbone,
        position=recipe.position,
        image_size=recipe.views.image_size,
        channels=channels,
    )


def _training_source(recipe: Recipe) -> Source:
    if recipe.data.train is None:
        raise UserError(
            "The recipe names no images. Add data.train=FOLDER, or try the packaged ones with "
            "'data.train=builtin:fashion-mnist#train'."
        )
    source = open_source(recipe.data.train, recipe.data)
    if find_objective(recipe.objective)[0].needs_labels:
        require_labels(source)
    return source


def _starting_encoder(
    recipe: Recipe, source: Source, draft: Backbone | None, earlier: Preprocessing | None
) -> Encoder:
    size = recipe.views.image_size
    if draft is not None:
        preprocessing = fit_preprocessing(source, recipe.data, size, earlier)
        if preprocessing.channels != _USUAL_CHANNELS:
            draft = _new_backbone(recipe, preprocessing.channels)
        return Encoder(draft, _spec(recipe, preprocessing.channels), preprocessing)

    fitted: list[Preprocessing] = []

    def channels(inherited: Preprocessing) -> int:
        fitted.append(fit_preprocessing(source, recipe.data, size, earlier or inherited))
        return fitted[-1].channels

    loaded = recipe.starting_weights(size, channels)
    return Encoder(loaded.backbone, loaded.spec, fitted[-1])


def _frozen_teacher(recipe: Recipe) -> Encoder | None:
    if recipe.teacher.weights is None:
        return None
    teacher = recipe.load(recipe.teacher.weights, recipe.teacher.size)
    return resize_encoder(teacher, teacher.preprocessing.image_size)


def _knn_monitor(
    recipe: Recipe, source: Source, preprocessing: Preprocessing, device: torch.device
) -> KnnMonitor | None:
    val = None if recipe.data.val is None else open_source(recipe.data.val, recipe.data)
    sample = watched_images(source, val, recipe.monitor, device)
    return (
        None if sample is None else KnnMonitor(sample, preprocessing, device, recipe.data.workers)
    )


def _reuse_frozen_work(recipe: Recipe, learner: ObjectiveLearner, images: int) -> None:
    blocks = 0 if recipe.backbone.drop_path else recipe.optimizer.frozen_blocks
    pooled_views, limit = images * (recipe.views.pool or 0), recipe.train.cache_mb << 20
    if not learner.reuse_frozen_work(blocks, pooled_views, limit) and pooled_views:
        logger.warning(
            "views.pool limits the views, and saves no time here. That takes a frozen teacher, or "
            "optimizer.frozen_blocks of a plain ViT without drop-path, with mte.cls_tokens=0 or "
            "mte.cls_entry=first_trained_block."
        )


def _apply_speed_settings(recipe: Recipe, learner: ObjectiveLearner) -> None:
    if recipe.train.activation_checkpointing:
        try:
            learner.student.backbone.set_grad_checkpointing()
        except NotImplementedError:
            raise UserError(
                "This backbone cannot recompute its activations. Set "
                "train.activation_checkpointing=false, and lower train.device_batch_size instead."
            ) from None
    if recipe.train.compile:
        # Each size of view, network and Swin stage has its own graph; the usual limit is 8.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        for network in filter(None, (learner.student, learner.student.teacher)):
            for block in network.backbone.repeated_blocks():
                block.compile(dynamic=False)
