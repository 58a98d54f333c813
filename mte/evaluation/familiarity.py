"""Tells an image that is unlike those of training, by the distance to the nearest of them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.data.sources import Source
from mte.evaluation.duplicates import Contents, duplicate_sets
from mte.evaluation.features import ReadingConfig, extract_features
from mte.evaluation.heads import Classifier, ProbeFeatures
from mte.evaluation.subsets import Indices, stratified
from mte.models.encoder import Encoder
from mte.models.fitting import PIXELS

_EXAMPLES, _IMAGES_TO_READ = 512, 1024
_FAMILIAR_SHARE = 0.98
_ROUNDING = 1e-5


class Reference(nn.Module):
    """Maps `ProbeFeatures` to cosine distances. An image beyond the `limit` is unfamiliar."""

    examples: Tensor  # (examples, width), of length 1
    limit: Tensor  # ()

    def __init__(self, examples: Tensor, limit: Tensor) -> None:
        super().__init__()
        self.register_buffer("examples", examples)
        self.register_buffer("limit", limit)

    def forward(self, features: Tensor) -> Tensor:
        return 1 - F.linear(F.normalize(features, dim=1), self.examples).amax(1)


class Flagging(nn.Module):
    """Maps normalised images to logits, and to whether each is unfamiliar."""

    def __init__(self, classifier: Classifier, reference: Reference) -> None:
        super().__init__()
        self.classifier, self.reference = classifier, reference

    def distances(self, images: Tensor) -> Tensor:
        return self.reference(self.classifier.features(images))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.classifier.features(images)
        return self.classifier.logits(features), self.reference(features) > self.reference.limit


def read_reference(encoder: Encoder, images: Source, config: ReadingConfig) -> Reference | None:
    """From a sample of the training images. All processes call it."""
    if encoder.name == PIXELS:  # its features would be the images themselves
        return None
    assert images.labels is not None
    contents = Contents(images.subset(stratified(images.labels, _IMAGES_TO_READ, seed=0)))
    model = ProbeFeatures(encoder.backbone)
    rows = extract_features(encoder, contents.source, config, model, contents)
    contents = contents.subset(rows.indices)
    firsts = np.unique(duplicate_sets(contents.signatures(), contents.pixels))
    readable = contents.source
    assert readable.labels is not None
    groups = None if readable.groups is None else readable.groups[firsts]
    return reference_of(rows.values[firsts], readable.labels[firsts], groups)


def reference_of(features: Tensor, labels: Indices, groups: Indices | None) -> Reference | None:
    """Of images without copies. A label or a group may be -1, for none.

    The limit is set as if each image were new: neither it nor its group counts as an example.
    """
    if len(features) < 2:
        return None
    units = np.arange(len(features))
    if groups is not None:
        units = np.where(groups < 0, -1 - units, groups)
    chosen, features = stratified(labels, _EXAMPLES, seed=0), F.normalize(features, dim=1)
    if len(set(units[chosen])) < 2:
        units = np.arange(len(features))
    own = torch.from_numpy(units[:, None] == units[chosen])
    distances = 1 - (features @ features[chosen].T).masked_fill_(own, -1).amax(1)
    rank = min(len(units), math.ceil(_FAMILIAR_SHARE * (len(units) + 1)))
    return Reference(features[chosen], distances.kthvalue(rank).values + _ROUNDING)
