"""A grid of linear classifiers that all learn from the same batches of frozen features."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import cos, pi, sqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from mte.core.collectives import sum_over_processes
from mte.core.randomness import derive_seed
from mte.evaluation.heads import Head
from mte.evaluation.whitening import Whitener

MOMENTUM = 0.9
RATE_BATCH_SIZE = 256  # rates are stated for this batch, and scale with it
_BLOCK = 1024


@dataclass(frozen=True)
class Trial:
    features: str  # the name of its columns
    rate: float
    score: float  # on held-out data, in per cent
    loss: float


class ProbeGrid:
    """One softmax classifier for each pair of a run of columns and a rate.

    All rates of a run are one matrix, so a step is two products for each run. The gradient is
    written out, which lets the second product accumulate straight into the momentum.
    """

    def __init__(
        self,
        columns: Mapping[str, slice],
        rates: Sequence[float],
        class_count: int,
        whitener: Whitener,
    ) -> None:
        self.columns, self.rates, self.whitener = dict(columns), list(rates), whitener
        self.class_count = class_count
        device = whitener.mean.device
        # (rates · classes, columns + 1); the last column is the bias.
        self._weights = {
            name: torch.zeros(len(rates) * class_count, run.stop - run.start + 1, device=device)
            for name, run in columns.items()
        }

    def fit(
        self, batches: Iterable[tuple[Tensor, Tensor]], steps: int, *, shared: bool = False
    ) -> None:
        """SGD with momentum and a cosine schedule, on `steps` batches of (features, labels).

        `shared`: each process brings its own part of each batch.
        """
        velocities = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        device = self.whitener.mean.device
        rates = torch.tensor(self.rates, device=device).repeat_interleave(self.class_count)[:, None]
        for step, (features, labels) in zip(range(steps), batches, strict=True):
            features, labels = self.whitener(features), labels.to(device)
            images = torch.arange(len(labels), device=device)
            # The mean loss's 1 / batch cancels against the rate's scaling with the batch.
            scale = (1 + cos(pi * step / steps)) / 2 / RATE_BATCH_SIZE
            for name, weight in self._weights.items():
                inputs = self._inputs(name, features)
                errors = _flush(self._logits(name, inputs).softmax(1))
                errors[:, labels, images] -= 1
                velocity = velocities[name].addmm_(errors.flatten(0, 1), inputs, beta=MOMENTUM)
                if shared:
                    velocity = sum_over_processes(velocity)
                weight.addcmul_(velocity, rates, value=-scale)

    def assess(
        self, features: Tensor, labels: Tensor, score: Callable[[Tensor, Tensor], float]
    ) -> list[Trial]:
        """Every classifier's `score(predictions, labels)`, the winner first.

        Scores within a standard error of the best count as tied, since a small held-out set
        ranks them by chance. A tie goes to a rate inside the grid, and then to the lower loss.
        """
        trials = []
        for name in self.columns:
            predictions, losses = [], torch.zeros(len(self.rates))
            for block, truth in zip(features.split(_BLOCK), labels.split(_BLOCK), strict=True):
                logits = self._logits(name, self._inputs(name, self.whitener(block))).cpu()
                predictions.append(logits.argmax(1))
                losses -= logits.log_softmax(1)[:, truth, torch.arange(len(truth))].sum(1)
            losses = (losses / len(labels)).nan_to_num(torch.inf)
            for rate, predicted, loss in zip(
                self.rates, torch.cat(predictions, 1), losses.tolist(), strict=True
            ):
                trials.append(Trial(name, rate, score(predicted, labels), loss))
        best = max(trial.score for trial in trials)
        tied = best - sqrt(best * (100 - best) / len(labels))
        return sorted(trials, key=lambda t: (-min(t.score, tied), self.at_edge(t), t.loss))

    def at_edge(self, trial: Trial) -> bool:
        return len(self.rates) > 1 and trial.rate in (min(self.rates), max(self.rates))

    def head(self, trial: Trial) -> Head:
        """That classifier on the CPU, with the whitener folded in."""
        stacked = self._weights[trial.features].unflatten(0, (len(self.rates), -1))
        own = stacked[self.rates.index(trial.rate)]
        weight, bias = self.whitener.fold(own[:, :-1], own[:, -1], self.columns[trial.features])
        return Head(trial.features, weight.cpu(), bias.cpu())

    def _inputs(self, name: str, features: Tensor) -> Tensor:
        return F.pad(features[:, self.columns[name]], (0, 1), value=1.0)

    def _logits(self, name: str, inputs: Tensor) -> Tensor:
        """(rates, classes, batch)."""
        return (self._weights[name] @ inputs.T).unflatten(0, (len(self.rates), -1))


def _flush(probabilities: Tensor) -> Tensor:
    """Zero what is negligible: on a CPU, denormal numbers slow a product a hundredfold."""
    return F.threshold(probabilities, 1e-12, 0.0, inplace=True)


def cached_batches(
    features: Tensor, labels: Tensor, rows: Tensor, batch_size: int, steps: int, seed: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """`steps` batches from endless shuffled passes over `rows`."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "probe"))
    waiting = rows[:0]
    for _ in range(steps):
        while len(waiting) < batch_size:
            waiting = torch.cat([waiting, rows[torch.randperm(len(rows), generator=generator)]])
        chosen, waiting = waiting[:batch_size], waiting[batch_size:]
        yield features[chosen], labels[chosen]
