"""Trains the grid of linear heads, and chooses one on held-out training data."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from mte.core.collectives import process_index
from mte.core.config import CommaSeparated, Config
from mte.evaluation.grid import ProbeGrid, Trial, cached_batches
from mte.evaluation.heads import Head
from mte.evaluation.subsets import hold_out
from mte.evaluation.task import EvaluationConfig
from mte.evaluation.whitening import Whitener

logger = logging.getLogger(__name__)

RATES = (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 0.1)
_EPOCHS = 10
# Ten epochs of a small set are too few steps to converge.
_FEWEST_STEPS, _MOST_EPOCHS = 500, 100


class ProbeLength(Config):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt = 256  # over all processes; at most the data's size

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give train.steps or train.epochs, not both.")
        return self

    def total_steps(self, steps_per_epoch: float) -> int:
        if self.steps is not None:
            return self.steps
        if self.epochs is not None:
            return max(1, round(self.epochs * steps_per_epoch))
        fewest = min(_FEWEST_STEPS, _MOST_EPOCHS * steps_per_epoch)
        return round(max(_EPOCHS * steps_per_epoch, fewest))


class ProbeConfig(EvaluationConfig):
    train: ProbeLength = ProbeLength()
    rates: Annotated[tuple[PositiveFloat, ...], CommaSeparated, Field(min_length=1)] = RATES
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1


@dataclass(frozen=True)
class Probe:
    head: Head
    details: dict[str, Any]
    candidate: Head  # the same choice, trained without the held-out samples


def split_training(
    labels: NDArray, config: ProbeConfig, groups: NDArray | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The places that train the grid, and those that choose from it."""
    kept, held = hold_out(labels, config.held_out, config.seed, groups)
    if not len(held):
        _warn("No training image can be held out, so the probe is chosen on those it learnt from.")
    return kept, held if len(held) else kept


def fit_cached(
    features: Tensor,  # (samples, width)
    labels: Tensor,
    split: tuple[Tensor, Tensor],  # the rows that train the grid, and those that choose
    columns: Mapping[str, slice],
    class_count: int,
    config: ProbeConfig,
    *,
    score: Callable[[Tensor, Tensor], float],
    device: torch.device,
    warn: bool = True,
) -> Probe:
    """Choose on the held-out rows, then train the winner again on all rows."""
    dim = min(run.stop - run.start for run in columns.values())
    whitener = Whitener.fit(features, dim, device)
    kept, held = split
    grid = ProbeGrid(columns, config.rates, class_count, whitener)
    train_cached(grid, features, labels, kept, config)
    winner, details = choose(grid, features[held], labels[held], score, warn)
    run = {winner.features: columns[winner.features]}
    final = ProbeGrid(run, (winner.rate,), class_count, whitener)
    train_cached(final, features, labels, torch.arange(len(labels)), config)
    return Probe(final.head(winner), details, grid.head(winner))


def train_cached(
    grid: ProbeGrid, features: Tensor, labels: Tensor, rows: Tensor, config: ProbeConfig
) -> None:
    size = min(config.train.batch_size, len(rows))
    steps = config.train.total_steps(len(rows) / size)
    grid.fit(cached_batches(features, labels, rows, size, steps, config.seed), steps)


def choose(
    grid: ProbeGrid,
    features: Tensor,
    labels: Tensor,
    score: Callable[[Tensor, Tensor], float],
    warn: bool = True,
) -> tuple[Trial, dict[str, Any]]:
    """The best classifier on these held-out samples, and an account of the choice."""
    trials = grid.assess(features, labels, score)
    winner = trials[0]
    if warn and grid.at_edge(winner):
        factor = 2 if winner.rate == max(grid.rates) else 0.5
        further = ",".join(f"{winner.rate * factor**power:g}" for power in range(-1, 5))
        _warn(
            f"The best rate, {winner.rate:g}, is at the edge of the grid, so a better one may lie "
            f"beyond it. Try rates={further}"
        )
    entries = [
        {key: value for key, value in asdict(each).items() if key != "loss"} for each in trials
    ]
    return winner, {"chosen": entries[0], "at_edge": grid.at_edge(winner), "grid": entries}


def _warn(message: str) -> None:
    if process_index() == 0:
        logger.warning(message)
