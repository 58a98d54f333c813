"""The page's plots. No text of the user's enters them: legends and titles are in the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from mte.report.content import RunContent
from mte.report.pictures import figure_uri
from mte.report.style import COLOURS, MUTED, plot_style

_MOST_POINTS = 300
_MARKED_POINTS = 25

# Each figure of metrics.jsonl that is drawn, with its title and how to read it.
PROGRESS = {
    "knn": ("k-NN accuracy", "Top-1 in per cent on data.val."),
    "loss": ("Loss", "No guide to quality, and not comparable between recipes."),
    "lr": ("Learning rate", "Before any layer-wise decay."),
    "images_per_second": ("Images per second", "Over all processes."),
}
HEALTH = {
    "feature_spread": ("Feature spread", "0 when every image gets the same features."),
    "rankme": ("RankMe", "The directions that a batch's features use."),
    "grad_norm": ("Gradient norm", "Before clipping. Spikes come before divergence."),
    "data_wait": ("Waiting for data", "The share of the time. If it is high, add workers."),
    "save_wait": ("Waiting for checkpoints", "If it is high, raise train.checkpoint_every."),
    "teacher_entropy": ("Teacher's entropy", "Collapse at 0, and at ln(prototypes)."),
    "prototypes_in_use": ("Prototypes in use", "As a share of those that a batch could use."),
}


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    uri: str


def series(records: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """(points, 2): steps and values, with that of step 0 if there is one."""
    points = [(0, records[0].get(f"{key}_start"))] if records else []
    points += [(record["step"], record.get(key)) for record in records]
    numbers = [point for point in points if isinstance(point[1], int | float)]
    return np.array(numbers, dtype=float).reshape(-1, 2)


def curve_charts(runs: Sequence[RunContent], figures: dict[str, tuple[str, str]]) -> list[Chart]:
    charts = []
    for key, (title, note) in figures.items():
        curves = [series(run.records, key) for run in runs]
        if not any(map(len, curves)):
            continue
        with plot_style():
            figure, axes = _new_plot("step")
            for index, points in enumerate(curves):
                _draw_curve(axes, points, COLOURS[index % len(COLOURS)])
            pixels = {(run.summary or {}).get("knn_pixels") for run in runs} - {None}
            if key == "knn" and len(pixels) == 1:
                _draw_level(axes, pixels.pop(), "raw pixels")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            charts.append(Chart(title, note, figure_uri(figure)))
    return charts


def analysis_charts(analysis: dict[str, Any]) -> dict[str, str]:
    """Under the names of the tables that they illustrate."""
    plots, tokens = {}, analysis.get("tokens", {})
    with plot_style():
        if fused := tokens.get("knn_by_count"):
            plots["fusion"], axes = _new_plot("auxiliary tokens fused")
            axes.plot(range(1, len(fused) + 1), fused, "o-", color=COLOURS[0], markersize=4)
            _draw_level(axes, tokens["knn"]["global"], "global token")
        if by_block := analysis.get("position_correlation"):
            plots["position"], axes = _new_plot("block")
            axes.bar([int(block) for block in by_block], list(by_block.values()), color=COLOURS[0])
            axes.set(ylim=(-1, 1))
        if shifts := analysis.get("shifts"):
            plots["shifts"], axes = _new_plot("shift in pixels")
            points = sorted({0: analysis["knn"], **{int(k): v for k, v in shifts.items()}}.items())
            axes.plot(*zip(*points, strict=True), "o-", color=COLOURS[0], markersize=4)
        if analysis.get("sizes"):
            plots["sizes"], axes = _new_plot("image height in pixels")
            _draw_sizes(axes, analysis)
        return {name: figure_uri(figure) for name, figure in plots.items()}


def answering_chart(hits: np.ndarray) -> str:
    """From whether each answer is right, the surest first."""
    counts = np.unique(np.linspace(len(hits) / 20, len(hits), _MOST_POINTS).round().clip(1))
    points = 100 * np.stack([counts / len(hits), hits.cumsum()[counts.astype(int) - 1] / counts], 1)
    with plot_style():
        figure, axes = _new_plot("images answered, in per cent")
        _draw_curve(axes, points, COLOURS[0])
        axes.set(xlim=(0, 102), ylim=(max(-1, points[:, 1].min() - 10), 101), ylabel="accuracy")
        return figure_uri(figure)


def _new_plot(x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(3.4, 2.2))
    axes = figure.add_axes((0.17, 0.2, 0.79, 0.73), xlabel=x_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    axes.grid(axis="y")
    return figure, axes


def _draw_curve(axes: Axes, points: np.ndarray, colour: str) -> None:
    """A long curve is drawn as means, with a band to the extremes so that no spike is lost."""
    if len(points) > _MOST_POINTS:
        parts = np.array_split(points, _MOST_POINTS)
        points = np.array([part.mean(0) for part in parts])
        low, high = ([extreme(part[:, 1]) for part in parts] for extreme in (np.min, np.max))
        axes.fill_between(points[:, 0], low, high, color=colour, alpha=0.2, linewidth=0)
    marker = "o" if len(points) <= _MARKED_POINTS else ""
    axes.plot(*points.T, color=colour, linewidth=1.4, marker=marker, markersize=3.5)


def _draw_level(axes: Axes, level: Any, label: str) -> None:
    axes.axhline(level, color=MUTED, linestyle="--", linewidth=1, label=label)
    axes.legend(fontsize=8)


def _draw_sizes(axes: Axes, analysis: dict[str, Any]) -> None:
    trained = (analysis["image_size"][0], analysis["knn"])
    for colour, kind in zip(COLOURS, ("off", "constant", "measured"), strict=False):
        points = [(int(side), row[kind]) for side, row in analysis["sizes"].items() if kind in row]
        if points:
            sides, scores = zip(*sorted([trained, *points]), strict=True)
            label = "uncorrected" if kind == "off" else kind
            axes.plot(sides, scores, "o-", color=colour, markersize=4, label=label, alpha=0.85)
    axes.legend(fontsize=8)
