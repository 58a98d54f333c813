"""`mte fit`."""

import json
import logging
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from mte.cli.early import check_paths, check_settings
from mte.cli.evaluate import Images, score_lines
from mte.cli.pretrain import STOPPED

_KEYS = "Such as backbone.weights, views.size, train.steps or data.*. See `mte recipes fit`."


def command(
    source: Images,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="Gets the classifier. Give it again to continue.")
    ],
    settings: Annotated[list[str] | None, typer.Argument(metavar="key=value", help=_KEYS)] = None,
    test: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Without it, some of the labels give the score."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Make a classifier from many images and a few labels, and say which to label next."""
    check_paths(source, test)
    check_settings(settings or ())
    with redirect_stdout(sys.stderr):  # libraries print too, and standard output is the result's
        from mte.core.collectives import process_index
        from mte.workflows.evaluate.finetune import Stopped
        from mte.workflows.fit.fit import fit

        try:
            result = fit(source, settings or (), test=test, out=out)
        except Stopped as stop:
            logging.getLogger(__name__).info("%s", stop)
            raise typer.Exit(STOPPED) from None
    if process_index() == 0:
        lines = [*(score_lines(result) if "top1" in result else ()), *result["notes"]]
        print(json.dumps(result) if as_json else "\n".join(lines))
