"""`mte eval`."""

import json
import logging
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from mte.cli.pretrain import STOPPED

MODEL_HELP = (
    "A run or exported folder, a weights file, timm:NAME, hf:OWNER/NAME, pixels, or random:MODEL "
    "for that architecture untrained. Options follow it, as in MODEL#variance=measured."
)
SOURCE_HELP = "A folder, parquet or tar files, a CSV list, or hf:OWNER/NAME#SPLIT."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Images = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="key=value", help="The keys are listed in docs/reference/evaluation.md."
    ),
]
ImageSize = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="In pixels; by default the model's own.")
]

_METRICS = {"top1": "top-1", "miou": "mIoU"}
_LISTED_CLASSES = 20


def command(
    protocol: Annotated[str, typer.Argument(metavar="knn|linear|finetune|segment")],
    model: Model,
    train: Annotated[str, typer.Option(metavar="SOURCE", help=SOURCE_HELP)],
    test: Annotated[str, typer.Option(metavar="SOURCE", help="The images that are scored.")],
    settings: Settings = None,
    image_size: ImageSize = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to compare with, image by image.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keeps the results and the classifier.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a backbone by k-NN, a linear probe, fine-tuning or a segmentation probe."""
    with redirect_stdout(sys.stderr):  # libraries print too, and standard output is the result's
        from mte.core.collectives import process_index
        from mte.workflows.evaluate.evaluate import evaluate
        from mte.workflows.evaluate.finetune import Stopped

        try:
            result = evaluate(
                protocol,
                model,
                settings or (),
                train=train,
                test=test,
                image_size=image_size,
                baseline=baseline,
                out=out,
            )
        except Stopped as stop:
            logging.getLogger(__name__).info("%s", stop)
            raise typer.Exit(STOPPED) from None
    if process_index() == 0:
        print(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _lines(result: dict[str, Any]) -> list[str]:
    metric = result["metric"]
    lines = _model_lines(result, metric)
    if len(result["per_class"]) <= _LISTED_CLASSES:
        width = max(map(len, result["per_class"]))
        lines.append("  by class")
        for name, score in result["per_class"].items():
            lines.append(
                f"    {name:<{width}}  " + ("     -" if score is None else f"{score:6.2f}")
            )
    if "baseline" in result:
        difference = result["difference"]
        low, high = difference["interval"]
        verdict = (
            "no gain: it is worse" if difference["verdict"] == "loss" else difference["verdict"]
        )
        lines += _model_lines(result["baseline"], metric)
        lines.append(
            f"Against the baseline: {difference['points']:+.2f} points "
            f"(95% interval {low:+.2f} to {high:+.2f}), {verdict}"
        )
    return lines


def _model_lines(scores: dict[str, Any], metric: str) -> list[str]:
    low, high = scores["interval"]
    counts = f"{scores['n_train']:,} training and {scores['n_test']:,} test images"
    if excluded := sum(map(len, scores["excluded"].values())):
        counts += f"; {excluded:,} unreadable left out"
    rows = {_METRICS[metric]: f"{scores[metric]:.2f}  (95% interval {low:.2f} to {high:.2f})"}
    if metric == "miou":
        rows["pixels"] = f"{scores['top1']:.2f}"
    if scores.get("top5") is not None:
        rows["top-5"] = f"{scores['top5']:.2f}"
    rows["balanced"] = f"{scores['balanced']:.2f}"
    if by_k := scores.get("top1_by_k"):
        rows["by k"] = ", ".join(f"{k}: {score:.2f}" for k, score in by_k.items())
    if chosen := scores.get("chosen"):
        rows["chosen"] = f"{chosen['features']} at rate {chosen['rate']:g}"
    return [f"{scores['model']}: {counts}", *(f"  {name:<9} {text}" for name, text in rows.items())]
