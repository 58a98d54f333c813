"""Rate, weight decay and teacher momentum as pure functions of the step."""

import math
from dataclasses import dataclass

from mte.engine.config import OptimizerConfig, TeacherConfig


@dataclass(frozen=True)
class Schedules:
    """`step` counts the optimiser steps taken before the one in question, so it starts at 0."""

    optimizer: OptimizerConfig
    teacher: TeacherConfig
    batch_size: int
    total_steps: int

    @property
    def peak_lr(self) -> float:
        reference = self.optimizer.lr_batch_size
        return self.optimizer.lr * (self.batch_size / reference if reference else 1)

    @property
    def warmup_steps(self) -> int:
        return round(self.optimizer.warmup * self.total_steps)

    def lr(self, step: int) -> float:
        warmup, peak = self.warmup_steps, self.peak_lr
        if step < warmup:
            return peak * step / warmup
        final = min(self.optimizer.final_lr, peak)
        return _cosine(peak, final, (step - warmup) / max(1, self.total_steps - warmup))

    def weight_decay(self, step: int) -> float:
        first, final = self.optimizer.weight_decay, self.optimizer.final_weight_decay
        return first if final is None else _cosine(first, final, step / self.total_steps)

    def momentum(self, step: int) -> float:
        return _cosine(self.teacher.momentum, self.teacher.final_momentum, step / self.total_steps)


def _cosine(first: float, final: float, progress: float) -> float:
    return first + (final - first) * (1 - math.cos(math.pi * progress)) / 2
