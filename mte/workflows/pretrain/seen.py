"""Gives a run's backbone the record of all that training shows it."""

from dataclasses import replace
from pathlib import Path

from mte.data.sources.base import Stream
from mte.engine.parallel.launch import on_main
from mte.evaluation.splits import groups_of, labels_of
from mte.models.seen import FILE, Seen
from mte.workflows.pretrain.assembly import Assembly


def remembering(run: Assembly, folder: Path) -> Assembly:
    """The run's folder keeps the record too, for later sittings and for `train.start_from`."""
    seen = on_main(lambda: Seen.read(folder) if (folder / FILE).exists() else None)
    if seen is None or run.recipe.train.accept_changed_data or run.recipe.train.accept_changes:
        seen = (seen or Seen()) | _inherited(run) | _own(run)
        on_main(lambda: seen.save(folder))
    return replace(run, start=run.start.replace(seen=seen))


def _inherited(run: Assembly) -> Seen:
    seen = run.start.seen | (run.frozen_teacher.seen if run.frozen_teacher else Seen())
    earlier = run.recipe.train.start_from
    return seen if earlier is None else seen | Seen.read(Path(earlier).expanduser())


def _own(run: Assembly) -> Seen:
    if isinstance(run.source, Stream):
        return Seen.of_groups()
    seen = groups_of(run.source)
    labelled = run.source.labelled() if run.learner.objective.needs_labels else None
    return seen if labelled is None else seen | labels_of(labelled, run.loader.device)
