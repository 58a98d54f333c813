"""What a recipe works out to and what it will cost, without training or writing."""

import os
from dataclasses import asdict
from typing import Any

import torch

from mte.engine.config import split_batch
from mte.engine.groups import check_optimizer, trained_parameters
from mte.engine.parallel.launch import start_processes
from mte.engine.precision import choose_precision
from mte.engine.schedules import Schedules
from mte.learner.learner import ObjectiveLearner
from mte.recipe.loading import Recipe, recipe_values
from mte.workflows.pretrain.assembly import assemble, learner_without_data
from mte.workflows.pretrain.checks import describe_mte
from mte.workflows.pretrain.cost import flops_per_image, matrix_product_rate
from mte.workflows.pretrain.record import run_folder

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def plan_run(recipe: Recipe, out: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The sections `recipe`, `derived` and `cost`. Without data, what depends on it is left out."""
    processes = start_processes(recipe.train.device)
    precision = choose_precision(recipe.train.precision, processes.device)
    derived: dict[str, Any] = {"device": processes.device.type, "precision": precision}
    if recipe.data.train is None:
        learner, channels = learner_without_data(recipe)
        steps = recipe.train.steps
        derived["data"] = "not given; RGB images are assumed"
    else:
        run = assemble(recipe, processes, out=out)
        recipe = run.recipe
        learner, channels, steps = run.learner, run.start.preprocessing.channels, run.total_steps
        if out is not None:
            derived["continues_a_run"] = run_folder(run, out).check()
        derived["data"] = {
            "images": len(run.source),
            "classes": None if run.source.classes is None else len(run.source.classes),
            "steps_per_epoch": run.loader.steps_per_epoch,
            "epochs": round(steps / run.loader.steps_per_epoch, 2),
        }
        derived["preprocessing"] = run.start.preprocessing.model_dump(mode="json")
    derived["batch"] = asdict(split_batch(recipe.train, processes.count))
    check_optimizer(learner, recipe.optimizer, processes)
    derived["mte"] = describe_mte(learner)
    derived["grid"] = list(learner.student.backbone.grid(recipe.views.image_size))
    derived |= _schedule(recipe, steps)

    cost = _size(learner)
    for parameter in set(learner.parameters().values()) - {
        e.parameter for e in trained_parameters(learner, recipe.optimizer, 1)
    }:
        parameter.requires_grad_(False)
    flops = flops_per_image(learner, recipe.views, channels) * recipe.train.batch_size
    cost["gflop_per_step"] = _rounded(flops / 1e9)
    if steps is not None:
        rate = matrix_product_rate(processes.device, _DTYPES[precision]) * processes.count
        cost["tflop_in_all"] = _rounded(flops * steps / 1e12)
        cost["minutes_at_least"] = _rounded(flops * steps / rate / 60)
    return {"recipe": recipe_values(recipe), "derived": derived, "cost": cost}


def _schedule(recipe: Recipe, steps: int | None) -> dict[str, Any]:
    optimizer, batch = recipe.optimizer, recipe.train.batch_size
    schedules = Schedules(optimizer, recipe.teacher, batch, steps or 1)
    if steps is None:
        return {"peak_lr": schedules.peak_lr}
    return {
        "steps": steps,
        "peak_lr": schedules.peak_lr,
        "warmup_steps": schedules.warmup_steps,
        "frozen_steps": {part: round(share * steps) for part, share in optimizer.freeze.items()},
    }


def _size(learner: ObjectiveLearner) -> dict[str, Any]:
    parameters = {"backbone": 0, "auxiliary": 0, "heads": 0}
    within = {"patch_embedding": "backbone", "prototypes": "heads", "objective": "heads"}
    own = learner.parameters()
    for name, role in learner.roles().items():
        parameters[within.get(role.part, role.part)] += own[name].numel()
    student = sum(parameters.values())
    teacher = 0 if learner.teacher is None else sum(p.numel() for p in learner.teacher.parameters())
    saved = 4 * (3 * student + teacher)  # float32 weights and Adam's two moments
    return {
        "parameters": parameters | {"teacher": teacher},
        "memory_mb_before_activations": _rounded((saved + 4 * student) / 2**20),
        "checkpoint_mb": _rounded(saved / 2**20),
    }


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
