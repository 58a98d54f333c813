"""Fine-tuning: a supervised recipe for the one training loop, then one pass over the test set."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from mte.core.backbone import Size
from mte.core.collectives import barrier, gather_objects, process_count, process_index
from mte.core.config import Operational, flatten, parse_config
from mte.core.errors import UserError, suggest
from mte.core.overrides import Overrides, merge, parse_overrides, refuse_keys
from mte.core.readout import GLOBAL
from mte.data.sources import Source
from mte.engine.run.folder import read_manifest
from mte.evaluation.classification import Classification, evaluate_head
from mte.evaluation.features import extract_features, readable_images
from mte.evaluation.heads import LAST, Classifier, Head
from mte.evaluation.scores import percentage
from mte.evaluation.subsets import stratified
from mte.evaluation.task import EvaluationConfig, Outcome, named_exclusions
from mte.models.building import build_backbone
from mte.models.encoder import Encoder
from mte.models.fitting import RANDOM
from mte.objectives.supervised import Classifiers
from mte.recipe.loading import Recipe, load_recipe
from mte.recipe.stored import Stored, stored_in_run
from mte.workflows.pretrain.training import TrainedRun, train_recipe

logger = logging.getLogger(__name__)

_RECIPES = {
    "published": "finetune",
    "small": "finetune_small",
    "few": "finetune_few",
    "convolutional": "finetune_conv",
}
_SMALL_SIDE, _FEW_IMAGES, _FEWEST_STEPS = 64, 5000, 200
_UNDERFITTED, _IMAGES_TO_CHECK = 80, 500  # per cent of the training images, and how many to try
_FEWEST_STEPS_PER_EPOCH = 8
_TUNED_WIDTH = 384  # of DINOv2-S, on which the rate of `few` was chosen
_MOST_RATE_FACTOR = 6  # at width 64, the narrowest that was scored
_PIXELS_PER_PASS = 64 * 224**2

# Recipe keys that the command line itself settles, and what to use instead.
_SETTLED = {
    "views.size": "Use --image-size.",
    "train.device": "Use device=cpu.",
    "objective.name": "Fine-tuning is supervised.",
    "backbone": "MODEL gives the architecture; only backbone.drop_path may change.",
    "position": "MODEL gives the architecture.",
}


class Stopped(UserError):
    """A signal ended the run early."""


class FinetuneConfig(EvaluationConfig):
    preset: Literal["auto", "published", "small", "few", "convolutional"] = "auto"
    # The keys given for the recipe. The run's folder decides which may change on resuming.
    changes: Annotated[dict[str, Any], Operational] = Field(default_factory=dict, exclude=True)

    @property
    def augments(self) -> bool:
        return True


def read_finetune_config(overrides: Overrides, out: Path | None) -> FinetuneConfig:
    """Takes the keys of every evaluation, and those of a recipe. A run in `out` keeps its own."""
    stored = stored_in_run(out)
    changes = merge(stored.reading() if stored else {}, parse_overrides(overrides, Recipe))
    own = FinetuneConfig.model_fields.keys() - {"changes"}
    values = {key: value for key, value in changes.items() if key in own}
    changes = {key: value for key, value in changes.items() if key not in own - {"seed", "data"}}
    keys = {key: value for key, value in flatten(changes).items() if key != "backbone.drop_path"}
    refuse_keys(keys, _SETTLED, "Fine-tuning")
    for key in keys:
        if (section := key.partition(".")[0]) not in Recipe.model_fields:
            raise UserError(
                f"Unknown key '{key}'. {suggest(section, own | set(Recipe.model_fields))}"
            )
    load_recipe(_RECIPES["published"], changes)  # a mistake is refused before any data is read
    return parse_config(FinetuneConfig, values | {"changes": changes})


def finetune(
    encoder: Encoder, task: Classification, config: FinetuneConfig, out: Path | None
) -> Outcome:
    """Train in `out`, or continue there."""
    device = encoder.device
    # Training would put another image in an unreadable one's place, so those are found first.
    readable = readable_images(encoder, task.train, config, task.noting(task.split.train))
    task.tested(np.arange(len(task.test)))  # a refusal comes before the training
    source = task.train.subset(readable.indices) if readable.excluded else task.train
    recipe = _recipe(encoder, len(source), config, task.given, stored_in_run(out))
    start = _with_drop_path(encoder, recipe.backbone.drop_path)
    with _run_folder(out) as folder:
        run = train_recipe(recipe, folder, start=start, source=source)
        if read_manifest(folder)["data_changes"]:  # it may have learnt images that are now held out
            task.seen |= run.encoder.seen
    if not run.summary["finished"]:
        remedy = "The same command continues it." if out else "Give --out to be able to continue."
        raise Stopped(f"Fine-tuning was stopped, so there is no score. {remedy}")
    head = trained_head(run)
    tuned = start.replace(backbone=run.encoder.backbone, seen=run.encoder.seen)
    details = {"steps": run.summary["steps"], "batch_size": recipe.train.batch_size}
    details["train_top1"] = _training_score(tuned.to(device), head, source, config)
    excluded = named_exclusions(task.train, readable)
    return evaluate_head(tuned, head, task, config, excluded=excluded, details=details)


def trained_head(run: TrainedRun) -> Head:
    """The global token's, in a run that learnt labels."""
    parts = run.learner.student.heads[GLOBAL].modules()
    linear = next(part for part in parts if isinstance(part, Classifiers)).state_dict()
    return Head(LAST, linear["weight"][0].cpu(), linear["bias"][0].cpu())


def _recipe(
    encoder: Encoder, images: int, config: FinetuneConfig, train: Any, stored: Stored | None
) -> Recipe:
    size = encoder.preprocessing.image_size
    preset = _preset(encoder, images) if config.preset == "auto" else config.preset
    name = (config.preset == "auto" and stored and stored.begun.recipe) or _RECIPES[preset]
    given: dict[str, Any] = {
        "data": {"train": train},
        "views": {"size": size},
        "backbone": {"weights": encoder.name},
        "train": {"device": config.device},
    }
    shipped = load_recipe(name)
    derived: dict[str, Any] = {"train": _batch(shipped, images, size)}
    epochs, batch = shipped.train.epochs or 0, derived["train"]["batch_size"]
    if preset in ("few", "convolutional") and epochs * images < _FEWEST_STEPS * batch:
        derived["train"]["steps"] = _FEWEST_STEPS
    if preset == "few":  # a step of Adam moves a layer's output in proportion to its width
        narrower = min(max(1, _TUNED_WIDTH / encoder.backbone.dim), _MOST_RATE_FACTOR)
        derived["optimizer"] = {"lr": shipped.optimizer.lr * narrower}
    if encoder.name.startswith(RANDOM):
        # Layer decay protects what was learnt, and here would only handicap the baseline.
        derived["optimizer"] = {"layer_decay": 1.0}
        if preset == "few":  # and so do its low rate and its frozen start
            derived["optimizer"] |= {
                "lr": 1e-3,
                "lr_scale": {"heads": 1},
                "freeze": {"backbone": 0},
            }
        given["backbone"] = encoder.spec.backbone.model_dump(
            exclude={"weights", "drop_path"}, exclude_unset=True
        )
        given["position"] = encoder.spec.position
    recipe = load_recipe(name, merge(given, config.changes), stored, derived=derived)
    if stored is None:
        logger.info("Fine-tuning by the recipe %s, in batches of %d", name, recipe.train.batch_size)
    return recipe


def is_convolutional(encoder: Encoder) -> bool:
    return not any("Attention" in type(module).__name__ for module in encoder.modules())


def _preset(encoder: Encoder, images: int) -> str:
    if is_convolutional(encoder):
        return "convolutional"
    if images <= _FEW_IMAGES:
        return "few"
    return "small" if max(encoder.preprocessing.image_size) <= _SMALL_SIDE else "published"


def _training_score(tuned: Encoder, head: Head, source: Source, config: FinetuneConfig) -> float:
    assert source.labels is not None
    sample = source.subset(places := stratified(source.labels, _IMAGES_TO_CHECK, config.seed))
    logits = extract_features(
        tuned, sample, config, Classifier(tuned.backbone, head).to(tuned.device)
    )
    score = percentage(
        logits.values.argmax(1) == torch.from_numpy(source.labels[places][logits.indices])
    )
    if score < _UNDERFITTED and process_index() == 0:
        logger.warning(
            f"The tuned model gets only {score:.0f}% of its own training images right, so it has "
            "underfitted, unless the labels are noisy. Try more train.epochs or a higher "
            "optimizer.lr, and compare with `mte eval linear`."
        )
    return score


def _batch(recipe: Recipe, images: int, size: Size) -> dict[str, int]:
    """The recipe's batch, halved until an epoch has a few steps, in passes that fit a device."""
    batch = recipe.train.batch_size
    while batch > 8 and batch * _FEWEST_STEPS_PER_EPOCH > images:
        batch //= 2
    per_process = max(1, min(batch, images) // process_count())
    return {
        "batch_size": per_process * process_count(),
        "device_batch_size": max(2, _PIXELS_PER_PASS // (size[0] * size[1])),
    }


def _with_drop_path(encoder: Encoder, drop_path: float) -> Encoder:
    architecture = encoder.spec.backbone.model_copy(update={"drop_path": drop_path})
    spec = encoder.spec.model_copy(update={"backbone": architecture})
    backbone = build_backbone(spec)
    backbone.load_state_dict(encoder.backbone.state_dict())
    return encoder.replace(backbone=backbone, spec=spec)


@contextmanager
def _run_folder(out: Path | None) -> Iterator[Path]:
    if out is not None:
        yield out
        return
    logger.info("Without --out, this run cannot be continued and its weights are not kept.")
    with tempfile.TemporaryDirectory(prefix="mte-finetune-") as own:
        yield Path(gather_objects(own)[0])
        barrier()
