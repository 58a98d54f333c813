"""The per-channel cross-correlation that all adaptively pooled tokens share."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from mte.core.backbone import Size


def cross_correlation(z: Tensor, u: Tensor, grid: Size, kernel_size: int) -> Tensor:
    """R[δ] = (1/N) Σₙ zₙ ⊙ uₙ₊δ with u zero-padded: (N, batch, dim) twice → (k², batch, dim).

    By the correlation theorem, with each Fourier transform as one matrix product: at these sizes
    that is quicker than an FFT, and runs in any precision.
    """
    # Compiled, they are made in two small kernels, which a CUDA graph can replay.
    matrices = _fourier_matrices if torch.compiler.is_compiling() else _kept_fourier_matrices
    transform, (from_even, from_odd) = matrices(grid, kernel_size, z.device, z.dtype)
    z_cos, z_sin, u_cos, u_sin = (waves @ x.flatten(1) for x in (z, u) for waves in transform)
    even = torch.addcmul(z_cos * u_cos, z_sin, u_sin)
    odd = torch.addcmul(z_cos * u_sin, z_sin, u_cos, value=-1)
    return torch.addmm(from_even @ even, from_odd, odd).unflatten(1, z.shape[1:])


def _fourier_matrices(
    grid: Size, kernel_size: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """(2, frequencies, N), and (2, k², frequencies)."""
    radius, patches = kernel_size // 2, grid[0] * grid[1]
    # With this period, nothing wraps round into an offset that the kernel reads.
    period_y, period_x = grid[0] + radius, grid[1] + radius
    # Real inputs have a symmetric spectrum: keep half, and count mirrored frequencies twice.
    down, across = _points((period_y, period_x // 2 + 1), device)[..., None]
    counted = torch.where(2 * across % period_x == 0, 1, 2)

    def waves(points: Tensor) -> Tensor:
        angles = 2 * math.pi * (down * points[0] / period_y + across * points[1] / period_x)
        return torch.stack([angles.cos(), angles.sin()])

    transform = waves(_points(grid, device)) / math.sqrt(patches)
    offsets = _points((kernel_size, kernel_size), device) - radius
    inverse = waves(offsets) * counted / (period_y * period_x)
    return transform.to(dtype), inverse.mT.contiguous().to(dtype)


# A kept inference tensor could not be used in training later.
_kept_fourier_matrices = lru_cache(maxsize=16)(torch.inference_mode(False)(_fourier_matrices))


def _points(grid: Size, device: torch.device) -> Tensor:
    """(2, rows * columns): each cell's row and column."""
    cells = torch.arange(grid[0] * grid[1], device=device)
    return torch.stack([cells // grid[1], cells % grid[1]]).double()
