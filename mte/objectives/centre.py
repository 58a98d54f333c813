"""The running mean of a teacher's outputs, which keeps one prototype from winning every image."""

import torch
from torch import Tensor, nn

from mte.core.collectives import mean_over_processes


class Centre(nn.Module):
    value: Tensor  # (prototypes,)

    def __init__(self, prototypes: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("value", torch.zeros(prototypes))

    def probabilities(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return ((logits - self.value) / temperature).softmax(-1)

    def move(self, keep: Tensor, means: Tensor | None) -> None:
        """Towards a step's `means`, (passes, prototypes), if it observed any."""
        if means is not None:
            mean = mean_over_processes(means.to(self.value.dtype).mean(0))
            self.value.copy_(torch.where(keep, mean.lerp(self.value, self.momentum), self.value))
