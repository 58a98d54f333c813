"""Gives a study's cells the settings that its folder has stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mte import migrations
from mte.core.config import flatten
from mte.recipe.loading import PATHS, Recipe, departures, recipe_values, say_what_is_kept
from mte.recipe.stored import Beginning, Stored, stored_in_run
from mte.workflows.study.file import Cell
from mte.workflows.study.folder import Result, StudyFolder


def continued(cells: list[Cell], folder: StudyFolder) -> list[Cell]:
    """A cell without a result follows those that have begun, so that its runs compare with them."""
    results = folder.results()
    finished = [_of_result(cell, results, folder) for cell in cells]
    begun = [
        (cell, stored)
        for cell, own in zip(cells, finished, strict=True)
        if (stored := own or _of_run(cell, folder)) is not None
    ]
    if begun:
        say_what_is_kept(replace(begun[0][1], folder=folder.path), lambda: begun[0][0].recipe)
    return [
        replace(cell, stored=own or _following(cell, begun))
        for cell, own in zip(cells, finished, strict=True)
    ]


def _of_result(cell: Cell, results: Mapping[str, Result], folder: StudyFolder) -> Stored | None:
    found = (x for name, x in results.items() if name == cell.run_name(x.get("seed", 0)))
    if (result := next(found, None)) is None:
        return None
    settings = {key: value for key, value in result["settings"].items() if _is_setting(key)}
    settings |= migrations.study_reading(result, cell.recipe.data)
    return Stored(folder.file, settings, Beginning(**result.get("begun", {})))


def _of_run(cell: Cell, folder: StudyFolder) -> Stored | None:
    runs = (stored_in_run(folder.run(cell.run_name(seed))) for seed in cell.seeds)
    return None if cell.time_of else next(filter(None, runs), None)  # its length is worked out


def _following(cell: Cell, begun: list[tuple[Cell, Stored]]) -> Stored | None:
    """Today's settings, but for those in which a cell of the same recipe keeps others."""
    today = cell.recipe
    alike = [pair for pair in begun if pair[0].recipe.begun.recipe == today.begun.recipe]
    if not alike:
        return None
    other, stored = next((pair for pair in alike if pair[0] is cell), alike[0])
    own, theirs = _settings(today), _settings(other.recipe)
    kept = {
        key: value
        for key, value in departures(stored, other.recipe).items()
        if own.get(key) == theirs.get(key) and key not in stored.begun.written and _is_setting(key)
    }
    beginning = replace(today.begun, superseded=stored.begun.superseded)
    return Stored(stored.folder, own | kept, beginning) if kept else None


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, value in flatten(recipe_values(recipe)).items() if _is_setting(key)}


def _is_setting(key: str) -> bool:
    """A result holds fingerprints in the place of paths, and facts beside its settings."""
    return (
        key.partition(".")[0] in Recipe.model_fields
        and "#" not in key
        and key not in (*PATHS, "seed")
    )
