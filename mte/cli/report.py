"""`mte report`"""

from typing import Annotated

import typer

from mte.cli.analyze import Test, Train


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run, or several.")],
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="By default RUN/report.html; for several, report.html."),
    ] = None,
    images: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The size of the bank; 0 gives only the curves."),
    ] = None,
    train: Train = None,
    test: Test = None,
) -> None:
    """Write one HTML page with the curves, neighbours, maps and analyses of runs."""
    from mte.workflows.analysis.report import write_report

    write_report(*runs, out=out, images=images, train=train, test=test)
