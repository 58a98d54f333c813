"""`mte check`: does this machine, under this launcher, train as one CPU does in float32?"""

import logging
import math
import os
import platform
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from PIL import Image

from mte import __version__
from mte.core.collectives import gather_objects
from mte.core.errors import UserError
from mte.core.files import writing
from mte.engine.config import Device
from mte.engine.parallel.launch import Processes, on_main, start_processes
from mte.engine.precision import choose_precision
from mte.engine.run.metrics import read_records
from mte.engine.signals import received_signals
from mte.recipe.catalogue import shipped_recipes
from mte.recipe.loading import load_recipe
from mte.workflows.export import export_backbone
from mte.workflows.pretrain.assembly import assemble
from mte.workflows.pretrain.pretrain import pretrain
from mte.workflows.pretrain.training import train_recipe

Records = list[dict[str, Any]]

_STEPS = 6
# Of the largest loss or gradient norm. A GPU's convolutions round to 11 bits even in float32.
_TOLERANCES = {"fp32": 0.005, "bf16": 0.05, "fp16": 0.05}
_LIBRARIES = ("torch", "torchvision", "timm", "accelerate", "deepspeed")
_LAUNCH = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "ACCELERATE_")
_VIT_S = {"backbone.dim": 384, "backbone.depth": 12, "backbone.heads": 6, "backbone.patch_size": 16}


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str


def describe_machine(device: Device) -> dict[str, Any]:
    processes = start_processes(device)
    on_gpu = processes.device.type == "cuda"
    own = torch.cuda.get_device_name(processes.device) if on_gpu else f"CPU ({platform.machine()})"
    installed = {found.name: found.version for found in metadata.distributions()}
    versions = {"mte": __version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    return {
        "versions": versions | {name: installed.get(name) for name in _LIBRARIES},
        "devices": gather_objects(own),
        "deepspeed": processes.deepspeed,
    }


def run_checks(device: Device) -> Iterator[Finding]:
    """All processes call it. Its scratch folder is in the current one, which they must share."""
    processes = start_processes(device)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # every precision is tried
    with ExitStack() as undo:
        logging.disable(logging.WARNING)
        undo.callback(logging.disable, logging.NOTSET)
        folder = on_main(partial(_scratch_with_photographs, 32 * processes.count))
        if processes.is_main:
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
        alone = undo.enter_context(ProcessPoolExecutor(1, get_context("spawn"), _forget_launch))
        trials = _Trials(folder, processes, alone)
        received = undo.enter_context(received_signals())
        for name, trial in trials.all().items():
            try:
                finding = Finding(name, *trial())
            except Exception as error:
                if processes.count > 1 and not isinstance(error, UserError):
                    raise  # the other processes may be waiting for this one
                finding = Finding(name, False, f"{type(error).__name__}: {error}")
            if any(gather_objects(bool(received))):  # a run took the signal, and stopped short
                raise KeyboardInterrupt
            yield finding


class _Trials:
    def __init__(self, folder: Path, processes: Processes, alone: ProcessPoolExecutor) -> None:
        self._folder, self._processes, self._alone = folder, processes, alone
        self._on_gpu = processes.device.type == "cuda"
        self._keys: dict[str, Any] = {
            "data.train": str(folder / "images"),
            "data.workers": 0,
            "train.device": processes.device.type,
            "train.precision": "fp32",
            "train.steps": _STEPS,
            "train.batch_size": processes.count * math.ceil(4 / processes.count) * 2,
        }

    def all(self) -> dict[str, Callable[[], tuple[bool, str]]]:
        names = [name[5:] for name in shipped_recipes() if name.startswith("tiny/")]
        # DINO comes first, because its run is the teacher of `distill`.
        trials = {name: partial(self.compare, name) for name in dict.fromkeys(["dino", *names])}
        if not self._on_gpu or torch.cuda.is_bf16_supported(including_emulation=False):
            trials["dino in bf16"] = partial(self.compare, "dino", "bf16")
        trials["dino in fp16"] = partial(self.compare, "dino", "fp16")
        trials["dino, compiled"] = partial(
            self.compiled, "train.compile", {"train.precision": "auto"}
        )
        if self._on_gpu and not self._processes.deepspeed:
            # A replay must draw new random numbers, and leave the pass before it alone.
            keys = {"backbone.drop_path": 0.3, "views.local_count": 0, "train.device_batch_size": 2}
            trials["dino, as a CUDA graph"] = partial(self.compiled, "train.cuda_graphs", keys)
        return trials | {
            "resume": self.resume,
            "export": self.export,
            "pace": self.pace,
        }

    def compare(self, name: str, precision: str = "fp32") -> tuple[bool, str]:
        keys = dict(self._keys)
        if name == "distill":
            keys["teacher.weights"] = str(self._folder / "reference-dino")
        folder = self._folder / f"reference-{name}"
        if precision == "fp16":  # its first steps only find the loss scale
            keys["train.steps"], folder = 4 * _STEPS, self._folder / "longer-reference"
        reference = name, keys | {"train.device": "cpu"}, folder
        expected = on_main(lambda: self._alone.submit(_train, *reference).result())
        keys["train.precision"] = precision
        records = _train(name, keys, self._run(name, precision))
        tolerance = _TOLERANCES[precision]
        return _agreement(records, expected, tolerance, "float32 on one CPU", precision == "fp16")

    def compiled(self, switch: str, changes: dict[str, Any]) -> tuple[bool, str]:
        keys = self._keys | changes
        precision = choose_precision(keys["train.precision"], self._processes.device)
        out = self._run(switch, precision, compiled=True)
        keys["train.steps"] = 4 * _STEPS if precision == "fp16" else _STEPS
        run = train_recipe(load_recipe("tiny/dino", keys | {switch: True}), out)
        if failures := [line for each in gather_objects(run.compile_failures) for line in each]:
            return False, failures[0]
        records = on_main(lambda: read_records(out / "metrics.jsonl"))
        plain = _train("dino", keys, self._run(switch, precision))
        tolerance, reference = _TOLERANCES[precision], f"the plain step in {precision}"
        return _agreement(records, plain, tolerance, reference, precision == "fp16")

    def resume(self) -> tuple[bool, str]:
        def stop(record: dict[str, Any]) -> None:
            if record["step"] == 2:
                signal.raise_signal(signal.SIGTERM)

        run = self._folder / "resumed"
        with received_signals() as received:
            finished = pretrain("tiny/dino", self._keys, out=run, callback=stop)["finished"]
            received.discard(signal.SIGTERM)
        if finished:
            return False, "the run did not stop when it was signalled"
        whole = _train("dino", self._keys, self._run("dino"))
        return _agreement(_train("dino", self._keys, run), whole, 1e-4, "the uninterrupted run")

    def export(self) -> tuple[bool, str]:
        run, out = self._run("dino"), self._folder / "exported"
        result = on_main(lambda: export_backbone(run, format="timm", out=out))
        return True, f"timm gives the same features, to {result['difference']:.1g} of the largest"

    def pace(self) -> tuple[bool, str]:
        images, steps = (32, 30) if self._on_gpu else (2, 2)
        keys = self._keys | _VIT_S | {"views.size": 224, "views.local_size": 96}
        keys |= {"train.batch_size": images * self._processes.count, "train.steps": steps}
        keys |= {"train.precision": "auto", "train.log_every": steps // 2}
        keys |= {"train.checkpoint_every": steps, "data.workers": None, "data.cache_mb": 0}
        last = _train("dino", keys, self._folder / "pace")[-1]
        step_pace = last["images_per_second"] / (1 - last["data_wait"])

        run = assemble(load_recipe("tiny/dino", keys), self._processes)
        arrivals = [perf_counter() for _ in run.loader.batches(0, 60)]
        loader_pace = 30 * run.split.size / (arrivals[-1] - arrivals[-31])
        return True, (
            f"ViT-S/16 under DINO with MTE, four views and small heads trains on {step_pace:,.1f} "
            f"images a second; the loader gives {loader_pace:,.0f} from 500×375 JPEG files"
        )

    def _run(self, name: str, precision: str = "fp32", compiled: bool = False) -> Path:
        return self._folder / f"{name}-{precision}-{compiled}"


def _train(name: str, keys: dict[str, Any], out: Path) -> Records:
    pretrain(f"tiny/{name}", keys, out=out)
    return on_main(lambda: read_records(out / "metrics.jsonl"))


def _agreement(
    records: Records, expected: Records, tolerance: float, reference: str, may_skip: bool = False
) -> tuple[bool, str]:
    ours, theirs = (
        np.array([[record["loss"], record["grad_norm"]] for record in run], float)  # None is NaN
        for run in (records, expected)
    )
    errors = np.abs(ours - theirs) / np.abs(theirs).max(0)
    # Once fp16 has skipped a step to lower its loss scale, the two runs rightly differ.
    # A run that skips every step is refused by the loop itself.
    error = float(errors[0, 0] if may_skip else errors.max())
    what = "the first loss is" if may_skip else "losses and gradient norms are"
    return error <= tolerance, f"{what} within {error:.1g} of {reference} (limit {tolerance:g})"


def _forget_launch() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    logging.disable(logging.WARNING)
    for name in [name for name in os.environ if name.startswith(_LAUNCH)]:
        del os.environ[name]


def _scratch_with_photographs(count: int) -> Path:
    """With `images`: smooth random colours in two classes, of a photograph's size."""
    generator = np.random.default_rng(0)
    with writing(Path.cwd()):
        folder = Path(tempfile.mkdtemp(prefix="mte-check-", dir=Path.cwd()))
        for index in range(count):
            path = folder / f"images/{index % 2}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            coarse = generator.integers(0, 256, (12, 16, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC).save(path)
    return folder
