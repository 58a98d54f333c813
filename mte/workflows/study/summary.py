"""A study's results so far: each arm's mean and spread, and its paired differences."""

from collections.abc import Mapping, Sequence
from math import sqrt
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from mte.workflows.study.file import Cell, StudyConfig

Result = Mapping[str, Any]


def spread(by_seed: Mapping[int, float]) -> dict[str, Any]:
    """`sd` is the sample's standard deviation, which one seed does not have."""
    values = list(by_seed.values())
    return {
        "mean": fmean(values),
        "sd": stdev(values) if len(values) > 1 else None,
        "by_seed": {str(seed): value for seed, value in by_seed.items()},
    }


def paired(own: Mapping[int, float], other: Mapping[int, float]) -> dict[str, Any] | None:
    """The differences on the seeds that both have, with Student's 95% interval for their mean."""
    differences = {seed: own[seed] - other[seed] for seed in own if seed in other}
    if not differences:
        return None
    result, count = spread(differences), len(differences)
    result["interval"] = None
    if count > 1:
        margin = float(stdtrit(count - 1, 0.975)) * result["sd"] / sqrt(count)
        result["interval"] = [result["mean"] - margin, result["mean"] + margin]
    return result


def summarise(
    config: StudyConfig, cells: Sequence[Cell], results: Mapping[str, Result]
) -> list[dict[str, Any]]:
    """A row for each cell. `results` holds the finished runs by name."""

    def runs(cell: Cell, arm: str) -> dict[int, Result]:
        names = {seed: cell.run_name(seed, arm) for seed in config.seeds}
        return {seed: results[name] for seed, name in names.items() if name in results}

    rows = []
    for cell in cells:
        own = runs(cell, cell.arm)
        scores = _by_score(own)
        row: dict[str, Any] = {"group": cell.group, "point": cell.point, "arm": cell.arm}
        row["seeds"] = list(own)
        for key in ("steps", "seconds"):
            row[key] = fmean(result[key] for result in own.values()) if own else None
        row["scores"] = {name: spread(by_seed) for name, by_seed in scores.items()}
        row["against"] = {}
        for arm in cell.against:
            other = _by_score(runs(cell, arm))
            pairs = {name: paired(by_seed, other.get(name, {})) for name, by_seed in scores.items()}
            row["against"][arm] = {name: pair for name, pair in pairs.items() if pair is not None}
        rows.append(row)
    return rows


def _by_score(runs: Mapping[int, Result]) -> dict[str, dict[int, float]]:
    scores: dict[str, dict[int, float]] = {}
    for seed, result in runs.items():
        for name, value in result["scores"].items():
            scores.setdefault(name, {})[seed] = value
    return scores
