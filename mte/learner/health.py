"""Tells a collapsed run from a healthy one without labels. The loss misleads both ways."""

import logging
from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from mte.core.collectives import gather, process_count, process_index

logger = logging.getLogger(__name__)

_MOST_IMAGES = 1024


def feature_health(features: Tensor) -> dict[str, float]:
    """Spread and RankMe of (batch, dim) features, over all processes."""
    sample = gather(features[: max(1, _MOST_IMAGES // process_count())].float()).cpu().double()
    if len(sample) < 2 or not sample.isfinite().all():
        return {}
    unit = F.normalize(sample, dim=-1)
    gram = sample @ sample.T if len(sample) < sample.shape[1] else sample.T @ sample
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    shares = F.normalize(singular_values, p=1, dim=0)
    return {
        "feature_spread": unit.var(0).sum().sqrt().item(),  # 0 if constant, 1 if spread evenly
        "rankme": torch.special.entr(shares).sum().exp().item(),
    }


def feature_symptoms(health: dict[str, float]) -> dict[str, str]:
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
