"""What a run's folder records: the resolved recipe, and all that decides the result."""

import logging
import os
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mte.data.sources.outline import outline, outline_changes
from mte.engine.run.folder import RunFolder, read_manifest
from mte.models.building import resolved_spec
from mte.recipe.loading import recipe_values
from mte.workflows.pretrain.assembly import Assembly

logger = logging.getLogger(__name__)

ACCUMULATION = "accumulation (from train.device_batch_size)"


def run_folder(
    run: Assembly, out: str | os.PathLike[str], starts_from_weights: bool = False
) -> RunFolder:
    spec = resolved_spec(run.start.spec)
    backbone = spec.backbone.model_copy(update={"weights": run.recipe.backbone.weights})
    recipe = run.recipe.model_copy(update={"backbone": backbone, "position": spec.position})
    facts: dict[str, Any] = {
        "data.train": f"{len(run.source)} images, fingerprint {run.source.fingerprint}"
    }
    if starts_from_weights or backbone.weights is not None:
        facts["backbone.weights"] = f"fingerprint {run.start.digest(any_hardware=True)}"
    if run.frozen_teacher is not None:
        facts["teacher.weights"] = f"fingerprint {run.frozen_teacher.digest(any_hardware=True)}"
    stored, images = read_manifest(out), outline(run.source)
    # The first release overlooked a BatchNorm within the objective, and its runs stay as they were.
    if run.learner.couples_images() and ACCUMULATION in (stored["identity"] or [ACCUMULATION]):
        facts[ACCUMULATION] = run.split.accumulation
    if run.earlier is not None:
        facts["train.start_from"] = run.earlier

    notes = {"images": images, "data_changes": stored.get("data_changes", [])}
    longer = f"To train it for longer, give train.start_from={os.fspath(out)} with a new --out."
    advice = {"train.steps": longer, "train.epochs": longer}
    # Changed images would change a finished backbone's normalisation, with no step to follow it.
    finished = os.path.exists(Path(out).expanduser() / "summary.json")
    accepts = recipe.train.accept_changed_data and not finished
    if (before := stored["identity"].get("data.train")) not in (None, facts["data.train"]):
        changes = (
            outline_changes(stored["images"], images, run.source) if "images" in stored else []
        )
        change = "; ".join(changes) or "the images, their names or their labels changed"
        way = "add train.accept_changed_data=true"
        if finished:
            way = f"give train.start_from={os.fspath(out)} with a new --out"
        advice["data.train"] = (
            f"In data.train, {change}. To go on with the images as they are now, {way}."
        )
        when = datetime.now(UTC).isoformat(timespec="seconds")
        notes["data_changes"] = [
            *notes["data_changes"],
            {"when": when, "was": before, "change": change},
        ]
        if accepts:
            logger.warning(f"In data.train, {change}. The run goes on, and run.json records it.")
    identity = recipe.identity(facts, free=["backbone.weights"])
    identity = replace(identity, advice=advice, accepted=["data.train"] if accepts else [])
    config = recipe_values(recipe)
    config["train"]["accept_changed_data"] = False  # it covers this change, and no later one
    return RunFolder(Path(out).expanduser(), config, identity, notes)
