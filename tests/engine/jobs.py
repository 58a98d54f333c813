"""Runs that are repeated under each launcher. As a script, does many of them in one launch."""

import json
import os
import signal
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

import mte
from mte.core.collectives import process_index
from mte.core.compiling import Compiler, compiled
from mte.core.errors import UserError
from mte.core.messages import show_messages
from mte.engine.parallel import shared_batchnorm
from mte.engine.parallel.launch import start_processes
from mte.engine.stepper import Stepper
from mte.engine.teacher import TeacherAverage
from tests.engine import toy

OBJECTIVES = ["dino", "ibot", "mocov3", "byol", "moby", "supervised"]
COMPARABLE = ["train.steps=4", "train.device=cpu", "optimizer.eps=1e-3", "data.workers=0"]
COMPARABLE += ["teacher.momentum=0.5"]  # so that the teacher moves by far more than the tolerance
REUSING = ["views.pool=2", "optimizer.frozen_blocks=1", "mte.cls_entry=first_trained_block"]
TEACHER = Path(__file__).parents[1] / "formats/v1/classifier"
LATER_OBJECTIVES = ["simclr", "dinov2", "distill", "plugin", "lejepa", "vicreg", "mae"]


def pretrain(objective, *overrides, monitored=False):
    def job(images, out):
        data = [f"data.train={images}", f"data.val={images if monitored else 'null'}"]
        return mte.pretrain(f"tiny/{objective}", [*data, *COMPARABLE, *overrides], out=out)

    return job


def interrupted(job):
    """Only the last process gets a signal, during the second step."""

    original = Stepper.__call__

    def step(stepper, index, *arguments):
        if index == 1 and process_index() == start_processes("cpu").count - 1:
            signal.raise_signal(signal.SIGUSR1)
        return original(stepper, index, *arguments)

    return patch.object(Stepper, "__call__", step)(job)


def smooth(job):
    """Without ReLU, at whose kink a rounding error can change a gradient by far more."""
    return patch("torch.nn.ReLU", torch.nn.SiLU)(job)


def traced(job):
    """Compiled as any run is, short of generating code. It must not fall back."""

    def run(images, out):
        compilers = []

        def close(compiler, original=Compiler.close):
            compilers.append((compiler.failures, len(compiler._regions) > 2))
            original(compiler)

        with (
            patch("mte.engine.loop.compiles", lambda *_: True),
            patch("mte.engine.loop.compiled", partial(compiled, "aot_eager")),
            patch.object(Compiler, "close", close),
        ):
            job(images, out)
        assert compilers == [([], True)], compilers

    return run


class Uneven:
    """A monitor that runs the student more often on some processes than on others."""

    def __init__(self, learner):
        self.student = learner.student

    def due(self, step, total_steps):
        return step % 2 == 0

    def __call__(self, step):
        for _ in range(1 + process_index()):
            score = self.student.head(torch.ones(1, 7)).sum().item()
        return {"score": score}


def toy_job(images, out, batch_norm=False, **settings):
    learner = toy.Toy(batch_norm)
    toy.run(out, learner, monitors=[Uneven(learner)], **settings)
    # An ordinary module again: it can be copied, and run by one process alone.
    deepcopy(learner.student).eval().logits(torch.ones(1, 12))
    save_file(learner.tensors(), out / f"returned{process_index()}.safetensors")


def counted(job, owner, method):
    """Notes how many collectives each call of that method makes."""
    original, counts = getattr(owner, method), []

    def counting(*arguments):
        with torch.profiler.profile() as profile:
            result = original(*arguments)
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
        return result

    def run(images, out):
        with patch.object(owner, method, counting):
            job(images, out)
        (out / f"collectives{process_index()}.json").write_text(json.dumps(counts))

    return run


def spoil_twice(batch):
    return toy.bad_gradient({3})(toy.bad_image({1})(batch))


def lose_data(batch):
    if batch.step == 3 and 7 in batch.places:
        raise UserError("The images are gone.")
    return batch


def fail_on_last_process(images, out):
    toy.run(out, steps=10**6, spoil=toy.at_step(2, lambda: 1 / (1 - process_index())))


PER_TENSOR = {"clip": 0.05, "clip_per": "tensor", "freeze": {"prototypes": 0.5}}
JOBS = {name: pretrain(name) for name in OBJECTIVES} | {
    "swin": pretrain(
        "moby",
        "backbone.name=swin_tiny_patch4_window7_224",
        "backbone.args={embed_dim: 8, depths: [2, 2], num_heads: [1, 2], window_size: 4}",
    ),
    "batch norm": smooth(pretrain("dino", "backbone.stem=conv", monitored=True)),
    "recomputed": pretrain(
        "ibot",
        "train.activation_checkpointing=true",
        "train.device_batch_size=2",
        "backbone.position=lape",
        "optimizer.freeze.patch_embedding=1",
    ),
    "bf16": pretrain(
        "dino",
        "train.precision=bf16",
        "train.checkpoint_every=3",
        "teacher.momentum=0.9995",
        "teacher.final_momentum=0.9995",
    ),
    "plugin": pretrain("byol", "objective.name=tests.learner.plugins:Tempered"),
    "simclr": pretrain("simclr", *REUSING),
    "dinov2": pretrain("dinov2", "optimizer.freeze.backbone=0.5"),
    "dinov2 centred": pretrain("dinov2", "objective.balancing=centring"),
    # Wide enough for several buckets, at which DDP cuts a compiled pass.
    "wide": pretrain("dinov2", "objective.hidden_dim=512", "backbone.depth=1"),
    "conv moco": smooth(
        pretrain("mocov3", "backbone.stem=conv", "backbone.depth=1", monitored=True)
    ),
    "distill": pretrain("distill", f"teacher.weights={TEACHER}", "views.pool=2"),
    "lejepa": pretrain("lejepa", "views.local_count=1", "views.local_size=16"),
    "vicreg": pretrain("vicreg", "optimizer.lr=1e-4"),
    "mae": pretrain("mae", "backbone.position=learned,rope"),
    "sgd": pretrain("mae", "optimizer.name=sgd"),
    "sgd interrupted": interrupted(pretrain("mae", "optimizer.name=sgd")),
    "teacher counted": counted(
        pretrain("dino", "backbone.depth=12", "train.steps=2"), TeacherAverage, "update"
    ),
    "norm counted": counted(
        partial(toy_job, batch_norm=True, steps=1), shared_batchnorm, "_forward"
    ),
    "toy loses data": partial(toy_job, device_batch_size=2, spoil=lose_data),
    "interrupted": interrupted(pretrain("ibot")),
    "continued": pretrain("ibot"),
    "toy clipped": partial(toy_job, optimizer=PER_TENSOR, device_batch_size=2),
    "toy frozen": partial(toy_job, optimizer={"clip": 0.1, "frozen_blocks": 1, "layer_decay": 0.5}),
    "toy skips": partial(toy_job, batch_norm=True, optimizer=PER_TENSOR, spoil=spoil_twice),
    "toy lars": partial(toy_job, optimizer={"name": "lars"}),
    "toy sgd skips": partial(
        toy_job, optimizer=PER_TENSOR | {"name": "sgd"}, spoil=toy.bad_gradient({0, 3})
    ),
    "toy failure": fail_on_last_process,
}
JOBS |= {f"{name} compiled": traced(job) for name, job in JOBS.items()}


def main(images, root, plan):
    """`plan` lists (launcher's name, its environment, job's name)."""
    show_messages()
    for launcher, environment, name in json.loads(Path(plan).read_text()):
        out = Path(root) / launcher / name
        with patch.dict(os.environ, environment):
            start_processes("cpu")
            try:
                JOBS[name](images, out)
            except UserError as error:
                out.parent.mkdir(exist_ok=True)
                out.with_suffix(f".refused{process_index()}").write_text(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
