"""`mte eval`."""

import json
import logging
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mte.cli.early import check_paths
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
    str | None,
    typer.Option(
        metavar="N", help="In pixels, as 224 or HEIGHT,WIDTH; by default the model's own."
    ),
]

_METRICS = {"top1": "top-1", "miou": "mIoU"}
_LISTED_CLASSES = 20


_SHARED_KEYS = "seed, label_fraction, check_overlap, device, images_per_pass and data.*"
_PROBE_KEYS = "rates, held_out, train.epochs, train.steps, train.batch_size"
PROTOCOLS = {
    "knn": ("Score a backbone by its nearest neighbours.", "k, temperature, folds"),
    "linear": ("Train a linear classifier on frozen features.", f"mode, {_PROBE_KEYS}, folds"),
    "finetune": (
        "Train the whole backbone on the labels.",
        "preset, folds, backbone.drop_path, objective.*, optimizer.*, train.*, views.*, mte.*",
    ),
    "segment": ("Train a linear classifier on frozen patches.", f"ignore, patches, {_PROBE_KEYS}"),
}


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Help for the protocol that was named, if one was."""
        if (protocol := ctx.meta.get("protocol")) is not None:
            summary, keys = PROTOCOLS[protocol]
            self.help = f"{summary}\n\nIts keys are {keys}, {_SHARED_KEYS}."
        else:
            self.help = "\n\n".join(f"{name}: {text}" for name, (text, _) in PROTOCOLS.items())
        super().format_help(ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["protocol"] = next((word for word in args if word in PROTOCOLS), None)
        return super().parse_args(ctx, args)


def command(
    protocol: Annotated[str, typer.Argument(metavar="knn|linear|finetune|segment")],
    model: Model,
    train: Annotated[str, typer.Option(metavar="SOURCE", help=SOURCE_HELP)],
    settings: Settings = None,
    test: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Without it, --train's labels are split.")
    ] = None,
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
    check_paths(train, test)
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
        print(json.dumps(result) if as_json else "\n".join(score_lines(result)))


def score_lines(result: dict[str, Any]) -> list[str]:
    from mte.backbones.sizes import show_size
    from mte.evaluation.verdicts import remarks

    metric = result["metric"]
    lines = _model_lines(result, metric)
    if len(result["per_class"]) <= _LISTED_CLASSES:
        width = max(map(len, result["per_class"]))
        lines.append("  by class")
        for name, score in result["per_class"].items():
            lines.append(
                f"    {name:<{width}}  " + ("     -" if score is None else f"{score:6.2f}")
            )
    lines += remarks(result)
    if "baseline" in result:
        difference = result["difference"]
        verdict = difference["words"]
        if difference["sizes_differ"]:
            sides = (show_size(scores["image_size"]) for scores in (result, result["baseline"]))
            verdict += ", but at {} pixels against {}".format(*sides)
            size = difference["common_size"]
            verdict += f". Add --image-size {size if isinstance(size, int) else show_size(size)}"
        lines += _model_lines(result["baseline"], metric)
        lines.append(f"Against the baseline: {verdict}")
    return lines


def _model_lines(scores: dict[str, Any], metric: str) -> list[str]:
    low, high = scores["interval"]
    counts = f"{scores['n_train']:,} training and {scores['n_test']:,} test images"
    if folds := scores["folds"]:
        counts = f"{scores['n_test']:,} labelled images, cross-validated in {folds} folds"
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
