"""Finds the flips and turns that change neither the look of a set nor that of any class."""

import numpy as np
import torch
from torch import Tensor

from mte.data.sources import Source
from mte.data.sources.base import spread
from mte.data.sources.labelling import Indices
from mte.evaluation.features import ReadingConfig, extract_features
from mte.models.encoder import Encoder
from mte.workflows.pretrain.choices import say_chosen

_IMAGES = 96  # of those with a label, and of the others
_FEWEST = 16
_TOLD = 0.85  # chance is 0.5
# With both flips, a mirror in the diagonal gives the quarter turns.
_MIRRORS = {
    "views.flip": ("its mirror image", lambda x: x.flip(-1)),
    "views.vertical_flip": ("itself upside down", lambda x: x.flip(-2)),
    "views.quarter_turn": ("itself on its side", lambda x: x.mT),
}
KEYS = tuple(_MIRRORS)


def harmless_turns(
    encoder: Encoder, images: Source, labels: Indices, keys: list[str], config: ReadingConfig
) -> dict[str, float]:
    """A probability for each of `keys`. `labels` is negative for an image that has none."""
    sides = np.flatnonzero(labels >= 0), np.flatnonzero(labels < 0)
    places = np.concatenate([side[spread(len(side), _IMAGES)] for side in sides])
    if not keys or len(places) < _FEWEST:
        return {}

    def changes(x: Tensor) -> Tensor:
        plain = encoder(x)
        return torch.cat([plain - encoder(_MIRRORS[key][1](x)) for key in keys], 1)

    rows = extract_features(encoder.eval(), images.subset(places), config, changes)
    classes, chosen = torch.from_numpy(labels[places][rows.indices]), {}
    for key, change in zip(keys, rows.values.chunk(len(keys), 1), strict=True):
        told = share_told(change, classes)
        chosen[key] = 0.5 if told < _TOLD else 0
        reason = f"an image is told from {_MIRRORS[key][0]} {told:.0%} of the time"
        say_chosen(key, chosen[key], reason)
    return chosen


def share_told(change: Tensor, classes: Tensor) -> float:
    """How often the others predict which way a mirror moves an image's features, (images, dim).

    It is the highest of the shares over all images, within classes, and within any large class:
    arrows that point left and right make a symmetric set, and must not be flipped.
    """
    change = torch.nn.functional.normalize(change.double(), dim=1)
    kernel, ridge = change @ change.T, torch.eye(len(change))

    def right(kernel: Tensor) -> Tensor:
        inverse = torch.linalg.inv(kernel + ridge)  # leave-one-out ridge regression on ones
        return (1 - inverse.sum(1) / inverse.diagonal() > 1e-9).double()

    within = right(kernel * (classes[:, None] == classes))
    parts = [classes >= 0, *(classes == each for each in classes[classes >= 0].unique())]
    shares = [within[part].mean() for part in parts if part.sum() >= _FEWEST]
    return float(max([right(kernel).mean(), *shares]))
