"""Whether a process trains on a GPU, and why not if one was expected."""

import logging
import os
from functools import cache

import torch

from mte.core.errors import UserError
from mte.engine.config import Device

logger = logging.getLogger(__name__)

_ASK_FOR_GPUS = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_NVIDIA_DRIVER = "/dev/nvidiactl"


def uses_gpu(device: Device, launcher_wants_cpu: bool) -> bool:
    """`cuda` fails without a GPU. `auto` takes the CPU then, with a warning if that is odd."""
    if device == "cuda" and launcher_wants_cpu:
        raise UserError("device=cuda contradicts the launcher's --cpu. Remove one of them.")
    if device == "cpu" or launcher_wants_cpu:
        return False
    if torch.cuda.is_available():
        return True
    if device == "cuda":
        raise UserError(f"device=cuda was asked for, but {_why_no_gpu()}")
    if sign := _sign_of_gpus():
        _say_once(
            logging.WARNING,
            f"This runs on the CPU although {sign}: {_why_no_gpu()} If the CPU is meant, set the "
            "`device` key to cpu.",
        )
    elif torch.backends.mps.is_available():
        _say_once(logging.INFO, "Apple's GPUs are not used, so this runs on the CPU.")
    return False


def _sign_of_gpus() -> str | None:
    for name in _ASK_FOR_GPUS:
        if os.environ.get(name, "") not in ("", "-1"):
            return f"{name} is {os.environ[name]}"
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # hidden on purpose
        return None
    if os.path.exists(_NVIDIA_DRIVER):
        return "the machine has NVIDIA's driver"
    return "a launcher started it" if "LOCAL_RANK" in os.environ else None


def _why_no_gpu() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it."
    return (
        f"torch {torch.__version__} finds no GPU. See whether `nvidia-smi` shows one, with a "
        f"driver for CUDA {torch.version.cuda} or later."
    )


@cache
def _say_once(level: int, message: str) -> None:
    logger.log(level, message)
