"""Batch statistics over all processes. Unlike `nn.SyncBatchNorm`, this also runs on a CPU."""

import torch
from torch import Tensor

from mte.core.collectives import mean_over_processes


def synchronised_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise (batch, channels, ...), equally shaped on every process, in at least float32.

    Returns the result, and the mean and biased variance per channel.
    """
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = [0, *range(2, x.ndim)]
    mean = mean_over_processes(wide.mean(axes, keepdim=True))
    centred = wide - mean
    # A second pass, because E[x²] − E[x]² cancels badly when the mean is large.
    variance = mean_over_processes(centred.square().mean(axes, keepdim=True))
    scale = torch.rsqrt(variance + eps)
    y = centred * (scale if weight is None else scale * weight.view_as(scale))
    if bias is not None:
        y = y + bias.view_as(scale)
    return y.to(x.dtype), mean.flatten(), variance.flatten()
