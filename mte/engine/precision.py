"""Mixed precision: weights, gradients and the teacher stay float32 under every launcher."""

import os
from typing import Literal

import torch
from torch import Tensor, nn

from mte.core.errors import UserError
from mte.engine.config import Precision

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FROM_LAUNCHER: dict[str, Precision | None] = {"no": None, "bf16": "bf16", "fp16": "fp16"}


def choose_precision(
    asked: Precision | Literal["auto", "fastest"], device: torch.device
) -> Precision:
    """`auto` is the launcher's `mixed_precision` if it has one, else what suits the device.

    `fastest` is the same, except that it takes bf16 on a processor with instructions for it.
    """
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if launcher not in _FROM_LAUNCHER:
        raise UserError(
            f"The launcher's mixed_precision={launcher} is not supported. Use bf16, fp16 or no."
        )
    wanted = _FROM_LAUNCHER[launcher]
    if asked != "auto" and asked != "fastest":
        if wanted not in (None, asked):
            raise UserError(
                f"train.precision={asked} contradicts the launcher's mixed_precision={launcher}. "
                "Remove one of them."
            )
        wanted = asked
    if device.type != "cuda":
        return wanted or ("bf16" if asked == "fastest" and _processor_has_bf16() else "fp32")
    has_bf16 = gpu_has_bf16()
    if wanted == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Give train.precision=fp16 or fp32.")
    return wanted or ("bf16" if has_bf16 else "fp16")


def gpu_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _processor_has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, _DTYPES.get(precision), enabled=precision != "fp32")


class LossScale(nn.Module):
    """Keeps fp16 gradients in range: halves on overflow, doubles after a long run without one."""

    GROWTH_INTERVAL = 2000
    value: Tensor
    good_steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor(2.0**16))
        self.register_buffer("good_steps", torch.tensor(0))

    def update(self, overflowed: Tensor) -> None:
        self.good_steps.add_(1).mul_(~overflowed)
        grows = self.good_steps >= self.GROWTH_INTERVAL
        self.good_steps.mul_(~grows)
        self.value.mul_(1 + grows - 0.5 * overflowed).clamp_(1, 2.0**24)
