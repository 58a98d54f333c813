"""A student or a teacher: its weights, and how an objective runs them in a pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mte.core.backbone import Backbone, PatchMask, Size, Tokens
from mte.core.errors import UserError, suggest
from mte.core.learner import Autocast
from mte.core.readout import GLOBAL, Readout


@dataclass(frozen=True)
class Features:
    """What a backbone and its readout make of a pass's views, the global ones first."""

    by_output: dict[str, Tensor]  # (tokens, views, batch, dim) for each of the readout's outputs
    patches: Tensor | None  # (global views, batch, rows * columns, dim), if they were asked for
    grid: Size

    @property
    def global_token(self) -> Tensor:
        """(views, batch, dim)"""
        return self.by_output[GLOBAL][0]


class NetworkModule(nn.Module):
    """The weights of a student or a teacher."""

    def __init__(
        self, backbone: Backbone, readout: Readout, heads: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        self.backbone, self.readout, self.heads = backbone, readout, nn.ModuleDict(heads)
        self.predictors = nn.ModuleDict()
        self.mask_token: nn.Parameter | None = None


class FrozenWork(NamedTuple):
    """What a backbone's first `blocks` make of `views`, so that it need not run them."""

    views: Tensor
    blocks: int
    rows: Tensor  # as `Backbone.encode_first` gives them


@dataclass(frozen=True)
class Network:
    """A module for one pass. Its methods compute in the run's precision, and return float32."""

    module: NetworkModule
    autocast: Autocast = nullcontext
    learns: bool = True
    frozen_work: FrozenWork | None = None
    for_health: dict[str, Tensor] = field(default_factory=dict)  # for the pass's `PassResult`

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def encode(
        self,
        views: Tensor,  # (views, batch, channels, height, width)
        local_views: Tensor | None = None,
        *,
        mask: Tensor | None = None,  # (views, batch, patches) bool, true where `views` are hidden
        visible: Tensor | None = None,  # (views, batch, count), the only patches to compute
        need_patches: bool = False,
    ) -> Features:
        if visible is not None and (mask is not None or len(self.readout.target_of) > 1):
            raise UserError("`visible` works only without a mask, and with mte.enabled=false.")
        hidden = None
        if mask is not None:
            if self.mask_token is None:
                raise UserError("Only a student can be masked. Set masks_patches = True for it.")
            hidden = PatchMask(mask.flatten(0, -2), self.mask_token)
        with self.computing():
            by_output, tokens = self._read(views, need_patches, hidden, visible)
            if local_views is not None:
                local, _ = self._read(local_views, need_patches=False)
                by_output = {name: torch.cat([x, local[name]], 1) for name, x in by_output.items()}
        self.for_health.setdefault("features", by_output[GLOBAL][0, 0].detach())
        patches = None
        if need_patches and tokens.patches is not None:
            patches = at_least_float32(tokens.patches).unflatten(0, views.shape[:2])
        return Features(by_output, patches, tokens.grid)

    def project(self, features: Features) -> dict[str, Tensor]:
        """Each output through its own head and predictor: (views, batch, out)."""
        outputs = {}
        with self.computing():
            for name, tokens in features.by_output.items():
                if name in self.heads:
                    # Not getattr: the compiler cannot guard an attribute that is named `global`.
                    predictor = self.predictors[name] if name in self.predictors else None  # noqa: SIM401
                    outputs[name] = self.readout.project(name, tokens, self.heads[name], predictor)
        return {name: at_least_float32(output) for name, output in outputs.items()}

    def apply_head(self, name: str, *inputs: Tensor) -> Tensor:
        if name not in self.heads:
            raise UserError(
                f"This network has no head '{name}'. {suggest(name, self.heads)} The student's "
                "come from extra_heads(), and the teacher holds those in teacher_heads()."
            )
        with self.computing():
            return at_least_float32(self.heads[name](*inputs))

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The one place that enters the run's precision. A teacher has no gradient in it."""
        with self.autocast(), torch.set_grad_enabled(self.learns and torch.is_grad_enabled()):
            yield

    def _read(
        self,
        views: Tensor,
        need_patches: bool,
        mask: PatchMask | None = None,
        visible: Tensor | None = None,
    ) -> tuple[dict[str, Tensor], Tokens]:
        images, extra, done = views.flatten(0, 1), self.readout.extra_tokens(), self.frozen_work
        need_patches = need_patches or self.readout.needs_patches
        if visible is not None:
            tokens = self.backbone.encode_visible(images, visible.flatten(0, 1))
        elif done is not None and views is done.views and mask is None:
            tokens = self.backbone.encode_rest(images, done.rows, done.blocks, extra, need_patches)
        else:
            tokens = self.backbone.encode(images, extra=extra, mask=mask, need_patches=need_patches)
        outputs = self.readout(tokens).items()
        return {k: at_least_float32(x).unflatten(1, views.shape[:2]) for k, x in outputs}, tokens


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
