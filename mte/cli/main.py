"""The `mte` command. Command modules import heavy libraries only once they are called."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from mte import __version__
from mte.cli import (
    analyze,
    check,
    embed,
    evaluate,
    explore,
    export,
    fit,
    inspect,
    predict,
    pretrain,
    recipes,
    report,
    study,
)
from mte.cli.process import keep_freed_memory, limit_spinning_if_busy
from mte.core.errors import UserError
from mte.core.messages import show_messages

app = typer.Typer(
    help="Self-supervised pretraining of vision backbones with Multi-Token Enhancing.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("fit")(fit.command)
app.command("pretrain")(pretrain.command)
app.command("recipes")(recipes.command)
app.command("inspect")(inspect.command)
app.command("eval", cls=evaluate.Command)(evaluate.command)
app.command("embed")(embed.command)
app.command("explore")(explore.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("study")(study.command)
app.command("analyze")(analyze.command)
app.command("report")(report.command)
app.command("check")(check.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mte {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Typer takes the options that precede a command from a callback."""
    limit_spinning_if_busy()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: with status 2 and no traceback if the user can mend the cause."""
    keep_freed_memory()
    show_messages()
    try:
        app(arguments, prog_name="mte")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
