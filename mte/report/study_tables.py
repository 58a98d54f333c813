"""A study's summary as tables."""

from typing import Any

from mte.evaluation.splits import MORE_IMAGES, NEW_GROUPS
from mte.evaluation.verdicts import conclusion
from mte.report.tables import Table

Row = dict[str, Any]
SCORE_NAMES = {
    "knn": "k-NN",
    "linear": "linear",
    "classifier": "classifier",
    "finetune": "fine-tuned",
    "fused": "fused k-NN",
}


def row_name(row: Row) -> str:
    point = (f"{key}={value}" for key, value in row["point"].items())
    return " ".join(filter(None, (row["group"], row["arm"], *point)))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def plan_table(plan: dict[str, Any]) -> Table:
    left = sum(len(row["seeds_left"]) for row in plan["rows"])
    return Table(
        plan["title"],
        ["arm", "steps", "seeds left"],
        [
            [
                row_name(row),
                f"the time of {row['time_of']}" if row["time_of"] else f"{row['steps']:,}",
                ", ".join(map(str, row["seeds_left"])) or "none",
            ]
            for row in plan["rows"]
        ],
        note=f"{left} runs to do. {_images(plan)}",
    )


def study_tables(summary: dict[str, Any]) -> list[Table]:
    rows, main = summary["rows"], summary["scores"]
    state = "" if summary["finished"] else "Unfinished. "
    hardware = f" Hardware: {'; '.join(summary['hardware'])}." if summary["hardware"] else ""
    tables = [
        Table(
            summary["title"],
            ["arm", "seeds", "steps", "time", *(SCORE_NAMES[name] for name in main)],
            [[row_name(row), *_effort(row), *(_mean(row, name) for name in main)] for row in rows],
            note=f"{state}Top-1 in per cent, mean ± s.d. over seeds. {_images(summary)}"
            f"{_majority(rows, main)}{hardware}",
        )
    ]
    if differences := [
        [row_name(row), arm, *(_difference(scores.get(name)) for name in main)]
        for row in rows
        for arm, scores in row["against"].items()
    ]:
        note = (
            "The mean over seeds, with its 95% t interval. An interval that holds 0 shows neither "
            "a gain nor a loss."
        )
        if scopes := {row["holds_for"] for row in rows if "holds_for" in row}:
            scope = MORE_IMAGES if MORE_IMAGES in scopes else NEW_GROUPS
            note += f" It covers the choice of test images or groups too, and holds for {scope}."
        header = ["arm", "against", *(SCORE_NAMES[name] for name in main)]
        tables.append(Table("Paired differences", header, differences, labels=2, note=note))
    every = {name for row in rows for name in row["scores"]}
    for prefix, title in (("shift_", "shifted by"), ("size_", "at other sizes, in")):
        names = sorted(
            (name for name in every if name.startswith(prefix)),
            key=lambda name: (int(name.split("_")[1]), name),
        )
        if names:
            header = ["arm", "k-NN", *(n.removeprefix(prefix).replace("_", " ") for n in names)]
            body = [[row_name(row), *(_mean(row, n) for n in ("knn", *names))] for row in rows]
            tables.append(Table(f"k-NN with the test images {title} pixels", header, body))
    return tables


def _images(summary: dict[str, Any]) -> str:
    kind = "held-out training" if summary["held_out"] else "test"
    return f"{summary['n_train']:,} images train, and {summary['n_test']:,} {kind} images score."


def _majority(rows: list[Row], scores: list[str]) -> str:
    if not (known := [row for row in rows if "majority" in row]):
        return ""
    beaten = (
        r for r in known if max(r["scores"][name]["mean"] for name in scores) <= r["majority"]
    )
    names = ", ".join(map(row_name, beaten))
    remark = f" These do not beat the commonest class: {names}." if names else ""
    folds = " They are cross-validated among themselves." if known[0].get("folds") else ""
    return f"{folds} Always naming the commonest class scores {known[0]['majority']:.2f}.{remark}"


def _effort(row: Row) -> list[str]:
    if not row["seeds"]:
        return ["0", "–", "–"]
    return [str(len(row["seeds"])), f"{row['steps']:,.0f}", duration(row["seconds"])]


def _mean(row: Row, name: str) -> str:
    if (score := row["scores"].get(name)) is None:
        return "–"
    return f"{score['mean']:.2f}" + ("" if score["sd"] is None else f" ± {score['sd']:.2f}")


def _difference(paired: Row | None) -> str:
    if paired is None:
        return "–"
    if paired["interval"] is None:
        return f"{paired['mean']:+.2f} (one seed)"
    low, high = paired["interval"]
    said = f", {conclusion(paired)}" if "verdict" in paired else ""
    return f"{paired['mean']:+.2f} ({low:+.2f} to {high:+.2f}){said}"
