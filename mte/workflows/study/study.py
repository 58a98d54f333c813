"""`mte.study`"""

import logging
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import sleep
from typing import Any
from uuid import uuid4

from mte.core.errors import UserError
from mte.core.messages import called_by_user
from mte.core.overrides import Overrides
from mte.engine.parallel.launch import on_main, start_processes
from mte.engine.run.folder import FolderInUseError
from mte.engine.signals import stop_requests
from mte.workflows.study.continuing import continued
from mte.workflows.study.data import StudyData
from mte.workflows.study.distinct import check_distinct
from mte.workflows.study.file import Cell, StudyConfig, every_run, read_study
from mte.workflows.study.folder import StudyFolder
from mte.workflows.study.runs import StudyRuns, local_models
from mte.workflows.study.summary import summarise

logger = logging.getLogger(__name__)

_PATIENCE = 2  # seconds between two looks at a run that another command is doing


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
    config, cells = read_study(file, overrides)
    if out is None and not dry_run:
        raise UserError("The study needs a folder. Add --out DIR, or --dry-run to see its runs.")
    # A dry run without one plans for a folder that does not exist.
    folder = StudyFolder(Path(uuid4().hex if out is None else out).expanduser())
    folder.check(name := Path(file).stem)
    cells = continued(cells, folder)
    config = _tuned_fairly(config, folder)
    recipes = [cell.recipe for cell in cells]  # a mistake in any is refused before data is read
    check_distinct(cells, folder)
    start_processes(recipes[0].train.device)
    runs = _with_inputs(config, cells, folder)
    plan = [_plan(runs, cell) for cell in cells]
    if dry_run:
        return _heading(name, runs) | {"rows": plan}

    def publish() -> dict[str, Any]:
        summary = _heading(name, runs) | {"rows": summarise(cells, runs.results)}
        on_main(lambda: folder.write(summary, runs.results))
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
            f"{len(failed)} of {len(every_run(cells))} runs failed; "
            f"{folder.path / 'table.md'} has the rest. The same command tries them again. "
            f"The first was {failed[0]}"
        )
    return summary


def _tuned_fairly(config: StudyConfig, folder: StudyFolder) -> StudyConfig:
    """A study that has results on data.val keeps to those images, so that its runs compare."""
    stored = folder.read()
    has_points = any(result.get("point") for result in stored.get("runs", {}).values())
    tuned_on_val = has_points and not stored.get("held_out")
    if config.held_out or tuned_on_val or not any(config.grids_by_group().values()):
        return config
    logger.info(
        "A grid chooses settings, so it is scored on a tenth of data.train, not on data.val."
    )
    return config.model_copy(update={"held_out": 0.1})


def _with_inputs(config: StudyConfig, cells: list[Cell], folder: StudyFolder) -> StudyRuns:
    """A study that has finished needs neither its images nor its models."""
    try:
        return StudyRuns(config, cells, folder, StudyData.open(config, cells), local_models(cells))
    except UserError as error:
        results = folder.results()
        wanted = (results.get(cell.run_name(seed), {}) for cell, seed in every_run(cells))
        if any(result.get("scoring") != config.scoring() for result in wanted):
            raise
        logger.info(f"{error}\nThe study has finished, so these are the results that it stored.")
        return StudyRuns(config, cells, folder)


def _complete_all(
    runs: StudyRuns, publish: Callable[[], Any], stop_requested: Callable[[], bool]
) -> list[str]:
    """Returns why each run that failed did."""
    failed = []
    order = every_run(runs.cells)
    waiting, elsewhere = deque(enumerate(order, 1)), set()
    while waiting and not stop_requested():
        number, (cell, seed) = turn = waiting.popleft()
        if runs.recall(cell, seed):  # looked for again, since another command may share the folder
            continue
        if (run := cell.run_name(seed)) in elsewhere:
            sleep(_PATIENCE)
        else:
            logger.info("Run %d of %d: %s", number, len(order), run)
        # Its length depends on those of earlier runs.
        is_held_up = cell.time_of and any(n < number and s == seed for n, (_, s) in waiting)
        try:
            if is_held_up or runs.is_in_use(cell, seed):
                raise FolderInUseError
            if not runs.complete(cell, seed):
                break
        except FolderInUseError:
            if run not in elsewhere:
                logger.info("%s has to wait for another command that shares the folder.", run)
            elsewhere.add(run)
            waiting.append(turn)
        except UserError as error:  # one that diverges must not hold up the rest
            logger.warning("%s failed: %s", run, error)
            failed.append(f"{run}: {error}")
        else:
            scores = runs.results[run]["scores"].items()
            logger.info("%s: %s", run, ", ".join(f"{key} {score:.2f}" for key, score in scores))
            publish()
    return failed


def _plan(runs: StudyRuns, cell: Cell) -> dict[str, Any]:
    seeds = cell.seeds
    left = [seed for seed in seeds if not runs.recall(cell, seed)]
    try:
        steps = runs.check(cell, left) if left else runs.results[cell.run_name(seeds[0])]["steps"]
    except UserError as error:
        raise UserError(f"In {cell.run_name(left[0])}: {error}") from None
    row = {"group": cell.group, "point": cell.point, "arm": cell.arm}
    return row | {"steps": steps, "time_of": cell.time_of, "seeds_left": left}


def _heading(name: str, runs: StudyRuns) -> dict[str, Any]:
    config, data = runs.config, runs.data
    if data is None:
        stored = runs.folder.read()
        images = {key: stored.get(key) for key in ("held_out", "n_train", "n_test")}
    else:
        images = {
            "held_out": data.held_out,
            "n_train": len(data.train),
            "n_test": len(data.sample.queries),
        }
    return {
        "name": name,
        "title": config.title or name,
        "finished": len(runs.results) == len(every_run(runs.cells)),
        "seeds": list(dict.fromkeys(seed for _, seed in every_run(runs.cells))),
        "scores": list(dict.fromkeys(config.scores)),
        **images,
        "hardware": sorted({str(result.get("hardware")) for result in runs.results.values()}),
    }
