"""Refuses a study that would compare a run with itself, and report that a key does not matter."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from mte.core.config import flatten
from mte.core.errors import UserError
from mte.recipe.idle import chosen_later, idle_keys
from mte.recipe.loading import AUTO
from mte.workflows.study.file import Cell
from mte.workflows.study.folder import StudyFolder


def check_distinct(cells: list[Cell], folder: StudyFolder) -> None:
    """Arms may be equal at some points of a grid, and a grid's key may miss some arms."""
    begun = [(row["group"], row["point"], row["arm"]) for row in folder.read().get("rows", [])]
    groups: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        groups[cell.group][cell.arm].append(cell)  # every arm has the points in the same order
    for group, arms in groups.items():
        where = f" in the group '{group}'" if group else ""
        for cell, *_ in arms.values():
            if (group, cell.point, cell.arm) in begun:
                continue  # what a folder has begun, it may finish
            for key in cell.point:
                if all(key in _unread(each) for arm in arms.values() for each in arm):
                    raise UserError(f"The grid would repeat its runs{where}. {_why(cell, [key])}")
            for other in cell.against:
                if list(map(_effective, arms[cell.arm])) == list(map(_effective, arms[other])):
                    theirs = _values(arms[other][0])
                    differing = [key for key, own in _values(cell).items() if own != theirs[key]]
                    raise UserError(
                        f"The arms '{other}' and '{cell.arm}' would train the same{where}. "
                        + _why(cell, differing)
                    )


def _values(cell: Cell) -> dict[str, Any]:
    values = flatten(cell.recipe.model_dump(mode="json"))
    return values | dict.fromkeys(chosen_later(cell.recipe), AUTO)


def _unread(cell: Cell) -> set[str]:
    return {key for idle in idle_keys(cell.recipe) for key in idle.keys}


def _effective(cell: Cell) -> tuple[dict[str, Any], str | None, bool]:
    return _values(cell) | dict.fromkeys(_unread(cell)), cell.time_of, cell.untrained


def _why(cell: Cell, keys: Collection[str]) -> str:
    for switch, reason, idle in idle_keys(cell.recipe):
        if found := sorted(idle.intersection(keys)):
            return (
                f"{reason}, so these keys have no effect: {', '.join(found)}. "
                f"Change {switch} in the study's `settings`, or leave this comparison out."
            )
    return "Their keys only repeat the recipe's values. Give one of them another value."
