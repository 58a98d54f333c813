"""Tells a collapsed run from a healthy one without labels. The loss misleads both ways."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mte.core.collectives import gather, process_count, process_index
from mte.core.learner import Figures

logger = logging.getLogger(__name__)

_MOST_IMAGES = 1024


def feature_health(features: Tensor) -> Figures:
    """Spread and RankMe of (batch, dim) features, over all processes."""
    sample = gather(features[: max(1, _MOST_IMAGES // process_count())].float())
    if len(sample) < 2 or not sample.isfinite().all():
        return Figures()
    # 0 if the features are constant, and 1 if they are spread evenly.
    spread = F.normalize(sample, dim=-1).var(0).sum().sqrt().item()
    return Figures(feature_spread=spread, rankme=partial(_rankme, sample.cpu().numpy().copy()))


def _rankme(features: NDArray[np.float32]) -> float:
    wide = features.astype(np.float64)
    gram = wide @ wide.T if len(wide) < wide.shape[1] else wide.T @ wide
    eigenvalues = np.linalg.eigvalsh(gram)
    singular_values = np.sqrt(eigenvalues[eigenvalues > 0])
    shares = singular_values / singular_values.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def feature_symptoms(health: Mapping[str, float]) -> dict[str, str]:
    if health.get("feature_spread", 1) < 0.01:
        return {
            "constant embedding": "Every image gets nearly the same features. Lower optimizer.lr "
            "or raise teacher.momentum, and check the views with `mte inspect`."
        }
    return {}


class CollapseWatch:
    """Warns once for each kind of collapse that lasts. Healthy runs pass near some early on."""

    patience = 3  # logged steps in a row
    grace_share, grace_steps = 0.2, 5000  # whichever ends first

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._reported: set[str] = set()

    def observe(self, symptoms: dict[str, str], step: int, progress: float) -> None:
        self._streaks = Counter({kind: self._streaks[kind] + 1 for kind in symptoms})
        if process_index() > 0 or (progress < self.grace_share and step < self.grace_steps):
            return
        for kind, advice in symptoms.items():
            if self._streaks[kind] >= self.patience and kind not in self._reported:
                self._reported.add(kind)
                logger.warning("Collapse by step %d: %s. %s", step, kind, advice)
