"""Joins the processes that a launcher started, and refuses launches that would mislead."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mte.core.collectives import gather_objects, process_count, process_index
from mte.core.errors import UserError
from mte.engine.config import Device
from mte.engine.parallel.device import uses_gpu

T = TypeVar("T")

# Long enough for the others to wait while one process indexes data or writes a checkpoint.
_PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class Processes:
    device: torch.device
    index: int = 0
    count: int = 1
    deepspeed: bool = False  # the launcher asked for it

    @property
    def is_main(self) -> bool:
        return self.index == 0


def start_processes(device: Device = "auto") -> Processes:
    """This process's place in the launch. `auto` is a CUDA GPU if there is one, else the CPU."""
    _check_launch()
    cpu = not uses_gpu(device, _flag("ACCELERATE_USE_CPU"))
    if "LOCAL_RANK" in os.environ and not dist.is_initialized():
        _join(cpu)
    expected = int(os.environ.get("WORLD_SIZE", process_count()))
    if process_count() != expected:
        raise UserError(
            f"WORLD_SIZE is {expected}, but this process is joined to {process_count() - 1} "
            "others, so each would train its own copy. Start the run with `accelerate launch` or "
            "`torchrun`, or unset WORLD_SIZE to train on one device."
        )
    deepspeed = _flag("ACCELERATE_USE_DEEPSPEED")
    if deepspeed and not dist.is_initialized():
        raise UserError(
            "ACCELERATE_USE_DEEPSPEED is set, but no launcher started this process. Use "
            "`accelerate launch --config_file launch/zero2.yaml -m mte ...`, or unset it."
        )
    place = torch.device("cpu") if cpu else torch.device("cuda", torch.cuda.current_device())
    return Processes(place, process_index(), process_count(), deepspeed)


def on_all(action: Callable[[], T]) -> list[T]:
    """Every process's small result. A `UserError` on one of them is raised on all."""
    if process_count() == 1:
        return [action()]
    result: T | UserError
    try:
        result = action()
    except UserError as error:
        result = error
    results = []
    for shared in gather_objects(result):
        if isinstance(shared, UserError):
            raise shared
        results.append(shared)
    return results


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on the main process alone; all wait, and get its result or its `UserError`."""
    return on_all(lambda: [action()] if process_index() == 0 else [])[0][0]


@cache
def host_group() -> Any:
    """A group for small CPU tensors, through which processes agree without stalling a GPU."""
    return None if dist.get_backend() == "gloo" else dist.new_group(None, _PATIENCE, "gloo")


def abandon_processes() -> None:
    """After an error, exit without a farewell: NCCL would wait for peers that are mid-step."""
    if dist.is_initialized() and dist.get_backend() != "gloo":
        atexit.unregister(_leave)


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in {"1", "true", "yes", "on", "y", "t"}


def _check_launch() -> None:
    for name in ("FSDP", "MEGATRON_LM"):
        if _flag(f"ACCELERATE_USE_{name}"):
            raise UserError(
                f"The launcher asks for {name}, which is not supported. To shard the model, use "
                "`accelerate launch --config_file launch/zero3.yaml`."
            )
    if _flag("ACCELERATE_USE_DEEPSPEED") and _flag("ACCELERATE_USE_CPU"):
        raise UserError(
            "The launcher asks for DeepSpeed, but ACCELERATE_USE_CPU tells Accelerate to use DDP "
            "instead. Unset it; train.device=cpu runs DeepSpeed on a CPU."
        )


def _join(cpu: bool) -> None:
    from accelerate import PartialState  # a slow import, which one process alone never needs

    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if missing := [name for name in needed if name not in os.environ]:
        raise UserError(
            f"LOCAL_RANK is set without {', '.join(missing)}, so this process cannot find the "
            "others. Start the run with `accelerate launch` or `torchrun`, or unset LOCAL_RANK."
        )
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not cpu and local > torch.cuda.device_count():
        raise UserError(
            f"{local} processes were started on a machine with {torch.cuda.device_count()} "
            "visible GPUs. Start one for each GPU (--num_processes), or give train.device=cpu."
        )
    # Before the backend is chosen: processes on gloo and on NCCL would wait for each other.
    store, *_ = next(dist.rendezvous("env://", timeout=_PATIENCE))
    kind = "the CPU" if cpu else "a GPU"
    if (first := store.compare_set("mte/device", "", kind).decode()) != kind:
        raise UserError(
            f"Process {os.environ['RANK']} would train on {kind}, and another on {first}. Give "
            "train.device=cuda to learn which machine lacks its GPUs, or train.device=cpu."
        )
    if cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed would otherwise take any GPU it sees
    PartialState(cpu=cpu, timeout=_PATIENCE)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
