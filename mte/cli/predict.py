"""`mte predict`."""

from typing import Annotated

import typer

from mte.cli.early import check_paths
from mte.cli.evaluate import Images, Settings


def command(
    classifier: Annotated[
        str,
        typer.Argument(
            metavar="CLASSIFIER", help="The --out folder of `mte fit`, `eval linear` or `finetune`."
        ),
    ],
    source: Images,
    out: Annotated[str, typer.Option(metavar="FILE", help="A new .csv file.")],
    settings: Settings = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for every class.")
    ] = False,
) -> None:
    """Classify images with a saved classifier, and flag the unfamiliar ones."""
    check_paths(source)

    from mte.workflows.evaluate.predict import predict

    predict(classifier, source, settings or (), out=out, probabilities=probabilities)
