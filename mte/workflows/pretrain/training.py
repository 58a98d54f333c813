"""The one way from a recipe into the training loop."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from mte import __version__
from mte.core.collectives import gather_objects
from mte.core.errors import UserError
from mte.data.sources import Source
from mte.engine.loop import LoopResult, train
from mte.engine.parallel.launch import on_main, start_processes
from mte.engine.run.folder import RunFolder
from mte.engine.run.following import tracking
from mte.engine.run.recorder import Listener
from mte.engine.signals import stop_requests
from mte.learner.learner import ObjectiveLearner
from mte.models.encoder import Encoder
from mte.recipe.loading import Recipe, recipe_values
from mte.workflows.pretrain.assembly import Assembly, assemble
from mte.workflows.pretrain.checks import describe_mte
from mte.workflows.pretrain.record import run_folder
from mte.workflows.pretrain.seen import remembering
from mte.workflows.pretrain.verdict import Verdict

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedRun:
    learner: ObjectiveLearner
    encoder: Encoder
    summary: dict[str, Any]  # its `finished` is false if a signal stopped the run
    compiled: bool  # with no failure
    compile_failures: Sequence[str]


def train_recipe(
    recipe: Recipe,
    out: str | os.PathLike[str],
    *,
    start: Encoder | None = None,
    source: Source | None = None,
    callback: Listener | None = None,
) -> TrainedRun:
    """Train, or continue what `out` holds. `start` and `source` are as in `assemble`."""
    processes = start_processes(recipe.train.device)
    run = assemble(recipe, processes, start, source, out)
    recipe, learner = run.recipe, run.learner
    folder = run_folder(run, out)
    # Signals wait until the trackers and the folder are closed: when another process fails, the
    # launcher sends SIGTERM to this one.
    with stop_requests(), _advice_on_memory(run), folder, ExitStack() as stack:
        earlier = on_main(lambda: _earlier_summary(folder))
        listeners = [callback] if callback else []
        if names := recipe.train.trackers:
            values = recipe_values(recipe)
            trackers = tracking(names, folder.metrics, values, lambda: bool(folder.read_summary()))
            on_main(lambda: listeners.append(stack.enter_context(trackers)))
        logger.info(
            "Training %s %s on %s images: %s steps of %d, on %d × %s.",
            recipe.objective["name"],
            describe_mte(learner),
            f"{len(run.source):,}",
            f"{run.total_steps:,}",
            run.split.size,
            processes.count,
            processes.device.type,
        )
        run = remembering(run, folder.path)
        verdict = run.knn and Verdict(run, run.knn, folder.path)
        outcome = train(
            learner,
            run.loader.batches,
            folder,
            processes=processes,
            split=run.split,
            total_steps=run.total_steps,
            seed=recipe.seed,
            train=recipe.train,
            optimizer=recipe.optimizer,
            teacher=recipe.teacher,
            monitors=[verdict] if verdict else [],
            listeners=listeners,
        )
        encoder = run.start.replace(backbone=learner.evaluated_backbone())
        summary = _summarise(run, outcome)
        if outcome.finished:
            summary["unreadable"] = sorted({*summary["unreadable"], *earlier.get("unreadable", ())})
            on_main(lambda: encoder.save(folder.path / "backbone"))
            summary |= verdict.conclude(outcome.step) if verdict else {}
            on_main(lambda: folder.write_summary(summary))
    on_main(lambda: None)  # no process exits before the main one has tidied up
    failures = outcome.compile_failures
    return TrainedRun(
        learner, encoder, summary, recipe.train.compile is True and not failures, failures
    )


def _earlier_summary(folder: RunFolder) -> dict[str, Any]:
    summary = folder.read_summary()
    if summary and not folder.has_checkpoint():
        raise UserError(
            f"{folder.path} is finished and its checkpoints are gone, so this would train it again "
            "over its results. Use its backbone as it is, or choose another --out."
        )
    return summary


@contextmanager
def _advice_on_memory(run: Assembly) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        images = run.split.per_device
        raise UserError(
            f"The device ran out of memory with {images} images in a pass. Give "
            f"train.device_batch_size={max(1, images // 2)} or less, or "
            "train.activation_checkpointing=true."
        ) from None


def _summarise(run: Assembly, outcome: LoopResult) -> dict[str, Any]:
    return {
        "mte_version": __version__,
        "finished": outcome.finished,
        "steps": outcome.step,
        "skipped_steps": outcome.skipped,
        "seconds": round(outcome.seconds, 1),
        "images": len(run.source),
        "labelled": len(run.source.labelled() or ()),
        "classes": None if run.source.classes is None else len(run.source.classes),
        "unreadable": sorted(set().union(*gather_objects(run.loader.unreadable))),
        "parameters": sum(p.numel() for p in run.start.backbone.parameters()),
    }
