"""What every protocol is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt
from torch import Tensor

from mte.core.config import Operational
from mte.data.config import DataConfig
from mte.data.sources import Source
from mte.evaluation.calibration import HeldOut
from mte.evaluation.duplicates import Contents
from mte.evaluation.features import ReadingConfig, Rows
from mte.evaluation.heads import Head
from mte.evaluation.splits import Split, Tested
from mte.models.encoder import Encoder
from mte.models.seen import Seen


class EvaluationConfig(ReadingConfig):
    seed: NonNegativeInt = 0
    label_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    folds: Annotated[int, Field(ge=2)] | None = None  # without test images; null: five
    check_overlap: Annotated[bool, Operational] = True

    @property
    def augments(self) -> bool:
        """Whether training reads each image many times."""
        return False


@dataclass(frozen=True)
class Outcome:
    """One model's answers on the test images that could be read."""

    encoder: Encoder  # after fine-tuning, with the new weights
    answers: Tensor  # a row for each image, which the task scores
    indices: NDArray[np.int64]
    excluded: dict[str, dict[str, str]]  # for "train" and "test": the reason, by path
    n_train: int
    details: dict[str, Any] = field(default_factory=dict)
    head: Head | None = None  # not yet calibrated
    logits: Tensor | None = None  # with a head: (images, classes), from which the answers came
    held_out: HeldOut | None = None  # of training labels, by which to calibrate the head


class Task(ABC):
    """Labelled training and test images, and how answers on the latter are scored."""

    metric: str  # the score that `interval` and `difference` refer to
    split: Split
    classes: tuple[str, ...]
    seen = Seen()  # by any of the models, so that all are scored on the same images

    @property
    def train(self) -> Source:
        return self.split.train.source

    @property
    def test(self) -> Source:
        return self.split.test.source

    def fitting(self, data: DataConfig) -> DataConfig:
        """The keys by which a model is fitted to the images."""
        return data

    def noting(self, contents: Contents) -> Contents | None:
        """These contents, if a pass for features should note them."""
        learnt = contents is self.split.test and self.seen.learnt is not None
        return contents if self.split.check_overlap or learnt else None

    def tested(self, places: NDArray[np.int64]) -> Tested:
        return self.split.tested(places, self.seen)

    # Each of these takes the answers of the tested images.

    @abstractmethod
    def scores(self, answers: Tensor, tested: Tested) -> dict[str, Any]: ...

    @abstractmethod
    def difference(self, answers: Tensor, baseline: Tensor, tested: Tested) -> dict[str, Any]: ...

    @abstractmethod
    def table(self, answers: Tensor, tested: Tested) -> dict[str, list[Any]]:
        """Columns that describe the answer for each image."""

    def fingerprint(self) -> dict[str, str]:
        return {"--train": self.train.fingerprint, "--test": self.test.fingerprint}


def named_exclusions(source: Source, features: Rows) -> dict[str, str]:
    return {source.name(place): reason for place, reason in features.excluded}
