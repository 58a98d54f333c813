"""`mte export`."""

from pathlib import Path
from typing import Annotated

import typer

MODEL_HELP = (
    "A run folder, an exported folder, a weights file, timm:NAME or hf:OWNER/NAME. "
    "Options follow it, as in checkpoint.pth#heads=12 or RUN#variance=measured."
)


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    format: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="timm, transformers, onnx or pt2.")
    ],
    out: Annotated[Path, typer.Option(help="A folder, or a file that ends in .onnx or .pt2.")],
    image_size: Annotated[
        str | None, typer.Option(metavar="N", help="Export at this size: 224, or 96,128.")
    ] = None,
    head: Annotated[
        bool,
        typer.Option("--head", help="Include the classifier that `mte fit` or `eval` saved."),
    ] = False,
) -> None:
    """Write a backbone or a classifier for use without this package, and print how to run it."""
    from mte.workflows.export import export_backbone

    result = export_backbone(model, format=format, out=out, image_size=image_size, head=head)
    print(result["snippet"])
