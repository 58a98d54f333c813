"""Refuses a study that would compare a run with itself, and so wrongly find no gain."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from mte.core.config import flatten
from mte.core.errors import UserError
from mte.recipe.idle import chosen_later, idle_keys
from mte.recipe.loading import AUTO
from mte.workflows.study.file import Cell
from mte.workflows.study.folder import StudyFolder

_Arms = dict[str, list[Cell]]  # a group's cells by arm, with the points in the same order


def check_distinct(cells: list[Cell], folder: StudyFolder) -> None:
    """What the folder has begun is exempt, so that it can finish."""
    begun = [(row["group"], row["point"], row["arm"]) for row in folder.read().get("rows", [])]
    groups: dict[str, _Arms] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        groups[cell.group][cell.arm].append(cell)
    for group, arms in groups.items():
        where = f" in the group '{group}'" if group else ""
        for cell, *_ in arms.values():
            if (group, cell.point, cell.arm) not in begun:
                _check_grid(cell, arms, where)
                _check_arm(cell, arms, where)


def _check_grid(cell: Cell, arms: _Arms, where: str) -> None:
    """A key needs an effect in only one of the arms."""
    for key in cell.point:
        if all(key in _unread(each) for arm in arms.values() for each in arm):
            raise UserError(f"The grid would repeat its runs{where}. {_why(cell, [key])}")


def _check_arm(cell: Cell, arms: _Arms, where: str) -> None:
    """Two arms need to differ at only one point of the grid."""
    own = list(map(_effective, arms[cell.arm]))
    for other in cell.against:
        if own == list(map(_effective, arms[other])):
            theirs = _values(arms[other][0])
            differing = [key for key, value in _values(cell).items() if value != theirs[key]]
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
