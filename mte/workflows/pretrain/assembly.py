"""Builds all that a recipe describes. Writes nothing."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import torch

from mte.core.batch import BatchSplit
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.data.labels import require_labels
from mte.data.loader import TrainLoader
from mte.data.misfit import refuse_misfit
from mte.data.sources import Source, open_source
from mte.data.views.variance import variance_warning
from mte.engine.compile_choice import compiles
from mte.engine.config import split_batch
from mte.engine.parallel.launch import Processes
from mte.engine.run.folder import read_manifest
from mte.engine.run.trackers import check_trackers
from mte.evaluation.monitor import KnnMonitor, watched_images
from mte.learner.learner import ObjectiveLearner, build_learner
from mte.learner.teachers import FrozenTeacher
from mte.models.encoder import Encoder
from mte.objectives import find_objective
from mte.recipe.loading import COMPILE, Recipe
from mte.recipe.stored import stored_preprocessing
from mte.workflows.pretrain.checks import (
    check_backbone,
    check_batch,
    check_objective,
    warn_of_a_single_cell,
    warn_of_idle_keys,
)
from mte.workflows.pretrain.choices import decide
from mte.workflows.pretrain.start_from import EarlierRun
from mte.workflows.pretrain.starting import (
    Start,
    backbone_spec,
    frozen_teacher,
    new_backbone,
    starting_encoder,
)

logger = logging.getLogger(__name__)

_USUAL_CLASSES = 1000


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
    models: dict[str, Any]  # the fingerprints of those that it starts or learns from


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
    # What needs no images is checked first, so that an impossible recipe fails at once.
    check_objective(recipe)
    check_trackers(recipe.train.trackers)
    earlier = None if recipe.train.start_from is None else EarlierRun(recipe.train.start_from)
    is_new = start is None and recipe.backbone.weights is None
    draft = new_backbone(recipe) if is_new and not recipe.undecided else None
    source = _training_source(recipe) if source is None else source
    recipe = _settled(recipe, source, processes, earlier)

    if start is not None:  # it keeps its own framing
        teacher = frozen_teacher(recipe)
        begun = Start(start, start, teacher, None if teacher is None else teacher.preprocessing)
    else:
        data = recipe.data.model_copy(update={"framing": recipe.data.framing or "whole"})
        recipe = recipe.model_copy(update={"data": data})
        manifest = read_manifest(out)
        draft = new_backbone(recipe) if is_new and draft is None else draft
        begun = starting_encoder(
            recipe,
            source,
            draft,
            earlier,
            stored_preprocessing(manifest),
            bool(manifest["identity"]),
        )
    return _built(recipe, processes, source, begun, earlier)


def _settled(
    recipe: Recipe, source: Source, processes: Processes, earlier: EarlierRun | None
) -> Recipe:
    recipe = decide(recipe, source, processes)
    if recipe.views.pool is not None and source.is_random:
        raise UserError(
            "views.pool fixes the views of each image, and data.train gives another version of it "
            "at every read. Set views.pool=null, or take the random transform out of the dataset."
        )
    return recipe if earlier is None else earlier.with_its_parts(recipe)


def _built(
    recipe: Recipe, processes: Processes, source: Source, begun: Start, earlier: EarlierRun | None
) -> Assembly:
    start, split = begun.encoder, split_batch(recipe.train, processes.count)
    check_backbone(recipe, start.backbone)
    teacher = begun.teacher
    models: dict[str, Any] = {}
    for key, model in (("backbone.weights", begun.weights), ("teacher.weights", teacher)):
        models |= {} if model is None else model.fingerprint(key)
    takes_unlabelled = find_objective(recipe.objective)[0].takes_unlabelled
    names = require_labels(source, of_all=False).classes if takes_unlabelled else source.classes
    classes = None if names is None else len(names)
    reading = None if teacher is None else teacher.replace(preprocessing=begun.teacher_reads)
    learner = _new_learner(recipe, start, reading, classes, len(source))
    if earlier is not None:
        earlier.hand_over(learner, start.spec, recipe.optimizer)
        models["train.start_from"] = earlier.fingerprint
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
        with_labels="some" if takes_unlabelled else learner.objective.needs_labels,
    )
    steps = recipe.train.total_steps(loader.steps_per_epoch)
    knn = _knn_monitor(recipe, source, start.preprocessing, processes.device)
    _reuse_frozen_work(recipe, learner, len(source))
    _checkpoint_activations(recipe, learner)
    # The run's folder stores the choice, which a continued run then keeps.
    recipe = recipe.deciding(COMPILE, compiles(recipe.train, processes, steps))
    return Assembly(recipe, source, start, teacher, learner, split, loader, steps, knn, models)


def learner_without_data(recipe: Recipe) -> tuple[ObjectiveLearner, int]:
    """A learner to size up before `data.train` is known, and its number of channels."""
    if recipe.undecided:
        raise UserError("This recipe chooses settings from the images. Add data.train=FOLDER.")
    check_objective(recipe)
    size = recipe.views.image_size
    if recipe.backbone.weights is None:
        plain = Preprocessing(image_size=size, mean=(0,) * 3, std=(1,) * 3)
        start = Encoder(new_backbone(recipe), backbone_spec(recipe), plain)
    else:
        start = recipe.starting_weights(size)
    learner = _new_learner(recipe, start, frozen_teacher(recipe), _USUAL_CLASSES)
    return learner, start.preprocessing.channels


def _new_learner(
    recipe: Recipe,
    start: Encoder,
    teacher: Encoder | None,
    classes: int | None,
    images: int | None = None,
) -> ObjectiveLearner:
    warn_of_idle_keys(recipe, start.backbone)
    warn_of_a_single_cell(recipe, start.backbone)
    frozen = None
    if teacher is not None:
        frozen = FrozenTeacher(teacher.backbone, teacher.preprocessing, start.preprocessing)
    return build_learner(
        start.backbone,
        recipe.objective,
        recipe.mte,
        image_size=recipe.views.image_size,
        classes=classes,
        seed=recipe.seed,
        frozen_teacher=frozen,
        batch_size=recipe.train.batch_size,
        images=images,
        channels=start.preprocessing.channels,
        frozen_blocks=recipe.optimizer.frozen_blocks,
    )


def _training_source(recipe: Recipe) -> Source:
    if recipe.data.train is None:
        raise UserError(
            "The recipe names no images. Add data.train=FOLDER, or try the packaged ones with "
            "'data.train=builtin:fashion-mnist#train'."
        )
    source = open_source(recipe.data.train, recipe.data)
    if (objective := find_objective(recipe.objective)[0]).needs_labels:
        require_labels(source, of_all=not objective.takes_unlabelled)
    return source


def _knn_monitor(
    recipe: Recipe, source: Source, preprocessing: Preprocessing, device: torch.device
) -> KnnMonitor | None:
    val = None if recipe.data.val is None else open_source(recipe.data.val, recipe.data)
    if val is not None:
        refuse_misfit(val, preprocessing)
    sample = watched_images(source, val, recipe.monitor)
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


def _checkpoint_activations(recipe: Recipe, learner: ObjectiveLearner) -> None:
    if recipe.train.activation_checkpointing:
        try:
            learner.student.backbone.set_grad_checkpointing()
        except NotImplementedError:
            raise UserError(
                "This backbone cannot recompute its activations. Set "
                "train.activation_checkpointing=false, and lower train.device_batch_size instead."
            ) from None
