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
) -> None:
    """Write a backbone for use without this package, check it, and print how to load it."""
    from mte.workflows.export import export_backbone

    print(export_backbone(model, format=format, out=out, image_size=image_size)["snippet"])
