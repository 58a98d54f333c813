"""`mte study`"""

from typing import Annotated

import typer

from mte.cli.pretrain import STOPPED


def command(
    file: Annotated[
        str, typer.Argument(metavar="STUDY.yaml", help="See docs/reference/studies.md.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Recipe keys, such as data.train=FOLDER, or the study's, such as study.seeds=0,1.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The study's folder. The same command continues it."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every run, list them, and stop.")
    ] = False,
) -> None:
    """Train several arms with several seeds each, and compare them."""
    from mte.core.collectives import process_index
    from mte.report.study_tables import plan_table, study_tables
    from mte.report.tables import as_markdown
    from mte.workflows.study.study import study

    result = study(file, overrides or (), out=out, dry_run=dry_run)
    if process_index() == 0:
        print(as_markdown([plan_table(result)] if dry_run else study_tables(result)), end="")
    if not dry_run and not result["finished"]:
        raise typer.Exit(STOPPED)
