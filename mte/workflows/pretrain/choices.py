"""Chooses a recipe's `auto` keys from the data, the weights and the device, and says why."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import median, median_low

import numpy as np

from mte.backbones.sizes import in_proportion, nearest_side, nearest_size
from mte.core.backbone import Backbone, Size
from mte.data.sources import Source
from mte.data.survey import Survey
from mte.engine.parallel.launch import Processes
from mte.models.building import BackboneSpec, build_backbone
from mte.models.encoder import Encoder
from mte.models.loading import load_backbone
from mte.recipe.loading import Recipe

logger = logging.getLogger(__name__)

_LEAST_SIDE = 84  # below this a ViT has too few patches
_NEARLY_SQUARE = 1.35  # random crops stretch a view about as far
_LONGEST = 16  # in short sides
_BATCH = 64
_MANY_IMAGES = 10_000
_POOLED_VIEWS = 16_800  # as many as a CPU takes through a ViT-S in a few minutes


@dataclass(frozen=True)
class _Budget:
    side: int
    epochs: int
    steps: tuple[int, int]


_ON_GPU = _Budget(224, 20, (300, 3000))
_ON_CPU = _Budget(112, 16, (300, 400))
_DISTILLING_ON_CPU = _Budget(112, 8, (150, 200))  # all of the student trains, which is slower


def decide(recipe: Recipe, source: Source, processes: Processes) -> Recipe:
    return Chooser(recipe, source, processes).decide(recipe.undecided)


def say_chosen(key: str, value: object, reason: str) -> None:
    shown = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    logger.info("Chose %s=%s, because %s.", key, "null" if shown is None else shown, reason)


def _side(size: Size) -> int:
    """Of a square with that area."""
    return round(math.sqrt(math.prod(size)))


@dataclass
class Chooser:
    """Each method gives one key's value and the reason."""

    recipe: Recipe
    source: Source
    processes: Processes

    def decide(self, keys: Iterable[str]) -> Recipe:
        for key in keys:
            value, reason = getattr(self, key.replace(".", "_"))()
            say_chosen(key, value, reason)
            self.recipe = self.recipe.deciding(key, value)
        return self.recipe

    def views_size(self) -> tuple[int | list[int], str]:
        sizes, ratio = self.survey.sizes or [(1, 1)], self.proportions
        if ratio == 1:
            side = round(median(map(min, sizes)))
            reason = f"the images' short side is about {side}"
        else:
            side = round(math.sqrt(median(map(math.prod, sizes))))
            height, width = (round(median(sides)) for sides in zip(*sizes, strict=True))
            reason = f"the images are about {height}×{width}, with the area of a square of {side}"
        wanted = in_proportion(min(max(side, _LEAST_SIDE), self.budget.side), ratio)
        reason += f", and {self.device} suits {_LEAST_SIDE} to {self.budget.side}"
        own = None if self.teacher is None else self.teacher.preprocessing
        if own is not None and (side := _side(own.image_size)) <= self.budget.side:
            wanted = own.image_size if own.framing == "whole" else in_proportion(side, ratio)
            reason = "the teacher was trained at so many pixels"
        height, width = nearest_size([self.backbone], wanted)
        return height if height == width else [height, width], reason

    def teacher_size(self) -> tuple[int | None, str]:
        side = _side(self.recipe.views.image_size)
        if self.teacher is None or _side(self.teacher.preprocessing.image_size) <= side:
            return None, "the teacher's own size is no larger than the views"
        return nearest_side([self.teacher.backbone], side), "the views hold no more detail"

    def views_preset(self) -> tuple[str, str]:
        colours = [sample for sample in self.survey.samples if sample.shape[2] == 3]
        if 2 * sum(np.ptp(sample, axis=2).any() for sample in colours) > len(self.survey.samples):
            return "natural", "the images are in colour"
        return "grey", "the images have no colours to change"

    def train_batch_size(self) -> tuple[int, str]:
        count = self.processes.count
        size = max(1, min(_BATCH, len(self.source)) // count) * count
        return size, f"at most {_BATCH} of the {len(self.source):,} images make a step"

    def train_steps(self) -> tuple[int, str]:
        epochs, (fewest, most) = self.budget.epochs, self.budget.steps
        steps = epochs * len(self.source) // self.recipe.train.batch_size
        reason = f"{epochs} epochs are {steps:,} steps, and {fewest} to {most:,} suit {self.device}"
        return min(max(steps, fewest), most), reason

    def optimizer_frozen_blocks(self) -> tuple[int, str]:
        if self.recipe.backbone.weights is None:
            return 0, "there are no starting weights to keep"
        blocks = len(self.backbone.repeated_blocks())
        trained = 4 if len(self.source) > _MANY_IMAGES and self.on_gpu else 2
        reason = f"{len(self.source):,} images on {self.device} train the last {trained} blocks"
        return max(0, blocks - trained), f"{reason} of {blocks}"

    def views_pool(self) -> tuple[int | None, str]:
        has_trunk = self.recipe.optimizer.frozen_blocks and self.backbone.splits
        if self.recipe.views.transform is not None or self.source.is_random:
            return None, "a transform of yours makes the views"
        if self.on_gpu or self.recipe.data.streaming or not (has_trunk or self.teacher):
            return None, "fresh views cost little more here"
        if (size := min(8, round(_POOLED_VIEWS / len(self.source)))) < 3:
            return None, "few views of so many images would be seen twice"
        size = max(size, self.recipe.views.global_count)
        return size, "frozen layers then run once for each of an image's views"

    @property
    def proportions(self) -> float:
        """The typical image's width over its height, or 1 where the views are to be square."""
        views = self.recipe.views
        if views.quarter_turn or views.transform or self.recipe.data.framing == "centre":
            return 1
        ratio = median_low([width / height for height, width in self.survey.sizes] or [1])
        if 1 / _NEARLY_SQUARE <= ratio <= _NEARLY_SQUARE:
            return 1
        return min(max(ratio, 1 / _LONGEST), _LONGEST)

    @property
    def on_gpu(self) -> bool:
        return self.processes.device.type != "cpu"

    @property
    def device(self) -> str:
        return "a GPU" if self.on_gpu else "a CPU"

    @property
    def budget(self) -> _Budget:
        if self.on_gpu:
            return _ON_GPU
        return _ON_CPU if self.teacher is None else _DISTILLING_ON_CPU

    @cached_property
    def survey(self) -> Survey:
        return Survey.of(self.source)

    @cached_property
    def teacher(self) -> Encoder | None:
        weights = self.recipe.teacher.weights
        return None if weights is None else load_backbone(weights)

    @cached_property
    def backbone(self) -> Backbone:
        config = self.recipe.backbone
        if config.weights is not None:
            return self.recipe.starting_weights(None).backbone
        spec = BackboneSpec(backbone=config, position=self.recipe.position, image_size=(224, 224))
        return build_backbone(spec)
