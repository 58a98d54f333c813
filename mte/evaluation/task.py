"""What every protocol is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor

from mte.core.backbone import Backbone
from mte.core.config import Config, Operational
from mte.core.preprocessing import Preprocessing
from mte.data.config import DataConfig
from mte.data.sources import Source
from mte.engine.config import Device
from mte.evaluation.features import Features, Model, extract_features
from mte.evaluation.heads import Head


class ReadingConfig(Config):
    """The keys of every command that runs a model over images."""

    data: DataConfig = DataConfig()
    device: Annotated[Device, Operational] = "auto"
    images_per_pass: Annotated[PositiveInt | None, Operational] = None  # null: by image size

    @field_validator("data")
    @classmethod
    def _no_training_keys(cls, data: DataConfig) -> DataConfig:
        if data.train is not None or data.val is not None:
            raise ValueError("name the images in the command, not as data.train or data.val.")
        if data.streaming:
            raise ValueError("only pretraining can stream. Drop data.streaming.")
        return data


class EvaluationConfig(ReadingConfig):
    seed: NonNegativeInt = 0
    label_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0


@dataclass(frozen=True)
class Subject:
    """A backbone on its device, and how images reach it."""

    backbone: Backbone
    preprocessing: Preprocessing
    device: torch.device

    def run(self, model: Model, source: Source, config: ReadingConfig) -> Features:
        """`model`, which is the backbone or is built on it, over all of `source`."""
        return extract_features(
            model,
            source,
            self.preprocessing,
            device=self.device,
            batch_size=config.images_per_pass,
            workers=config.data.workers,
        )

    def readable(self, source: Source, config: ReadingConfig) -> Features:
        """Decodes every image, only to learn which can be."""
        return self.run(lambda images: images[:, 0, 0, :1], source, config)


@dataclass(frozen=True)
class Outcome:
    """One model's answers on the test images that could be read."""

    answers: Tensor  # a row for each image, which the task scores
    indices: NDArray[np.int64]
    excluded: dict[str, dict[str, str]]  # for "train" and "test": the reason, by path
    n_train: int
    details: dict[str, Any] = field(default_factory=dict)
    head: Head | None = None


class Task(ABC):
    """Labelled training and test images, and how answers on the latter are scored."""

    metric: str  # the score that `interval` and `difference` refer to
    train: Source
    test: Source
    classes: tuple[str, ...]

    @abstractmethod
    def scores(self, answers: Tensor, indices: NDArray[np.int64]) -> dict[str, Any]: ...

    @abstractmethod
    def difference(
        self, answers: Tensor, baseline_answers: Tensor, indices: NDArray[np.int64]
    ) -> dict[str, Any]: ...

    @abstractmethod
    def table(self, answers: Tensor, indices: NDArray[np.int64]) -> dict[str, list[Any]]:
        """Columns that describe the answer for each test image."""

    def fingerprint(self) -> dict[str, str]:
        return {"--train": self.train.fingerprint, "--test": self.test.fingerprint}


def named_exclusions(source: Source, features: Features) -> dict[str, str]:
    return {source.name(place): reason for place, reason in features.excluded}
