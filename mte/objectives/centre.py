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
        self._seen: list[Tensor] = []

    def probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        return ((logits - self.value) / temperature).softmax(-1)

    def observe(self, mean_logits: Tensor) -> None:
        """Note one pass's mean. The centre itself stays put until `commit`."""
        self._seen.append(mean_logits.to(self.value.dtype))

    def commit(self, keep: Tensor) -> None:
        if not self._seen:  # iBOT's patch centre, beside a target that patches do not use
            return
        mean = mean_over_processes(torch.stack(self._seen).mean(0))
        self._seen.clear()
        self.value.copy_(torch.where(keep, mean.lerp(self.value, self.momentum), self.value))
