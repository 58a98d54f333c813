"""`mte.study`"""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mte.core.errors import UserError
from mte.core.messages import called_by_user
from mte.core.overrides import Overrides
from mte.engine.parallel.launch import on_main, start_processes
from mte.engine.signals import stop_requests
from mte.recipe.history import Origin
from mte.workflows.study.data import StudyData
from mte.workflows.study.file import Cell, read_study
from mte.workflows.study.folder import StudyFolder
from mte.workflows.study.runs import StudyRuns
from mte.workflows.study.summary import summarise

logger = logging.getLogger(__name__)


@called_by_user()
def study(
    file: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Do the runs of a study that the folder `out` still lacks, and return its summary.

    `overrides` holds recipe keys for every run, and the study's own as `study.KEY`. With
    `dry_run`, checks every run, writes nothing and returns the plan instead.
    """
    name, folder = Path(file).stem, None if out is None else StudyFolder(Path(out).expanduser())
    origin = Origin() if folder is None else Origin.stored_in(folder.file)
    config, cells = read_study(file, overrides, origin)
    if out is None and not dry_run:
        raise UserError("The study needs a folder. Add --out DIR, or --dry-run to see its runs.")
    if any(cell.point for cell in cells) and config.held_out is None:
        logger.warning(
            "The grid is scored on the test images, so a value chosen from it would flatter the "
            "result. To tune, add study.held_out=0.1."
        )
    start_processes(cells[0].recipe.train.device)
    if folder is not None:
        on_main(partial(folder.check, name))
    runs = StudyRuns(config, cells, StudyData.open(config, cells), folder)
    plan = [_plan(runs, cell) for cell in cells]
    if dry_run or folder is None:
        return _heading(name, runs) | {"rows": plan}

    def publish() -> dict[str, Any]:
        summary = _heading(name, runs) | {"rows": summarise(config, cells, runs.results)}
        on_main(lambda: folder.write(summary | {"origin": vars(origin)}, {}))
        on_main(lambda: folder.write_table(summary))
        return summary

    publish()
    with stop_requests() as stop_requested:
        failed = _complete_all(runs, publish, stop_requested)
    summary = publish()
    if runs.results:
        on_main(lambda: folder.write_plot(summary))
    if failed:
        raise UserError(
            f"{len(failed)} of {len(cells) * len(config.seeds)} runs failed; "
            f"{folder.path / 'table.md'} has the rest. The same command tries them again. "
            f"The first was {failed[0]}"
        )
    return summary


def _complete_all(
    runs: StudyRuns, publish: Callable[[], Any], stop_requested: Callable[[], bool]
) -> list[str]:
    """Returns why each run that failed did."""
    failed = []
    # Seed by seed, so that whatever has finished is already paired.
    order = [(cell, seed) for seed in runs.config.seeds for cell in runs.cells]
    for number, (cell, seed) in enumerate(order, 1):
        run = cell.run_name(seed)
        # Looked for again, since another command may share the folder.
        if runs.recall(cell, seed) or stop_requested():
            continue
        logger.info("Run %d of %d: %s", number, len(order), run)
        try:
            if not runs.complete(cell, seed):
                break
        except UserError as error:  # one that diverges must not hold up the rest
            logger.warning("%s failed: %s", run, error)
            failed.append(f"{run}: {error}")
        else:
            scores = runs.results[run]["scores"].items()
            logger.info("%s: %s", run, ", ".join(f"{key} {score:.2f}" for key, score in scores))
            publish()
    return failed


def _plan(runs: StudyRuns, cell: Cell) -> dict[str, Any]:
    seeds = runs.config.seeds
    left = [seed for seed in seeds if not runs.recall(cell, seed)]
    try:
        steps = runs.check(cell, left) if left else runs.results[cell.run_name(seeds[0])]["steps"]
    except UserError as error:
        raise UserError(f"In {cell.run_name(left[0])}: {error}") from None
    row = {"group": cell.group, "point": cell.point, "arm": cell.arm}
    return row | {"steps": steps, "time_of": cell.time_of, "seeds_left": left}


def _heading(name: str, runs: StudyRuns) -> dict[str, Any]:
    config, sample = runs.config, runs.data.sample
    return {
        "name": name,
        "title": config.title or name,
        "finished": len(runs.results) == len(runs.cells) * len(config.seeds),
        "seeds": list(config.seeds),
        "scores": list(dict.fromkeys(config.scores)),
        "held_out": runs.data.held_out,
        "n_train": len(runs.data.train),
        "n_test": len(sample.queries),
        "hardware": sorted({str(result.get("hardware")) for result in runs.results.values()}),
    }
