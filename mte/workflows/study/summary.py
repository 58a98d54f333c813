"""A study's results so far: each arm's mean and spread, and its paired differences."""

from collections.abc import Mapping, Sequence
from math import hypot
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mte.evaluation.scores import comparison, margin, widening
from mte.evaluation.splits import MORE_IMAGES, NEW_GROUPS
from mte.evaluation.verdicts import concluded
from mte.workflows.study.file import Cell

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
    result, points = spread(differences), np.array(list(differences.values()))
    reach = margin(points, np.arange(len(points)))
    ends = [result["mean"] - reach, result["mean"] + reach]
    return result | {"interval": ends if len(points) > 1 else None}


def _judged(
    pair: dict[str, Any], runs: Sequence[tuple[Result, Result]], name: str
) -> dict[str, Any]:
    """With its verdict, and an interval that covers the choice of test images as well."""
    every = [run for both in runs for run in both]
    accounted = all("hits" in run.get("accounts", {}).get(name, ()) for run in every)
    if pair["interval"] is None or not accounted:
        return pair
    own, other = ([both[side]["accounts"][name] for both in runs] for side in (0, 1))
    (_, sizes), *_ = by_unit = [_by_unit(run, name) for run in every]
    if not all(np.array_equal(sizes, each) for _, each in by_unit):
        return pair  # they learnt other labels, and so were scored on other images
    points = np.mean([a - b for (a, _), (b, _) in zip(by_unit[::2], by_unit[1::2], strict=True)], 0)
    sampling = widening(own[0]["groups"], own[0]["folds"]) * margin(
        points, np.arange(len(sizes)), sizes
    )
    mean, reach = pair["mean"], hypot(pair["interval"][1] - pair["mean"], sampling)
    changes = np.array([a["balanced"] - b["balanced"] for a, b in zip(own, other, strict=True)])
    falls = bool(changes.mean() + margin(changes, np.arange(len(changes))) < 0)
    beats = fmean(run["scores"][name] for run, _ in runs) > own[0]["majority"]
    scope = NEW_GROUPS if all(x["holds_for"] == NEW_GROUPS for x in own + other) else MORE_IMAGES
    difference = comparison(mean, mean - reach, mean + reach, sizes)
    return pair | concluded(difference, scope, beats, falls)


def _by_unit(run: Result, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The score and the size of each group, or else of each image."""
    account = run["accounts"][name]
    if groups := account["per_group"]:
        scores, sizes = np.array([[groups[g], run["group_sizes"][g]] for g in sorted(groups)]).T
        return scores, sizes
    hits = np.unpackbits(
        np.frombuffer(bytes.fromhex(account["hits"]), np.uint8), count=run["n_test"]
    )
    return 100.0 * hits, np.ones(len(hits))


def summarise(cells: Sequence[Cell], results: Mapping[str, Result]) -> list[dict[str, Any]]:
    """A row for each cell. `results` holds the finished runs by name."""

    def runs(cell: Cell, arm: str) -> dict[int, Result]:
        names = {seed: cell.run_name(seed, arm) for seed in cell.seeds}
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
            theirs = runs(cell, arm)
            other, both = _by_score(theirs), [(own[s], theirs[s]) for s in own if s in theirs]
            pairs = {name: paired(by_seed, other.get(name, {})) for name, by_seed in scores.items()}
            row["against"][arm] = {
                name: _judged(pair, both, name) for name, pair in pairs.items() if pair is not None
            }
        if accounts := [each for run in own.values() for each in run.get("accounts", {}).values()]:
            row |= {key: accounts[0][key] for key in ("majority", "holds_for", "folds")}
        rows.append(row)
    return rows


def _by_score(runs: Mapping[int, Result]) -> dict[str, dict[int, float]]:
    scores: dict[str, dict[int, float]] = {}
    for seed, result in runs.items():
        for name, value in result["scores"].items():
            scores.setdefault(name, {})[seed] = value
    return scores
