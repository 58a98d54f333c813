"""Zero-padded depthwise convolutions over patch tokens. The padding is what tells position."""

from collections.abc import Callable

from torch import Tensor, nn

from mte.core.backbone import Size


def depthwise(dim: int, kernel: Size) -> nn.Conv2d:
    return nn.Conv2d(dim, dim, kernel, padding=(kernel[0] // 2, kernel[1] // 2), groups=dim)


def on_grid(network: Callable[[Tensor], Tensor], grid: Size, patches: Tensor) -> Tensor:
    """Run a network of maps on (batch, patches, dim), which is already channels-last."""
    maps = network(patches.contiguous().unflatten(1, grid).permute(0, 3, 1, 2))
    return maps.permute(0, 2, 3, 1).flatten(1, 2)
