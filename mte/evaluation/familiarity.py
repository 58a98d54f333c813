"""Tells an image that is unlike those of training, by how unusual its features are."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.data.sources import Source
from mte.evaluation.duplicates import Contents, duplicate_sets
from mte.evaluation.features import ReadingConfig, extract_features
from mte.evaluation.heads import Classifier, ProbeFeatures
from mte.evaluation.subsets import FOLDS, Indices, stratified
from mte.models.encoder import Encoder
from mte.models.fitting import PIXELS

_IMAGES_TO_READ, _FAMILIAR_SHARE = 1024, 0.95
_RIDGE = 0.15  # of the mean variance, with as many images as columns
_SHORT_TAIL, _MOST_MARGIN = 1.35, 1.35


class Reference(nn.Module):
    """Maps `ProbeFeatures` to Mahalanobis distances, of which those above 1 are unfamiliar.

    It reads only their earliest token. Training on labels draws every image, however strange,
    towards some class in the last blocks.
    """

    centre: Tensor  # (dim,)
    mixing: Tensor  # (dim, dim)

    def __init__(self, centre: Tensor, mixing: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("mixing", mixing)

    def forward(self, features: Tensor) -> Tensor:
        token = F.normalize(features[:, : len(self.centre)], dim=1)
        return ((token - self.centre) @ self.mixing).square().sum(1).sqrt()


class Flagging(nn.Module):
    """Maps normalised images to logits, and to whether each is unfamiliar."""

    def __init__(self, classifier: Classifier, reference: Reference) -> None:
        super().__init__()
        self.classifier, self.reference = classifier, reference

    def distances(self, images: Tensor) -> Tensor:
        return self.reference(self.classifier.features(images))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.classifier.features(images)
        return self.classifier.logits(features), self.reference(features) > 1


def read_reference(encoder: Encoder, images: Source, config: ReadingConfig) -> Reference | None:
    """From a sample of the training images. All processes call it."""
    if encoder.name == PIXELS:  # too wide, and it would give the images away
        return None
    assert images.labels is not None
    contents = Contents(images.subset(stratified(images.labels, _IMAGES_TO_READ, seed=0)))
    model = ProbeFeatures(encoder.backbone)
    rows = extract_features(encoder, contents.source, config, model, contents)
    contents = contents.subset(rows.indices)
    firsts = np.unique(duplicate_sets(contents.signatures(), contents.pixels))
    groups = contents.source.subset(firsts).groups
    return reference_of(rows.values[firsts], encoder.backbone.dim, groups)


def reference_of(features: Tensor, dim: int, groups: Indices | None) -> Reference | None:
    """Of images without copies, whose tokens have `dim` columns. A group may be -1, for none.

    The limit is cross-validated, so that it holds for new images, and for new groups.
    """
    if (count := len(features)) < 2:
        return None
    units = np.arange(count)
    if groups is not None and len(set(groups)) > 1:
        units = np.unique(np.where(groups < 0, -1 - units, groups), return_inverse=True)[1]
    tokens = F.normalize(features[:, :dim].double(), dim=1)
    identity = torch.eye(dim, dtype=tokens.dtype)
    ridge = identity * (_RIDGE * dim / count * tokens.var(0).mean() + 1e-10)

    def fitted(rows: Tensor) -> Reference:
        root = torch.linalg.cholesky(rows.T.cov(correction=0) + ridge, upper=True)
        return Reference(rows.mean(0), torch.linalg.solve_triangular(root, identity, upper=True))

    folds = torch.from_numpy(units % FOLDS)
    distances = torch.cat([fitted(tokens[folds != f])(tokens[folds == f]) for f in folds.unique()])
    limit = distances.kthvalue(min(count, math.ceil(_FAMILIAR_SHARE * (count + 1)))).values
    # A long tail shows images of unlike sources, named or not, and the next may lie further out.
    limit *= (limit / distances.median().clamp_min(1e-6) / _SHORT_TAIL).clamp(1, _MOST_MARGIN)
    whole = fitted(tokens)
    return Reference(whole.centre, (whole.mixing / limit.clamp_min(1)).contiguous()).float()
