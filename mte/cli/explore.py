"""`mte explore`."""

from typing import Annotated

import typer

from mte.cli.early import check_paths
from mte.cli.evaluate import Images, ImageSize, Model, Settings


def command(
    model: Model,
    source: Images,
    out: Annotated[str, typer.Option(metavar="DIR", help="For index.html and the CSV files.")],
    settings: Settings = None,
    image_size: ImageSize = None,
) -> None:
    """Map the images, and find near-duplicates, odd images and doubtful labels."""
    check_paths(source)
    from mte.workflows.explore import explore

    explore(model, source, settings or (), out=out, image_size=image_size)
