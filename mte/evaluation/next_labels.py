"""Orders unlabelled images by how much their labels would add."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mte.evaluation.knn import nearest_neighbours


def most_useful(features: Tensor, labelled: Tensor, count: int) -> list[int]:
    """Up to `count` rows of `features`, of which any start is a good batch.

    Each in turn is the image that brings the others closest to a labelled one, which is greedy
    facility location. It takes memory for the cosines of all pairs.

    A classifier's doubts have no say: these labels will also score and calibrate the next one,
    and on the most doubtful images its score came out 20 points too low.
    """
    if not len(features):
        return []
    centre = features.mean(0)
    points = F.normalize(features - centre, dim=1)
    cosines = points @ points.T
    closest = -torch.ones(len(points))  # the cosine with the nearest that has, or gets, a label
    if len(labelled):
        closest = nearest_neighbours(labelled - centre, points, 1, points.device)[0][:, 0]
    gains, chosen = (cosines - closest).clamp_min_(0).sum(1), []
    for _ in range(min(count, len(points))):
        chosen.append(best := int(gains.argmax()))
        near = cosines[best] > closest
        taken = cosines[near].clamp_max_(cosines[best, near, None]).sub_(closest[near, None])
        gains -= taken.clamp_min_(0).sum(0)
        gains[best], closest = -torch.inf, torch.maximum(closest, cosines[best])
    return chosen
