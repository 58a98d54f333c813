"""An evaluation's result and its files. Destinations are checked first, and nothing is lost."""

import csv
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mte import migrations
from mte.core.collectives import process_index
from mte.core.errors import UserError
from mte.core.files import as_json, read_json, staged, write_text
from mte.core.identity import Identity
from mte.evaluation.task import Outcome, Task
from mte.models.encoder import Encoder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
RESULTS, PREDICTIONS, BASELINE = "results.json", "predictions.csv", "baseline"
_NAMED_EXCLUSIONS = 20
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def summarise(
    protocol: str, outcomes: Sequence[Outcome], task: Task, common_size: Any = None
) -> dict[str, Any]:
    """What `--json` prints of a model and any baseline. `common_size`: if their sizes differ."""
    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "protocol": protocol,
        "metric": task.metric,
    }
    result |= _describe(outcomes[0], task)
    for key, cause in (
        ("overlap", "are also training images"),
        ("learnt", "are of what the model learnt"),
    ):
        if result[key] and process_index() == 0:
            count = f"{result[key]:,} of the {len(outcomes[0].indices):,}"
            logger.warning(f"{count} test images {cause}, so they are left out of the score.")
    if len(outcomes) > 1:
        result["baseline"] = _describe(outcomes[1], task)
        result["difference"] = _difference(outcomes[0], outcomes[1], task)
        result["difference"] |= {
            "sizes_differ": common_size is not None,
            "common_size": common_size,
        }
    return result


def _describe(outcome: Outcome, task: Task) -> dict[str, Any]:
    tested = task.tested(outcome.indices)
    return {
        "model": outcome.encoder.name,
        "image_size": list(outcome.encoder.preprocessing.image_size),
        "n_train": outcome.n_train,
        "n_test": len(tested.rows),
        **task.scores(outcome.answers[tested.rows], tested),
        **outcome.details,
        "excluded": outcome.excluded,
    }


def _difference(outcome: Outcome, baseline: Outcome, task: Task) -> dict[str, Any]:
    """On the test images that both models could read."""
    indices, own, other = np.intersect1d(outcome.indices, baseline.indices, return_indices=True)
    tested = task.tested(indices)
    own, other = own[tested.rows], other[tested.rows]
    return task.difference(outcome.answers[own], baseline.answers[other], tested)


def save_scores(
    root: Path, outcomes: Sequence[Outcome], task: Task, result: Mapping[str, Any]
) -> None:
    write_text(root / RESULTS, as_json(result))
    for outcome, folder in zip(outcomes, (root, root / BASELINE), strict=False):
        tested = task.tested(outcome.indices)
        paths = [task.test.name(place) for place in outcome.indices[tested.rows].tolist()]
        table = {"path": paths} | task.table(outcome.answers[tested.rows], tested)
        write_csv(folder / PREDICTIONS, table)


def new_file(out: str | os.PathLike[str], suffixes: Sequence[str]) -> Path:
    """`out`, if it is a file of such a kind that does not exist yet."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UserError(f"--out {path} must end in {' or '.join(suffixes)}. Rename it.")
    if os.path.lexists(path):
        raise UserError(f"{path} already exists. Remove it, or choose another --out.")
    _check_writable(path.parent)
    return path


def check_folder(
    folder: Path, identity: Identity, models: Mapping[str, Encoder], written: Iterable[str]
) -> None:
    """Refuse a folder in which `written` would replace anything but this same evaluation."""
    _check_writable(folder)
    if not (folder / RESULTS).exists():
        if taken := [name for name in written if os.path.lexists(folder / name)]:
            raise UserError(
                f"{folder} already holds {', '.join(taken)}, which this evaluation would replace. "
                "Choose another --out."
            )
        return
    stored = read_json(folder / RESULTS, FORMAT_VERSION).get("identity")
    if not isinstance(stored, dict):
        raise UserError(f"{folder / RESULTS} is not from `mte eval`. Choose another --out.")
    identity.check(migrations.evaluation(stored, models), f"{folder} holds a different evaluation")


def write_csv(path: Path, columns: Mapping[str, Sequence[Any]], encoding: str = "utf-8") -> None:
    """No cell is a formula to a spreadsheet. Those of `path` still name their files."""
    safe = {name: [_as_text(cell, name) for cell in cells] for name, cells in columns.items()}
    pairs = (zip(safe[name], columns[name], strict=True) for name in columns if name != "path")
    if escaped := sum(new != old for pair in pairs for new, old in pair if isinstance(old, str)):
        logger.info(f"In {path}, {escaped:,} cells begin with an added ' so that they stay text.")
    # A file name that is not UTF-8 keeps its bytes, so that it still names the file.
    with (
        staged(path) as new,
        new.open("w", newline="", encoding=encoding, errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*safe.values(), strict=True))


def _as_text(cell: Any, column: str) -> Any:
    if not isinstance(cell, str) or not _FORMULA.match(cell) or _NUMBER.fullmatch(cell):
        return cell
    return f"./{cell}" if column == "path" else f"'{cell}"


def report_exclusions(excluded: Mapping[str, str], origin: str) -> None:
    if not excluded or process_index():
        return
    lines = [f"  {path}: {reason}" for path, reason in list(excluded.items())[:_NAMED_EXCLUSIONS]]
    if len(excluded) > len(lines):
        lines.append(f"  and {len(excluded) - len(lines):,} more")
    logger.warning("Left out of %s, as unreadable:\n%s", origin, "\n".join(lines))


def _check_writable(folder: Path) -> None:
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} is not writable. Choose another --out.")
