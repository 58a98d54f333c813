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
    """The factor on the logits at which the mean top probability is the accuracy.

    The accuracy counts one more right and one more wrong answer, so thirty right ones give 0.97
    and not certainty. Unlike the likelihood, it is not swayed by a few wrong labels.
    """
    accuracy = (int((logits.argmax(1) == labels).sum()) + 1) / (len(labels) + 2)
    if not (unit := spread(logits)):
        return 1.0
    low, high = (bound / unit for bound in _SPREADS)
    for _ in range(24):
        middle = (low * high) ** 0.5
        is_too_sure = (logits * middle).softmax(1).amax(1).mean() > accuracy
        low, high = (low, middle) if is_too_sure else (middle, high)
    return middle


def spread(logits: Tensor) -> float:
    """The root mean square of the logits about each image's own mean."""
    return float(torch.var(logits, 1, correction=0).mean().sqrt())
