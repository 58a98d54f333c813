"""Makes a classifier's probabilities as high as its answers are right, by one temperature."""

from dataclasses import replace

import torch
from torch import Tensor

from mte.evaluation.heads import Head

HeldOut = tuple[Tensor, Tensor]  # logits, (images, classes), and labels that they never saw
_SPREADS = 0.05, 100.0  # the least and the most that calibrated logits may have


def calibrated(head: Head, held_out: HeldOut) -> Head:
    """It names the same classes. The temperature is folded in, so every export has it."""
    factor = sharpening(*held_out)
    return replace(head, weight=head.weight * factor, bias=head.bias * factor)


def sharpening(logits: Tensor, labels: Tensor) -> float:
    """The factor on the logits under which the labels are likeliest.

    The labels are smoothed by 1 / (images + 2), as if one more had been drawn at random. A few
    answers that are all right would otherwise mean certainty.
    """
    known = labels < logits.shape[1]  # a head need not have a row for every class
    logits, labels = logits[known].double(), labels[known]
    if not len(labels) or not (unit := spread(logits)):
        return 1.0
    low, high = (bound / unit for bound in _SPREADS)
    wanted = logits.gather(1, labels[:, None]).mean().lerp(logits.mean(), 1 / (len(labels) + 2))
    for _ in range(24):  # the loss is convex, and its slope is the expected logit less `wanted`
        middle = (low * high) ** 0.5
        is_too_sure = ((logits * middle).softmax(1) * logits).sum(1).mean() > wanted
        low, high = (low, middle) if is_too_sure else (middle, high)
    return middle


def spread(logits: Tensor) -> float:
    """The root mean square of the logits about each image's own mean."""
    return float(torch.var(logits, 1, correction=0).mean().sqrt())
