"""A study in one picture: every seed's score, the paired differences, and the time."""

from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mte.report.study_tables import SCORE_NAMES, Row, duration, row_name
from mte.report.style import COLOURS, MUTED, plot_style


def study_plot(summary: dict[str, Any]) -> Figure:
    """Two panels for each score, and one for the time. A line is an arm."""
    rows = [row for row in summary["rows"] if row["seeds"]]
    scores, places = summary["scores"], _places(rows)
    arms = list(dict.fromkeys(row["arm"] for row in summary["rows"]))
    colours = {arm: COLOURS[index % len(COLOURS)] for index, arm in enumerate(arms)}
    with plot_style():
        size = (4 + 5 * len(scores), 1.5 + 0.32 * (places[-1] + 1))
        figure = Figure(figsize=size, layout="constrained")
        ratios = [*[3, 3] * len(scores), 2]
        *panels, time = figure.subplots(1, len(ratios), sharey=True, width_ratios=ratios)
        for name, own, paired in zip(scores, panels[::2], panels[1::2], strict=True):
            for place, row in zip(places, rows, strict=True):
                _draw_score(own, place, row["scores"][name], colours[row["arm"]])
                _draw_differences(paired, place, row, name, colours)
            own.set_xlabel(f"{SCORE_NAMES[name]} %: seeds, mean ± s.d.")
            paired.set_xlabel("paired difference, 95% interval")
            paired.axvline(0, color=MUTED, linewidth=1)
            if entries := dict(zip(*paired.get_legend_handles_labels()[::-1], strict=True)):
                legend = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "fontsize": 8}
                paired.legend(entries.values(), entries, **legend)
        seconds = [row["seconds"] for row in rows]
        bars = time.barh(places, seconds, 0.55, color=[colours[row["arm"]] for row in rows])
        time.bar_label(bars, [duration(value) for value in seconds], padding=3, fontsize=8)
        time.set(xlabel="training time", xticks=[], xlim=(0, 1.6 * max(*seconds, 0.1)))
        time.set(yticks=places, ylim=(places[-1] + 0.6, -0.6))
        panels[0].set_yticklabels([row_name(row) for row in rows])
        for axes in (*panels, time):
            axes.grid(axis="y")
            axes.tick_params(axis="y", length=0)
        figure.suptitle(summary["title"], x=0.01, ha="left", fontweight="bold")
    return figure


def _places(rows: list[Row]) -> list[float]:
    """Down the page, with a gap before each group and each point of the grid."""
    places = [0.0]
    for above, row in pairwise(rows):
        together = (above["group"], above["point"]) == (row["group"], row["point"])
        places.append(places[-1] + (1 if together else 1.5))
    return places


def _draw_score(axes: Axes, place: float, score: Row, colour: str) -> None:
    values = list(score["by_seed"].values())
    axes.plot(values, [place] * len(values), "o", color=colour, alpha=0.35, markersize=5)
    axes.errorbar(score["mean"], place, xerr=score["sd"], fmt="|", color=colour, markersize=11)


def _draw_differences(
    axes: Axes, place: float, row: Row, name: str, colours: dict[str, str]
) -> None:
    """Each in the colour of the arm that it is taken against."""
    pairs = {arm: scores[name] for arm, scores in row["against"].items() if name in scores}
    for index, (arm, pair) in enumerate(pairs.items()):
        height = place + 0.3 * (index - (len(pairs) - 1) / 2)
        style: dict[str, Any] = {"color": colours[arm], "markersize": 4}
        axes.plot(pair["mean"], height, "D", label=f"against {arm}", **style)
        if pair["interval"] is not None:
            axes.plot(pair["interval"], [height, height], **style)
