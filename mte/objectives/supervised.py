"""Supervised training: cross-entropy with the labels, plus distillation from the target."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.config import Config, Share
from mte.core.objective import Objective
from mte.objectives.stacked import StackedLinear


class SupervisedConfig(Config):
    label_smoothing: Share = 0.1
    distillation_weight: NonNegativeFloat = 1.0


class Classifiers(StackedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).mean(0).contiguous()


class Supervised(Objective):
    config_type = SupervisedConfig
    config: SupervisedConfig
    has_teacher = False
    needs_labels = True

    def head(self, copies: int) -> nn.Module:
        assert self.setting.classes is not None
        classifiers = Classifiers(copies, self.setting.dim, self.setting.classes)
        classifiers.start_small()
        return classifiers

    def target(self, output: Tensor, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        assert batch.labels is not None
        return batch.labels.expand(len(output), *batch.labels.shape), output.log_softmax(-1)

    def image_loss(self, output: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        logits, labels, log_target = (x.flatten(0, 1) for x in (output, *target))
        error = F.cross_entropy(logits, labels, label_smoothing=self.config.label_smoothing)
        # Zero, with no gradient, for the output that gave the target.
        divergence = F.kl_div(
            logits.log_softmax(-1), log_target, reduction="batchmean", log_target=True
        )
        return error + self.config.distillation_weight * divergence
