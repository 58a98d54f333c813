"""`mte embed`."""

from typing import Annotated

import typer

from mte.cli.early import check_paths
from mte.cli.evaluate import Images, ImageSize, Model, Settings


def command(
    model: Model,
    source: Images,
    out: Annotated[str, typer.Option(metavar="FILE", help="A new .npz or .parquet file.")],
    settings: Settings = None,
    image_size: ImageSize = None,
) -> None:
    """Write each image's features to a file."""
    check_paths(source)

    from mte.workflows.evaluate.embed import embed

    embed(model, source, settings or (), out=out, image_size=image_size)
