"""DINO (Caron et al., 2021): match a centred, sharpened teacher across views."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.collectives import gather, mean_over_processes
from mte.core.config import Config, Share
from mte.core.objective import Objective, Setting
from mte.objectives.centre import Centre
from mte.objectives.prototypes import PrototypeHead, Prototypes


class DinoConfig(Config):
    hidden_dim: PositiveInt = 2048
    bottleneck_dim: PositiveInt = 256
    layers: PositiveInt = 3
    prototypes: int = Field(65536, ge=2)
    shared_prototypes: bool = False  # among a head's copies, to save memory
    learn_gain: bool = False
    student_temperature: PositiveFloat = 0.1
    teacher_temperature: PositiveFloat = 0.04
    final_teacher_temperature: PositiveFloat | None = None
    temperature_warmup: Share = 0.1
    centre_momentum: Share = 0.9

    def teacher_temperature_at(self, progress: float) -> float:
        start = self.teacher_temperature
        final = self.final_teacher_temperature or start
        if progress >= self.temperature_warmup:
            return final
        return start + (final - start) * progress / self.temperature_warmup


class Dino(Objective):
    config_type = DinoConfig
    config: DinoConfig
    evaluates = "teacher"

    def __init__(self, config: DinoConfig, setting: Setting) -> None:
        super().__init__(config, setting)
        self.centre = Centre(config.prototypes, config.centre_momentum)

    def head(self, copies: int) -> nn.Module:
        c = self.config
        widths = [self.setting.dim, *[c.hidden_dim] * (c.layers - 1), c.bottleneck_dim]
        sets = 1 if c.shared_prototypes else copies
        return PrototypeHead(
            copies, widths, Prototypes(sets, c.bottleneck_dim, c.prototypes, c.learn_gain)
        )

    def pass_inputs(self, batch: Batch, progress: float) -> dict[str, Any]:
        return {"temperature": self.config.teacher_temperature_at(progress)}

    def target(self, output: Tensor, batch: Batch, progress: float) -> Tensor:
        return self.centre.probabilities(output, batch.inputs["temperature"])

    def observe(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"mean": output.mean((0, 1))}

    def image_loss(self, output: Tensor, target: Tensor) -> Tensor:
        views, teacher_views, images = len(output), len(target), target.shape[1]
        log_p = (output / self.config.student_temperature).log_softmax(-1)
        # Cross-entropy is linear in its target, so each view meets the others' sum once.
        on_global, on_local = log_p.split([teacher_views, views - teacher_views])
        summed = target.sum(0)
        total = (on_global * (summed - target)).sum() + (on_local.sum(0) * summed).sum()
        return -total / (teacher_views * (views - 1) * images)

    def commit(self, keep: Tensor, **observed: Tensor) -> None:
        self.centre.move(keep, observed.get("mean"))

    def target_health(self, target: Tensor) -> dict[str, float]:
        probabilities = target.flatten(0, 1)
        entropy = mean_over_processes(torch.special.entr(probabilities).sum(-1).mean())
        winners = gather(probabilities.argmax(-1))
        possible = min(len(winners), self.config.prototypes)
        return {
            "teacher_entropy": entropy.item(),
            "prototypes_in_use": len(winners.unique()) / possible,
        }

    def symptoms(self, health: Mapping[str, float]) -> dict[str, str]:
        c = self.config
        entropy, uniform = health["teacher_entropy"], math.log(c.prototypes)
        if uniform - entropy < 0.01:
            key = (
                "final_teacher_temperature"
                if c.final_teacher_temperature
                else "teacher_temperature"
            )
            return {
                "uniform teacher": f"Its entropy is ln(prototypes) = {uniform:.2f}, so targets "
                f"carry no information. Lower objective.{key} (now {getattr(c, key)})."
            }
        if entropy < 0.1 and health["prototypes_in_use"] < 0.05:
            return {
                "dominant prototype": "The teacher sends nearly every image to the same few. "
                f"Lower objective.centre_momentum (now {c.centre_momentum}) or raise "
                f"objective.teacher_temperature (now {c.teacher_temperature})."
            }
        return {}
