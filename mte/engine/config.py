"""The recipe's `train`, `optimizer` and `teacher` sections."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mte.backbones.config import ModelSetting
from mte.core.batch import BatchSplit
from mte.core.config import CommaSeparated, Config, Operational, Share
from mte.core.errors import UserError
from mte.core.learner import Kind, Part

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["fp32", "bf16", "fp16"]
Momentum = Annotated[float, Field(ge=0, lt=1)]


class TrainConfig(Config):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    start_from: str | None = None  # a run, whose student, teacher and state this one takes
    batch_size: PositiveInt = 256  # of one optimiser step, over all processes
    # The accumulation derived from this changes results where there is BatchNorm or in-batch
    # negatives, and is then part of the run's identity.
    device_batch_size: Annotated[PositiveInt | None, Operational] = None
    precision: Literal["auto", "fastest", "fp32", "bf16", "fp16"] = "auto"
    device: Annotated[Device, Operational] = "auto"
    checkpoint_every: Annotated[PositiveInt, Operational] = 1000
    keep_checkpoints: Annotated[PositiveInt, Operational] = 2
    log_every: Annotated[PositiveInt, Operational] = 20
    max_skipped_steps: Annotated[PositiveInt, Operational] = 10  # in a row
    accept_changed_data: Annotated[bool, Operational] = False  # and record it in run.json
    accept_changes: Annotated[bool, Operational] = False  # of a MODEL, or of the user's own code
    trackers: Annotated[tuple[str, ...], CommaSeparated, Operational] = ()
    compile: Annotated[Literal["auto"] | bool, Operational] = "auto"
    cuda_graphs: Annotated[bool, Operational] = False
    cache_mb: Annotated[NonNegativeInt, Operational] = 2048  # for frozen work on `views.pool`
    activation_checkpointing: Annotated[bool, Operational] = False

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give train.steps or train.epochs, not both.")
        return self

    def total_steps(self, steps_per_epoch: int) -> int:
        if self.steps is not None:
            return self.steps
        if self.epochs is None:
            raise UserError("The run has no length. Give train.steps or train.epochs.")
        return max(1, round(self.epochs * steps_per_epoch))


class OptimizerConfig(Config):
    name: Literal["adamw", "sgd", "lars"] = "adamw"
    lr: NonNegativeFloat = 5e-4
    lr_batch_size: PositiveInt | None = 256  # the peak rate is lr · batch / this; None: lr itself
    final_lr: NonNegativeFloat = 1e-6  # not scaled by the batch
    warmup: Share = 0.1
    weight_decay: NonNegativeFloat = 0.04
    final_weight_decay: NonNegativeFloat | None = None  # None: constant
    no_decay: Annotated[tuple[Kind, ...], CommaSeparated] = ("vector",)
    betas: Annotated[tuple[Momentum, Momentum], CommaSeparated] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    momentum: Momentum = 0.9  # SGD's
    lars_momentum: Momentum = 0.9
    lars_trust: PositiveFloat = 0.001
    clip: PositiveFloat | None = None
    clip_per: Literal["tensor", "model"] = "model"
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    lr_scale: dict[Part, PositiveFloat] = Field(default_factory=dict)
    freeze_statistics: bool = False  # a frozen BatchNorm keeps and uses its running statistics
    freeze: dict[Part, Share] = Field(default_factory=dict)  # for this share of the run
    frozen_blocks: NonNegativeInt = 0  # the first ones and all before them, for the whole run


class TeacherConfig(Config):
    momentum: Share = 0.996
    final_momentum: Share = 1.0
    weights: ModelSetting = None  # for an objective whose teacher is frozen
    size: PositiveInt | None = None  # at which that teacher sees the views; None: its own


def split_batch(train: TrainConfig, process_count: int) -> BatchSplit:
    """The fewest equal passes that keep within `train.device_batch_size`."""
    share, left_over = divmod(train.batch_size, process_count)
    if left_over:
        nearest = [n * process_count for n in (share, share + 1) if n]
        raise UserError(
            f"train.batch_size={train.batch_size} is the global batch, and cannot be shared "
            f"equally among {process_count} processes. Use {' or '.join(map(str, nearest))}."
        )
    limit = min(train.device_batch_size or share, share)
    per_device = next(size for size in range(limit, 0, -1) if share % size == 0)
    return BatchSplit(per_device, process_count, share // per_device)
