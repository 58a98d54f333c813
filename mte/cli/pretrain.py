"""`mte pretrain`"""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

STOPPED = 75  # EX_TEMPFAIL: saved and unfinished, so `mte pretrain … && next` goes no further


def command(
    recipe: Annotated[str, typer.Argument(help="A name from `mte recipes`, or a YAML file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.train=FOLDER train.epochs=50."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="The run's folder. The same command again continues it.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the derived values and the cost, and stop.")
    ] = False,
) -> None:
    """Pretrain a backbone on images."""
    from mte.recipe.catalogue import find_recipe

    find_recipe(recipe)  # a mistyped name should not wait for torch

    from mte.core.collectives import process_index
    from mte.core.overrides import to_yaml
    from mte.workflows.pretrain.pretrain import pretrain

    result = pretrain(recipe, overrides or (), out=out, dry_run=dry_run)
    if process_index() == 0 and dry_run:
        print(to_yaml(result), end="")
    elif not dry_run and not result["finished"]:
        raise typer.Exit(STOPPED)
    elif process_index() == 0 and out is not None:
        _print_ending(Path(out), result)


def _print_ending(run: Path, summary: dict[str, Any]) -> None:
    from mte.core.overrides import read_yaml
    from mte.workflows.export import usual_format

    if "knn_end" in summary:
        start = f"{summary['knn_start']:.1f}% at step 0, " if "knn_start" in summary else ""
        pixels = summary["knn_pixels"]
        print(f"\nk-NN: {start}{summary['knn_end']:.1f}% at the end (raw pixels: {pixels:.1f}%).")
    print(f"The backbone ({summary['parameters']:,} parameters) is in {run / 'backbone'}")

    data = read_yaml(run / "config.yaml")["data"]
    train, val = data["train"], data["val"]
    images = val if isinstance(val, str) else train
    commands = []
    if isinstance(train, str) and isinstance(val, str) and summary["classes"]:
        commands.append(["eval", "linear", str(run), "--train", train, "--test", val])
    if isinstance(images, str):
        commands.append(["embed", str(run), images, "--out", str(run / "features.npz")])
    kind = usual_format(run / "backbone")
    commands.append(["export", str(run), "--format", kind, "--out", str(run / kind)])
    print("\nNext:")
    for arguments in commands:
        print(" ", shlex.join([*_program(), *arguments]))


def _program() -> list[str]:
    """How to start this very installation, whether or not its environment is activated."""
    script = Path(sys.executable).with_name("mte")
    if not script.exists():
        return [sys.executable, "-m", "mte"]
    if (found := shutil.which("mte")) and os.path.samefile(found, script):
        return ["mte"]
    return [os.path.relpath(script) if script.parent.parent.parent == Path.cwd() else str(script)]
