"""Orders unlabelled images by how much their labels would add."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mte.evaluation.knn import nearest_neighbours


def most_useful(
    features: Tensor, labelled: Tensor, probabilities: Tensor | None, count: int
) -> list[int]:
    """Up to `count` rows of `features`, of which any start is a good batch.

    Each in turn is the image that brings the others closest to a labelled one, which is greedy
    facility location. With a classifier's `probabilities`, images count as much as they are in
    doubt. It takes memory for the cosines of all pairs.
    """
    if not len(features):
        return []
    centre = features.mean(0)
    points = F.normalize(features - centre, dim=1)
    cosines, weights = points @ points.T, torch.ones(len(points))
    closest = -weights  # each image's cosine with the nearest that has, or will have, a label
    if len(labelled):
        closest = nearest_neighbours(labelled - centre, points, 1, points.device)[0][:, 0]
    if probabilities is not None:
        first, second = probabilities.topk(2).values.T
        weights = 1 - (first - second) + 1e-3
    gains, chosen = (cosines - closest).clamp_min_(0) @ weights, []
    for _ in range(min(count, len(points))):
        chosen.append(best := int(gains.argmax()))
        near = cosines[best] > closest
        taken = cosines[near].clamp_max_(cosines[best, near, None]).sub_(closest[near, None])
        gains -= weights[near] @ taken.clamp_min_(0)
        gains[best], closest = -torch.inf, torch.maximum(closest, cosines[best])
    return chosen
