"""Our side: the loader and the loop of `mte pretrain`, and the arithmetic that they execute."""

import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from mte.core.batch import Batch
from mte.core.compiling import active_compiler
from mte.core.network import Network
from mte.data.sources import open_source
from mte.engine import loop
from mte.engine.parallel.launch import start_processes
from mte.recipe.loading import Recipe
from mte.workflows.pretrain.assembly import assemble, learner_without_data
from mte.workflows.pretrain.record import run_folder

from .contest import Clock


def train(recipe: Recipe, images: int, threads: int, clock: Clock) -> None:
    """On `images` images: the data's first ones, or all of them several times over."""
    torch.set_num_threads(threads)
    processes = start_processes(recipe.train.device)
    source = open_source(recipe.data.train, recipe.data)
    if images != len(source):
        source = source.subset(np.arange(images) % len(source))
    run = assemble(recipe, processes, source=source)

    def batches(start: int, stop: int) -> Iterator[Batch]:
        stream = run.loader.batches(start, stop)
        for loads in clock.steps(run.loader.workers):
            compiler = active_compiler()
            if run.recipe.train.compile and (compiler is None or compiler.failures):
                raise RuntimeError("The step did not compile whole.")
            if loads:
                batch = next(stream)
            yield batch

    with run_folder(run, tempfile.mkdtemp()) as folder:
        loop.train(
            run.learner,
            batches,
            folder,
            processes=processes,
            split=run.split,
            total_steps=run.total_steps,
            seed=recipe.seed,
            train=recipe.train,
            optimizer=recipe.optimizer,
            teacher=recipe.teacher,
        )


def gigaflops(recipe: Recipe) -> dict[str, float]:
    """An image's share of the products and convolutions in the first step, counted on shapes."""
    meta, views, images = torch.device("meta"), recipe.views, recipe.train.batch_size
    learner, channels = learner_without_data(recipe)
    for module in filter(None, (learner.student, learner.teacher, learner.state)):
        module.to(meta)

    def blank(count: int, size: tuple[int, int]) -> torch.Tensor:
        return torch.empty(count, images, channels, *size, device=meta)

    local = blank(views.local_count, views.local_image_size) if views.local_count else None
    batch = Batch(blank(views.global_count, views.image_size), local, None, 0, range(images))
    encode, before_student = Network.encode, list[int]()
    with FlopCounterMode(display=False) as counter:

        def encode_after_teacher(network: Network, *arguments: Any, **options: Any) -> Any:
            if network.learns:
                before_student.append(counter.get_total_flops())
            return encode(network, *arguments, **options)

        with patch.object(Network, "encode", encode_after_teacher):
            loss = learner.run_pass(batch, 0.0).loss
        forward = counter.get_total_flops() - before_student[0]
        loss.backward()
    counts = {"step": counter.get_total_flops(), "student_forward": forward}
    return {name: count / images / 1e9 for name, count in counts.items()}
