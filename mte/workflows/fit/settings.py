"""The recipe of `mte fit`: the keys that it takes, what it chooses, and each run's share."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

from mte.backbones.sizes import nearest_size
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.overrides import Overrides, merge, parse_overrides, refuse_keys
from mte.data.sources import Source
from mte.data.sources.labelling import Indices
from mte.data.survey import Survey
from mte.data.views.config import PRESETS
from mte.evaluation.task import EvaluationConfig
from mte.models.encoder import Encoder
from mte.objectives.simclr import SimclrConfig
from mte.recipe.loading import Recipe, load_recipe
from mte.recipe.stored import Stored
from mte.workflows.evaluate.finetune import is_convolutional
from mte.workflows.fit import symmetry
from mte.workflows.fit.lessons import LABEL_EPOCHS
from mte.workflows.pretrain.choices import Chooser, say_chosen

# Keys that the command itself settles, and what to use instead.
_SETTLED = {
    "data.train": "The images are its SOURCE.",
    "data.val": "Give those images as --test.",
    "data.streaming": "Streams have no labels.",
    "objective.name": "For another objective, use `mte pretrain`.",
    "train.start_from": "Give backbone.weights, or repeat the command in the same --out.",
    "monitor": "It scores the classifier itself.",
    "report": "It always writes report.html.",
}
_BATCH = {"a CPU": 32, "a GPU": 64}
_STEPS = {"a CPU": (600, 3000), "a GPU": (1500, 20_000)}  # with a few labels, and the most
_LOCAL_SIDE = 2 / 3
_CONVOLUTIONAL = {"optimizer.lr": 5e-4, "optimizer.layer_decay": 1, "views.local_scale": (0.5, 1)}
# With mild changes, SimCLR matches views by their colour alone, and guesses then spread along it.
_COLOURFUL = {"views.local_jitter_strength": (0.6, 0.6, 0.3, 0.15), "views.local_grey": 0.3}


def read_recipe(source: Any, overrides: Overrides, stored: Stored | None = None) -> Recipe:
    given = parse_overrides(overrides, Recipe)
    refuse_keys(given, _SETTLED, "`mte fit`")
    recipe = load_recipe("fit", merge(given, {"data": {"train": source}}), stored)
    if recipe.backbone.weights is None:
        raise UserError(
            "`mte fit` starts from trained weights. Give backbone.weights=MODEL, such as a run of "
            "`mte pretrain`."
        )
    return recipe


def evaluation_keys(recipe: Recipe) -> dict[str, Any]:
    data = recipe.data.model_copy(update={"train": None})
    return {"data": data, "seed": recipe.seed, "device": recipe.train.device}


def changed(recipe: Recipe, **sections: dict[str, Any]) -> Recipe:
    update = {}
    for name, keys in sections.items():
        old = getattr(recipe, name)
        is_plain = isinstance(old, dict)
        update[name] = old | keys if is_plain else parse_config(type(old), dict(old) | keys, name)
    return recipe.model_copy(update=update)


class FitChooser(Chooser):
    @cached_property
    def survey(self) -> Survey:
        """The same in a later round, which could not build on a model of another size."""
        return Survey.of(self.source.each_file_once())

    def train_batch_size(self) -> tuple[int, str]:
        count = self.processes.count
        return max(2, _BATCH[self.device] // count) * count, f"it suits {self.device}"

    def train_steps(self) -> tuple[int, str]:
        (fewest, most), labels = _STEPS[self.device], len(self.source.labelled() or ())
        if not labels:
            return fewest // 3, "there are no labels to learn yet"
        steps = math.ceil(LABEL_EPOCHS * labels / self.recipe.train.batch_size * 4 / 3)
        reason = f"{labels:,} labels need {steps:,}, and {fewest:,} to {most:,} suit {self.device}"
        return min(max(steps, fewest), most), reason

    def optimizer_frozen_blocks(self) -> tuple[int, str]:
        blocks = len(self.backbone.repeated_blocks())
        frozen = 0 if self.on_gpu else blocks // 4
        return frozen, f"{self.device} has the time to train {blocks - frozen} of {blocks} blocks"


def suited(
    recipe: Recipe, encoder: Encoder, images: Source, labels: Indices, config: EvaluationConfig
) -> Recipe:
    """With the keys that follow from the network and the labels, unless the user gave them."""
    views, size = recipe.views, recipe.views.image_size
    taken = {*recipe.stated, *(f"views.{key}" for key in PRESETS[views.preset])}
    smaller = round(size[0] * _LOCAL_SIDE), round(size[1] * _LOCAL_SIDE)
    reasons: dict[str, dict[str, Any]] = {}
    if is_convolutional(encoder):  # at two sizes, BatchNorm's statistics would suit neither
        reasons["the network is convolutional"] = _CONVOLUTIONAL | {"views.local_size": size}
    else:
        local_size = nearest_size([encoder.backbone], smaller)
        reasons["a smaller second view is cheaper"] = {"views.local_size": local_size}
    if views.preset == "natural":
        reasons["stain and lighting should not decide a class"] = _COLOURFUL
    chosen = {}
    for reason, values in reasons.items():
        for key in (key for key in values if key not in taken):
            say_chosen(key, values[key], reason)
            chosen[key] = values[key]
    local = chosen.get("views.local_size", views.local_size)
    if size[0] != size[1] or local[0] != local[-1]:
        taken.add("views.quarter_turn")
    keys = [key for key in symmetry.KEYS if key not in taken and views.transform is None]
    chosen |= symmetry.harmless_turns(encoder, images, labels, keys, config)
    return changed(recipe, **parse_overrides(chosen))


def continuing(recipe: Recipe, first: Path) -> Recipe:
    """The heads go on from that run too, so its guesses are good from the first step."""
    return changed(
        recipe,
        train={"start_from": str(first)},
        objective={"guess_from": None},
        optimizer={"lr": recipe.optimizer.lr / 2, "freeze": {}},
    )


def without_labels(recipe: Recipe) -> Recipe:
    """SimCLR alone, on two views of the whole size that vary as much as the small one."""
    kept = {key: recipe.objective[key] for key in SimclrConfig.model_fields}
    scale = min(recipe.views.local_scale[0], recipe.views.global_scale[0]), 1.0
    views = {"global_count": 2, "local_count": 0, "global_scale": scale}
    recipe = changed(recipe, views=views | recipe.views.local_colours)
    return recipe.model_copy(update={"objective": {"name": "simclr", **kept}})
