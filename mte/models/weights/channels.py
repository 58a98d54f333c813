"""Adapts the filters that read pixels to another number of channels."""

import torch
from torch import Tensor


def adapt_channels(filters: Tensor, channels: int) -> Tensor:
    """(out, old, h, w) to (out, channels, h, w), with the same response to a grey image.

    Channels are paired in rotation: filters that meet in one channel are summed, and a filter
    that serves several channels is shared out between them.
    """
    old = filters.shape[1]
    period = min(old, channels)
    pairs = (torch.arange(old)[:, None] % period == torch.arange(channels) % period).to(filters)
    return torch.einsum("oihw,ic->ochw", filters, pairs / pairs.sum(1, keepdim=True))
