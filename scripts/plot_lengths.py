"""Draw the scores of `studies/long.yaml` against training time.

python scripts/plot_lengths.py studies/results/long
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mte.report.study_tables import Row
from mte.report.style import COLOURS, plot_style

OBJECTIVES = {"mocov3": "MoCo v3", "dino": "DINO"}
SCORES = {"knn": "k-NN", "linear": "Linear probe", "finetune": "Fine-tuned on 1% of the labels"}
ARMS = {"baseline": "No MTE", "pooled": "Pooled tokens alone", "all": "All of MTE"}
# The baseline's steps in a minute on an idle core. The runs' own times include other work.
STEPS_A_MINUTE = {"mocov3": 1093 * 60 / 128, "dino": 1069 * 60 / 128}
NUDGES = {"baseline": 1, "pooled": 0.975, "all": 1.025}  # so that the bars do not hide each other
ARM_COLOURS = {"baseline": COLOURS[-1], "pooled": COLOURS[0], "all": COLOURS[1]}


def draw_arm(axes: Axes, rows: list[Row], arm: str, score: str, pace: float) -> None:
    """A bar is the interval of the difference from the baseline, placed around the arm's mean."""
    lengths = {row["group"]: row["steps"] / pace for row in rows if row["arm"] == "baseline"}
    rows = sorted((row for row in rows if row["arm"] == arm), key=lambda row: row["steps"])
    minutes = [lengths[row["group"]] * NUDGES[arm] for row in rows]
    means = [row["scores"][score]["mean"] for row in rows]
    style: dict[str, Any] = {"color": ARM_COLOURS[arm], "markersize": 4}
    axes.plot(minutes, means, "o-", label=ARMS[arm], **style)
    for row, x, mean in zip(rows, minutes, means, strict=True):
        gain = row["against"].get("baseline", {}).get(score, {})
        if gain.get("interval"):
            reach = gain["interval"][1] - gain["mean"]
            axes.errorbar(x, mean, yerr=reach, capsize=3, linewidth=1, **style)


def lengths_plot(rows: list[Row]) -> Figure:
    """A row of panels for each objective. A group is named OBJECTIVE_LENGTH."""
    by_objective: dict[str, list[Row]] = {}
    for row in rows:
        if row["seeds"]:
            by_objective.setdefault(row["group"].split("_")[0], []).append(row)
    figure = Figure(figsize=(10, 0.6 + 2.9 * len(by_objective)), layout="constrained")
    grid = figure.subplots(len(by_objective), len(SCORES), sharex=True, squeeze=False)
    for panels, (objective, own) in zip(grid, by_objective.items(), strict=True):
        panels[0].set_ylabel(f"{OBJECTIVES[objective]}: top-1 in per cent")
        for axes, score in zip(panels, SCORES, strict=True):
            for arm in ARMS:
                draw_arm(axes, own, arm, score, STEPS_A_MINUTE[objective])
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.grid(axis="y")
    for top, bottom, title in zip(grid[0], grid[-1], SCORES.values(), strict=True):
        top.set_title(title)
        bottom.set_xlabel("Minutes of pretraining on one core")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the study's folder, which gets lengths.png")
    folder = parser.parse_args().folder
    rows = json.loads((folder / "study.json").read_text(encoding="utf-8"))["rows"]
    with plot_style():
        lengths_plot(rows).savefig(folder / "lengths.png", dpi=130)


if __name__ == "__main__":
    main()
