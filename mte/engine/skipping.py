"""Skips steps whose loss or gradient is not finite, and stops a run that does little else."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mte.core.collectives import process_index
from mte.core.errors import UserError
from mte.engine.config import Precision
from mte.engine.precision import LossScale

logger = logging.getLogger(__name__)


class SkipCount(nn.Module):
    """Lives on the device, so that a step need not wait for it, and goes into checkpoints."""

    total: Tensor
    in_a_row: Tensor
    loss_was_finite: Tensor  # in the latest step

    def __init__(self, scales_loss: bool) -> None:
        super().__init__()
        self.register_buffer("total", torch.tensor(0))
        self.register_buffer("in_a_row", torch.tensor(0))
        self.register_buffer("loss_was_finite", torch.tensor(True))
        self.scale = LossScale()
        self._scales_loss = scales_loss

    @property
    def loss_scale(self) -> Tensor | None:
        return self.scale.value if self._scales_loss else None

    def judge(self, loss: Tensor, gradient_norm: Tensor) -> Tensor:
        """Whether to keep the step, as a boolean scalar."""
        self.loss_was_finite.copy_(loss.isfinite())
        keep = self.loss_was_finite & gradient_norm.isfinite()
        skip = faulty = ~keep
        if self._scales_loss:
            overflowed = skip & self.loss_was_finite
            # While the scale can still fall, an overflow is how fp16 finds it, and no fault.
            faulty = skip & ~(overflowed & (self.scale.value > 1))
            self.scale.update(overflowed)
        self.total.add_(skip)
        self.in_a_row.add_(faulty).mul_(skip)
        return keep

    def take_back(self) -> None:
        """The latest step was called off, which is no fault and will be done again."""
        self.total.sub_(1)
        self.in_a_row.sub_(1)


class SkipWatch:
    """Reads the count, which waits for the device, and so only at logs and checkpoints."""

    def __init__(
        self, count: SkipCount, limit: int, total_steps: int, precision: Precision
    ) -> None:
        self._count, self._limit, self._total_steps = count, limit, total_steps
        self._precision, self._told = precision, int(count.total)

    def figures(self) -> dict[str, float]:
        figures: dict[str, float] = {"skipped": int(self._count.total)}
        if self._count.loss_scale is not None:
            figures["loss_scale"] = self._count.loss_scale.item()
        return figures

    def check(self, step: int) -> bool:
        """Whether the latest step was sound. Raises `UserError` after too many that were not."""
        total, in_a_row = int(self._count.total), int(self._count.in_a_row)
        # A run too short to reach the limit must not pass for trained either.
        wasted = step == self._total_steps and in_a_row > step / 2
        if in_a_row >= self._limit or wasted:
            raise UserError(self._explain(step, in_a_row))
        if total == step == self._total_steps:
            raise UserError(
                f"All {step} steps overflowed while fp16 was finding its loss scale, so nothing "
                "was trained. Give more train.steps, or train.precision=fp32."
            )
        # Each warning waits for the count to double, since fp16 skips a step now and then.
        if total > self._told and total >= 2 * self._told and process_index() == 0:
            self._told = total
            logger.warning(
                f"{total} of {step} steps were skipped, for a loss or gradient that was not finite."
            )
        return in_a_row == 0

    def _explain(self, step: int, in_a_row: int) -> str:
        what = "gradient" if self._count.loss_was_finite else "loss"
        wider = {"fp16": "train.precision=bf16", "bf16": "train.precision=fp32"}
        remedies = ["a lower optimizer.lr", "a longer optimizer.warmup", "optimizer.clip"]
        remedies += [wider[self._precision]] if self._precision in wider else []
        return (
            f"The {what} was not finite (NaN or infinity) in {in_a_row} steps in a row, from step "
            f"{step - in_a_row + 1} on. They were skipped, and earlier checkpoints stay. Check the "
            f"data for extreme values, or start again in a new --out with {', or '.join(remedies)}."
        )


class BufferUndo:
    """Takes back what a skipped step's forward passes did to BatchNorm's running statistics."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        by_type = defaultdict(list)
        for network in networks:
            stored = network.state_dict().keys()
            for name, buffer in network.named_buffers():
                if name in stored:
                    by_type[buffer.dtype].append(buffer.view(-1))
        self._groups = [(group, [len(buffer) for buffer in group]) for group in by_type.values()]
        self._before: list[Tensor] = []

    def remember(self) -> None:
        self._before = [torch.cat(group) for group, _ in self._groups]

    def undo_unless(self, keep: Tensor) -> None:
        for (group, sizes), before in zip(self._groups, self._before, strict=True):
            torch._foreach_copy_(group, torch.where(keep, torch.cat(group), before).split(sizes))
