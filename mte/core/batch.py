"""What the data hands to the loop, and how a global batch is divided."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class BatchSplit:
    """A global batch as `accumulation` passes of `per_device` images on each of `processes`."""

    per_device: int
    processes: int = 1
    accumulation: int = 1

    @property
    def size(self) -> int:
        return self.per_device * self.processes * self.accumulation

    def places(self, process: int, accumulation_index: int) -> range:
        """Places in the global batch. Gathering pass after pass restores the global order."""
        start = (accumulation_index * self.processes + process) * self.per_device
        return range(start, start + self.per_device)


@dataclass(frozen=True)
class Batch:
    """One pass's normalised float32 views, on the training device."""

    global_views: Tensor  # (views, batch, channels, height, width)
    local_views: Tensor | None  # the same, at the smaller size
    labels: Tensor | None  # (batch,) class indices, or (batch, classes) weights after mixing
    step: int  # optimiser steps before this one
    places: range  # of these images in the global batch
    view_ids: NDArray[np.int64] | None = None  # (global views, batch), within `views.pool`
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # the objective's `pass_inputs`


def upload(values: Any, device: torch.device) -> Tensor:
    """As a bool, int64 or float32 tensor on `device`, without making the host wait for it."""
    array = np.asarray(values)
    kind = {"b": np.bool_, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float32)
    tensor = torch.from_numpy(array.astype(kind, order="C"))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
