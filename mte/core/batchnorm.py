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
    own_variance, own_mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
    # One collective, in float64 because E[x²] − E[x]² cancels badly when the mean is large.
    own_mean = own_mean.double()
    first, second = mean_over_processes(torch.stack([own_mean, own_variance + own_mean.square()]))
    mean, variance = first.to(wide.dtype), (second - first.square()).clamp(min=0).to(wide.dtype)
    scale = torch.rsqrt(variance + eps)
    y = (wide - mean) * (scale if weight is None else scale * weight.view_as(scale))
    if bias is not None:
        y = y + bias.view_as(scale)
    return y.to(x.dtype), mean.flatten(), variance.flatten()
