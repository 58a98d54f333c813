"""`mte eval`: one protocol on a model and, for comparison, on a baseline."""

import logging
import os
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mte.backbones.config import Model, model_name
from mte.backbones.sizes import nearest_size, show_size
from mte.core.backbone import Size
from mte.core.collectives import process_index
from mte.core.errors import UserError, suggest
from mte.core.files import read_json
from mte.core.identity import Identity
from mte.core.messages import called_by_user
from mte.core.overrides import Overrides
from mte.engine.parallel.launch import on_main, start_processes
from mte.engine.run.folder import set_aside
from mte.evaluation.classification import Classification
from mte.evaluation.familiarity import read_reference
from mte.evaluation.task import EvaluationConfig, Outcome, Task
from mte.models.encoder import Encoder
from mte.models.fitting import PIXELS, load_for_images
from mte.workflows.evaluate import results
from mte.workflows.evaluate.classifier import DESCRIPTION, HEAD, SavedClassifier
from mte.workflows.evaluate.finetune import Stopped
from mte.workflows.evaluate.protocols import PROTOCOLS

logger = logging.getLogger(__name__)


@called_by_user()
def evaluate(
    protocol: str,
    model: Model,
    overrides: Overrides = (),
    *,
    train: Any,
    test: Any = None,
    image_size: int | str | Size | None = None,
    baseline: Model | None = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score MODEL by `knn`, `linear`, `finetune` or `segment`, and return what `--json` prints.

    `train` and `test` are each a SOURCE or a torch `Dataset`. Without `test`, the labelled images
    of `train` are split. Under a launcher, all processes call this and all get the result.
    """
    if (way := PROTOCOLS.get(protocol)) is None:
        raise UserError(f"There is no protocol '{protocol}'. {suggest(protocol, PROTOCOLS)}")
    root = None if out is None else Path(out).expanduser()
    config = way.read_config(overrides, root)
    if PIXELS in (model_name(model), model_name(baseline or "")) and not way.takes_pixels:
        raise UserError(
            f"`pixels` has no weights to tune and no patches, so `{protocol}` cannot take it. For "
            "a model that has learnt nothing, write random: before a MODEL."
        )
    processes = start_processes(config.device)
    task = way.open_task(train, test, config)
    load = partial(load_for_images, seed=config.seed, estimate_range=True, test=task.test)
    encoders = [load(model, task.train, task.fitting(config.data), image_size)]
    if baseline is not None:
        framing = encoders[0].preprocessing
        encoders.append(
            load(baseline, task.train, task.fitting(config.data), image_size, framed_as=framing)
        )
    by_key = dict(zip(("MODEL", "--baseline"), encoders, strict=False))
    facts = {k: v for key, encoder in by_key.items() for k, v in encoder.fingerprint(key).items()}
    # A fine-tuning run's own folder also guards its recipe.
    identity = Identity.of(config, {"protocol": protocol} | facts | task.fingerprint())
    folders: list[Path | None] = [None, None]
    if root is not None:
        written = [*way.writes, *[results.BASELINE] * bool(way.writes and baseline is not None)]
        on_main(lambda: results.check_folder(root, identity, by_key, written))
        folders = [root, root / results.BASELINE]

    task.seen = reduce(or_, (encoder.seen for encoder in encoders))
    outcomes, common_size = [], _warn_of_sizes(encoders)
    with way.signals() as stop_requested:
        for encoder, folder in zip(encoders, folders, strict=False):
            if stop_requested():  # in the model's last step, or since
                raise Stopped("Stopped before the baseline, so there is no score.")
            logger.info("Evaluating %s at %d×%d", encoder.name, *encoder.preprocessing.image_size)
            outcomes.append(way.run(encoder.to(processes.device), task, config, folder))
            encoder.cpu()
            outcomes[-1].encoder.cpu()
            for split, excluded in outcomes[-1].excluded.items():
                results.report_exclusions(excluded, f"--{split}")

    result = results.summarise(protocol, outcomes, task, common_size)
    if root is not None:
        saved = [_classifier(outcome, task, config, processes.device) for outcome in outcomes]
        on_main(lambda: _save(root, outcomes, saved, task, result | {"identity": identity.values}))
    return result


def _warn_of_sizes(encoders: list[Encoder]) -> int | list[int] | None:
    """If the model and its baseline see the images at different sizes, one that both take."""
    sizes = [encoder.preprocessing.image_size for encoder in encoders if encoder.name != PIXELS]
    if len(set(sizes)) < 2:
        return None
    size = nearest_size([encoder.backbone for encoder in encoders], sizes[0])
    if process_index() == 0:
        logger.warning(
            f"The model sees images of size {show_size(sizes[0])}, and the baseline of "
            f"{show_size(sizes[1])}. To compare like with like, add --image-size {show_size(size)}."
        )
    return size[0] if size[0] == size[1] else list(size)


def _classifier(
    outcome: Outcome, task: Task, config: EvaluationConfig, device: torch.device
) -> SavedClassifier | None:
    if outcome.head is None:
        return None
    assert isinstance(task, Classification)
    taught = task.train.subset(np.flatnonzero(task.teaches))
    reference = read_reference(outcome.encoder.to(device), taught, config)
    encoder = outcome.encoder.cpu()
    return SavedClassifier.of(encoder, outcome.head, task.classes, reference, outcome.held_out)


def _save(
    root: Path,
    outcomes: list[Outcome],
    classifiers: list[SavedClassifier | None],
    task: Task,
    stored: dict[str, Any],
) -> None:
    path, keys = root / results.RESULTS, ("format_version", task.metric)
    if path.exists() and any(read_json(path).get(key) != stored[key] for key in keys):
        set_aside(root, [path.name, results.PREDICTIONS, DESCRIPTION, HEAD])
    # First, because they mark the folder as this evaluation's if the rest is interrupted.
    results.save_scores(root, outcomes, task, stored)
    for saved, folder in zip(classifiers, (root, root / results.BASELINE), strict=False):
        if saved is not None:
            saved.save(folder)
    logger.info("The results are in %s", root)
