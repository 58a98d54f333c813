"""Sends a run's figures to W&B, MLflow and the other trackers that Accelerate knows."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mte.core.config import flatten
from mte.core.errors import UserError, suggest
from mte.core.files import as_json, read_json, write_text

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PROJECT = "mte"
# How to read the ID by which a continued run joins its earlier self. The others go by its name.
_IDS: dict[str, Callable[[Any], str]] = {
    "wandb": lambda run: run.id,
    "mlflow": lambda run: run.info.run_id,
    "comet_ml": lambda run: run.get_key(),
    "swanlab": lambda run: run.id,
    "aim": lambda run: run.hash,
}


def _arguments(tracker: str, folder: Path, earlier: str | None) -> dict[str, Any]:
    name = folder.resolve().name
    if tracker == "wandb":
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        directory = os.environ.get("WANDB_DIR", str(folder))
        return {
            "run_name": project,
            "name": name,
            "dir": directory,
            "id": earlier,
            "resume": "allow",
        }
    others: dict[str, dict[str, Any]] = {
        "mlflow": {"experiment_name": _PROJECT, "run_name": name, "run_id": earlier},
        "comet_ml": {"run_name": _PROJECT, "experiment_key": earlier},
        "swanlab": {"run_name": _PROJECT, "name": name, "id": earlier, "resume": "allow"},
        "aim": {"run_name": name, "logging_dir": str(folder), "run_hash": earlier},
        "trackio": {"run_name": _PROJECT, "name": name, "resume": "allow"},
        "clearml": {"run_name": name, "continue_last_task": 0},
        "dvclive": {"run_name": name, "dir": str(folder / "dvclive"), "resume": True},
    }
    return others.get(tracker, {"run_name": name})


def check_trackers(names: Sequence[str]) -> None:
    if not names:
        return
    from accelerate import tracking  # a slow import

    for name in names:
        if name not in (known := tracking.LOGGER_TYPE_TO_CLASS):
            raise UserError(f"train.trackers: there is no '{name}'. {suggest(name, known)}")
        if name not in map(str, tracking.get_available_trackers()):
            raise UserError(f"train.trackers: {name} is not installed. Run: pip install {name}")


@contextmanager
def tracking(
    names: Sequence[str], folder: Path, recipe: Mapping[str, Any]
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that takes each record. Only the main process should name any tracker."""
    path, trackers = folder / "trackers.json", []
    ids = read_json(path, FORMAT_VERSION) if path.is_file() else {}
    failed: set[str] = set()

    def attempt(tracker: Any, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # no tracker is worth a run
            if tracker.name not in failed:
                logger.warning(
                    f"The tracker {tracker.name} failed: {error}\nThe run goes on, and "
                    "metrics.jsonl has every figure."
                )
            failed.add(tracker.name)

    with ExitStack() as stack:
        for name in dict.fromkeys(names).keys() - {"tensorboard"}:  # which is always written
            from accelerate.tracking import LOGGER_TYPE_TO_CLASS

            with _explaining(name):
                _start_accelerate()
                tracker = LOGGER_TYPE_TO_CLASS[name](**_arguments(name, folder, ids.get(name)))
                tracker.start()
                stack.callback(attempt, tracker, tracker.finish)
                if name not in ids:  # MLflow refuses to change a setting that it holds
                    tracker.store_init_configuration(flatten(recipe))
                    ids[name] = _IDS[name](tracker.tracker) if name in _IDS else None
                    write_text(path, as_json({"format_version": FORMAT_VERSION, **ids}))
            trackers.append(tracker)

        def log(record: dict[str, Any]) -> None:
            figures = {name: value for name, value in record.items() if name != "step"}
            for tracker in trackers:
                attempt(tracker, partial(tracker.log, figures, step=record["step"]))

        yield log


def _start_accelerate() -> None:
    """Its trackers log through it. Under a launcher it has been started already."""
    from accelerate import PartialState

    PartialState()


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each tracker has exceptions of its own
        raise UserError(
            f"The tracker {name} did not start: {error}\nCheck its settings and your login, or "
            "take it out of train.trackers."
        ) from None
