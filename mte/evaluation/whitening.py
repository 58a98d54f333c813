"""Decorrelates cached features, so that one grid of rates converges on any backbone's.

Self-supervised features hold much of their class information in directions of low variance,
which plain SGD does not reach in any affordable number of steps.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLED_ROWS = 2**16
_WIDEST = 2048  # wider tokens, such as large images' pixels, are only standardised
_SHRINKAGE = 4
_SPREAD = 3  # of the whitened features, which puts the best rates within the published grid


@dataclass(frozen=True)
class Whitener:
    """An affine map that treats each token of the features on its own, so columns stay apart."""

    mean: Tensor  # (width,)
    scale: Tensor  # (width,)
    mixing: Tensor | None = None  # (tokens, dim, dim)

    @classmethod
    def identity(cls, width: int, device: torch.device) -> "Whitener":
        return cls(torch.zeros(width, device=device), torch.ones(width, device=device))

    @classmethod
    def fit(cls, features: Tensor, dim: int, device: torch.device) -> "Whitener":
        """`features` is (samples, tokens · dim)."""
        sample = features[:: -(-len(features) // _SAMPLED_ROWS)]
        std, mean = torch.std_mean(sample, dim=0, correction=0)
        # The floor stops a constant feature's rounding noise from being magnified.
        scale = 1 / std.clamp_min(max(float(std.mean()) * 1e-2, 1e-12))
        if dim > _WIDEST:
            return cls(mean.to(device), scale.to(device))
        tokens = zip(sample.split(dim, 1), mean.split(dim), scale.split(dim), strict=True)
        mixing = [_decorrelating((values - centre) * factor) for values, centre, factor in tokens]
        return cls(mean.to(device), scale.to(device), torch.stack(mixing).to(device))

    def __call__(self, features: Tensor) -> Tensor:
        standard = (features.to(self.mean.device) - self.mean).mul_(self.scale)
        if self.mixing is None:
            return standard
        tokens = standard.unflatten(1, (len(self.mixing), -1))
        return torch.einsum("nti,tio->nto", tokens, self.mixing).flatten(1)

    def fold(self, weight: Tensor, bias: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
        """A linear layer on those whitened columns, as one on the features themselves."""
        if self.mixing is not None:
            dim = self.mixing.shape[1]
            mixing = self.mixing[columns.start // dim : columns.stop // dim]
            weight = torch.einsum("cto,tio->cti", weight.unflatten(1, (-1, dim)), mixing).flatten(1)
        weight = weight * self.scale[columns]
        return weight, bias - weight @ self.mean[columns]


def _decorrelating(standard: Tensor) -> Tensor:
    """The fewer the samples, the nearer to the identity: their weak directions are noise."""
    count, dim = standard.shape
    identity, shrinkage = torch.eye(dim, dtype=torch.float64), _SHRINKAGE * dim / count
    wide = standard.double()
    correlation = (wide.T @ wide / count + shrinkage * identity) / (1 + shrinkage)
    factor = torch.linalg.cholesky(correlation, upper=True)
    return _SPREAD * torch.linalg.solve_triangular(factor, identity, upper=True).float()
