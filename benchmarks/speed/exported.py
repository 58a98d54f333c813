"""Inference with a backbone that was built with MTE, and with the stock timm model."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mte
from mte.engine.parallel.launch import start_processes
from mte.models.encoder import Encoder
from mte.recipe.loading import Recipe
from mte.workflows.pretrain.assembly import assemble

from .contest import Clock

Build = Callable[[], nn.Module]


def export(recipe: Recipe) -> Path:
    """A folder with the saved `backbone`, and its export for `timm`."""
    folder, run = Path(tempfile.mkdtemp()), assemble(recipe, start_processes("cpu"))
    encoder = Encoder(run.learner.evaluated_backbone(), run.start.spec, run.start.preprocessing)
    encoder.save(folder / "backbone")
    mte.export_backbone(folder / "backbone", format="timm", out=folder / "timm")
    return folder


def models(folder: Path) -> dict[str, Build]:
    return {
        "stock": lambda: timm.create_model("vit_small_patch16_224", num_classes=0),
        "exported": lambda: timm.create_model(f"local-dir:{folder / 'timm'}", pretrained=True),
        "load_backbone": lambda: mte.load_backbone(folder / "backbone"),
    }


def infer(build: Build, batch: int, device: torch.device, threads: int, clock: Clock) -> None:
    torch.set_num_threads(threads)
    model, images = build().eval().to(device), torch.randn(batch, 3, 224, 224, device=device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, device.type == "cuda"):
        for _ in clock.steps():
            model(images)


def gigaflops(build: Build) -> float:
    model = build().eval().to("meta")
    with FlopCounterMode(display=False) as counter:
        model(torch.empty(1, 3, 224, 224, device="meta"))
    return counter.get_total_flops() / 1e9
