"""Pairs each teacher view with every other student view."""

from collections.abc import Iterator

import torch
from torch import Tensor


def other_views(student: Tensor, teacher_views: int) -> Iterator[tuple[int, Tensor]]:
    """Each teacher view's index, with the student's (views − 1, batch, out) for the rest."""
    views = student.unbind()
    for index in range(teacher_views):
        yield index, torch.stack(views[:index] + views[index + 1 :])


def both_directions(losses: list[Tensor]) -> Tensor:
    """The sum of two directions' losses, at the same scale however many views there are."""
    return 2 * torch.stack(losses).mean()
