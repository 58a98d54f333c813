"""The machine, the recipes that are measured on it, and how long each is timed."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import mte
from mte.engine.parallel.launch import start_processes
from mte.recipe.loading import Recipe, load_recipe

from . import ours
from .contest import Loop, Order, Round, Side, alternate, race, started

EPOCH = 50_000  # images; fewer photographs are repeated up to this

_SMALL = {
    "backbone": {"stem": "linear", "patch_size": 8, "dim": 96, "depth": 4, "heads": 3},
    "backbone.mlp_ratio": 4,
    "views": {"global_scale": (0.4, 1), "local_count": 0, "blur": 0, "solarize": 0},
    "train.batch_size": 128,
}
_SMALL_HEADS = {
    "dino": {"hidden_dim": 256, "bottleneck_dim": 64, "prototypes": 1024, "layers": 3},
    "mocov3": {"hidden_dim": 256, "output_dim": 64, "layers": 3},
}


@dataclass(frozen=True)
class Bench:
    cifar10: Path
    photos: Path
    device: torch.device
    cores: int
    compile: bool = False
    bf16: bool = False  # as a GPU always is
    batch_multiplier: int = 1
    repeats: int | None = None
    round_seconds: float | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def small(self, objective: str, /, **more: Any) -> Recipe:
        changes = {
            "objective": _SMALL_HEADS[objective],
            "mte.enabled": False,
            "train.log_every": 20,
        }
        return self.on_cifar10(f"tiny/{objective}", _SMALL | changes | more)

    def vits(
        self, objective: str, /, *, local_views: int, batch: int, mte: bool, **more: Any
    ) -> Recipe:
        changes = {"views.local_count": local_views, "train.batch_size": batch, "mte.enabled": mte}
        return self._recipe(f"imagenet/{objective}_vits", self.photos, changes | more)

    def on_cifar10(self, name: str, changes: Mapping[str, Any]) -> Recipe:
        return self._recipe(name, self.cifar10 / "train.parquet", changes)

    def ours(self, recipe: Recipe, images: int = EPOCH) -> Loop:
        return partial(ours.train, recipe, images, self.cores)

    def peer_settings(self, heavy: bool) -> list[tuple[int, int]]:
        """The numbers of workers and of threads to try."""
        cores = self.cores
        if self.on_gpu:
            settings = [(max(3 * cores // 4, 1), 1), (cores, 1)]
        elif heavy:
            settings = [(0, cores), (max(cores // 8, 1), cores)]
        else:
            half = max(cores // 2, 1)
            settings = [(0, cores), (half, cores), (half, half), (cores, half), (cores, cores)]
        return list(dict.fromkeys(settings))

    def settle(self, sides: Mapping[str, Side], heavy: bool) -> None:
        """Use up the batches that workers made during the slow first step."""
        if self.on_gpu or not heavy:  # a heavy step on a CPU leaves the queue full in any case
            alternate(sides, Order(turns=3, seconds=0.3), 1)

    @property
    def order(self) -> Order:
        return Order(seconds=self.round_seconds or (0.5 if self.on_gpu else 1.0))

    def rounds(self, sides: Mapping[str, Side], heavy: bool = False) -> dict[str, list[Round]]:
        """`heavy`: a step takes seconds on a CPU."""
        repeats = self.repeats or (3 if heavy and not self.on_gpu else 5)
        return race(sides, self.order, repeats, self.on_gpu)

    def compare(self, loops: Mapping[str, Loop], heavy: bool = False) -> dict[str, list[Round]]:
        with started(loops, together=self.on_gpu) as sides:
            self.settle(sides, heavy)
            return self.rounds(sides, heavy)

    def _recipe(self, name: str, data: Path, changes: Mapping[str, Any]) -> Recipe:
        """A run that never ends or saves, and trains every part at a steady rate from the start."""
        steady = {
            "data": {"train": str(data), "val": None, "cache_mb": 0},
            "optimizer": {"lr": 1e-4, "lr_batch_size": None, "warmup": 0},
            "optimizer.freeze.prototypes": 0,
            "train.steps": 10**8,
            "train.checkpoint_every": 10**8,
            "train.compile": self.compile,
            "train.device": "auto" if self.on_gpu else "cpu",
            "train.precision": "bf16" if self.on_gpu or self.bf16 else "fp32",
        }
        values = {**steady, **changes}
        batch = load_recipe(name, values).train.batch_size
        return load_recipe(name, values | {"train.batch_size": batch * self.batch_multiplier})


def describe_machine(device: Any) -> dict[str, Any]:
    place = start_processes(device).device
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "device": place.type,
        "gpu": torch.cuda.get_device_name(place) if place.type == "cuda" else None,
        "cpu": model[1] if model else platform.processor(),
        "cores": cores,
        "python": platform.python_version(),
        "mte": mte.__version__,
        **{name: version(name) for name in ("torch", "timm", "lightly", "pillow")},
    }
