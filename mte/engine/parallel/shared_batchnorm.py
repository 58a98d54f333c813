"""Makes a network's BatchNorm layers take their statistics over all processes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mte.core.batchnorm import synchronised_batch_norm
from mte.core.collectives import process_count
from mte.core.errors import UserError

_KNOWN = (_BatchNorm.forward, nn.SyncBatchNorm.forward, BatchNormAct2d.forward)


@contextmanager
def shared_batch_norm(networks: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """The layers stay in place under their own names and types; only their `forward` changes."""
    layers = {m for network in networks for m in network.modules() if isinstance(m, _BatchNorm)}
    if process_count() == 1:
        layers.clear()
    if unknown := {type(m).__name__ for m in layers if type(m).forward not in _KNOWN}:
        raise UserError(
            f"The BatchNorm layer {min(unknown)} has a forward of its own, which cannot be "
            "synchronised across processes. Use torch's or timm's BatchNorm, or one process."
        )
    for layer in layers:
        # torch's own is fused, but only for CUDA. It shares the layer's weights and statistics.
        fused = nn.SyncBatchNorm.convert_sync_batchnorm(layer) if device.type == "cuda" else None
        vars(layer)["forward"] = partial(_forward, layer, fused)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _forward(layer: _BatchNorm, fused: nn.Module | None, x: Tensor) -> Tensor:
    if not layer.training and layer.running_mean is not None:
        return type(layer).forward(layer, x)
    if fused is not None and not torch.compiler.is_compiling():  # it reads counts on the host
        fused.training = True
        y = fused(x)
    else:
        y, mean, variance = synchronised_batch_norm(x, layer.weight, layer.bias, layer.eps)
        if layer.training and layer.track_running_stats:
            _track(layer, mean, variance, count=x.numel() // x.shape[1] * process_count())
    return layer.act(layer.drop(y)) if isinstance(layer, BatchNormAct2d) else y


@torch.no_grad()
def _track(layer: _BatchNorm, mean: Tensor, variance: Tensor, count: int) -> None:
    assert layer.running_mean is not None
    assert layer.running_var is not None
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked.add_(1)
    weight = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean, weight)
    layer.running_var.lerp_(variance * (count / (count - 1)), weight)
