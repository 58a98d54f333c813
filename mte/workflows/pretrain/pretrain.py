"""`mte.pretrain`"""

import os
from typing import Any

from mte.core.errors import UserError
from mte.core.overrides import Overrides
from mte.recipe.loading import load_recipe, origin_of_run
from mte.workflows.pretrain.dry_run import plan_run
from mte.workflows.pretrain.training import train_recipe


def pretrain(
    recipe: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train a shipped or YAML recipe into the folder `out`, or continue the run that it holds.

    `overrides` is a list such as `["train.steps=100"]`, or a mapping. Returns the run's summary.
    With `dry_run`, writes nothing and returns the derived values and the cost instead.
    """
    loaded = load_recipe(recipe, overrides, origin_of_run(out))
    if dry_run:
        return plan_run(loaded, out)
    if out is None:
        raise UserError(
            "The run needs a folder. Add --out FOLDER, or --dry-run to only see a plan."
        )
    summary = train_recipe(loaded, out).summary
    if loaded.report and summary["finished"]:
        from mte.workflows.analysis.report import write_report  # matplotlib is slow to import

        write_report(out)
    return summary
