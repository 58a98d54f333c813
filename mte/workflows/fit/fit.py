"""`mte.fit`: train without some labels, score on those, then learn them too."""

import logging
import os
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mte.core.errors import UserError
from mte.core.messages import called_by_user
from mte.core.overrides import Overrides
from mte.data.misfit import refuse_misfit
from mte.data.sources import Source, open_source
from mte.data.sources.labelling import ABSENT, Indices, Refusal
from mte.engine.parallel.launch import Processes, on_main, start_processes
from mte.engine.run.folder import read_manifest
from mte.engine.signals import stop_requests
from mte.evaluation.calibration import HeldOut
from mte.evaluation.classification import Classification, evaluate_head
from mte.evaluation.duplicates import Contents
from mte.evaluation.heads import Head
from mte.evaluation.linear import LinearConfig, evaluate_linear
from mte.evaluation.splits import NothingToScore, labels_of
from mte.evaluation.task import Outcome
from mte.models.encoder import Encoder
from mte.recipe.loading import Recipe
from mte.recipe.stored import stored_in_run, stored_preprocessing
from mte.workflows.evaluate import results
from mte.workflows.evaluate.finetune import Stopped, trained_head
from mte.workflows.fit import lessons, rounds, settings
from mte.workflows.fit.handover import PAGE, Scored, hand_over
from mte.workflows.fit.label_lists import with_filled_lists
from mte.workflows.pretrain.checks import warn_of_idle_overrides
from mte.workflows.pretrain.starting import starting_encoder
from mte.workflows.pretrain.training import TrainedRun, train_recipe

logger = logging.getLogger(__name__)

_FIRST_SHARE = 0.6  # of the steps, for the run that is kept from the held-out labels
_NONE = np.zeros(0, np.int64)


@called_by_user()
def fit(
    source: Any, overrides: Overrides = (), *, test: Any = None, out: str | os.PathLike[str]
) -> dict[str, Any]:
    """Make the folder `out` a classifier of a partly labelled SOURCE, or continue its work.

    Returns what `--json` prints. Under a launcher, all processes call this and get the result.
    """
    recipe, root = settings.read_recipe(source, overrides), Path(out).expanduser()
    warn_of_idle_overrides(recipe)
    processes = start_processes(recipe.train.device)
    images = open_source(recipe.data.train, recipe.data)
    if joined := with_filled_lists(root, images):
        recipe = settings.changed(recipe, data={"train": joined})
        images = open_source(recipe.data.train, recipe.data)
    tests = None if test is None else open_source(test, recipe.data)
    _check_labels(images, tests)
    with rounds.claimed(root):
        this = rounds.Round.of(root, images)
        if (stored := stored_in_run(this.path)) is not None:
            data = {"data": recipe.data}  # by which the images were just read
            recipe = settings.read_recipe(source, overrides, stored).model_copy(update=data)
        return _Fitting.begin(recipe, this, tests, processes).run()


def _check_labels(images: Source, tests: Source | None) -> None:
    found = images.partial_labelling
    if isinstance(found, Refusal) or (isinstance(found, str) and tests is not None):
        raise UserError(f"No labels can be read from {images.description}: {found}.")
    if not isinstance(found, str) and len(named := np.unique(found.labels[found.present])) < 2:
        raise UserError(
            f"All labelled images belong to '{found.classes[named[0]]}', so there is nothing to "
            "tell apart. Label some images of another class."
        )


@dataclass(frozen=True)
class _Fitting:
    recipe: Recipe
    round: rounds.Round
    config: LinearConfig
    public: Encoder  # `backbone.weights`
    start: Encoder  # the same, or an earlier round's model
    held: Indices  # among the images
    unheld: str  # why none are, if there are labels
    tested: Classification | None  # all labels against --test

    @classmethod
    def begin(
        cls, recipe: Recipe, this: rounds.Round, tests: Source | None, processes: Processes
    ) -> "_Fitting":
        """All that can be refused is refused here, before any training."""
        images, labelled, manifest = this.images, this.images.labelled(), read_manifest(this.path)
        is_new = not manifest["identity"]
        recipe = settings.FitChooser(recipe, images, processes).decide(recipe.undecided)
        recipe = settings.changed(recipe, data={"framing": recipe.data.framing or "whole"})
        config = LinearConfig(**settings.evaluation_keys(recipe))
        scaling = stored_preprocessing(manifest)
        distinct = images.each_file_once()  # so that a later round measures the same scaling
        public = starting_encoder(recipe, distinct, None, None, scaling, not is_new).encoder
        public = public.replace(name=str(recipe.backbone.weights)).to(processes.device).eval()
        start, labels = this.earlier_model(public) or public, lessons.labels_in(images).copy()
        held, unheld, tested = _NONE, "", None
        if labelled is not None:
            try:
                contents = Contents(labelled)
                start, mask = lessons.start_and_held_out(contents, start, public, recipe.seed)
                held = np.flatnonzero(labels != ABSENT)[mask]
            except NothingToScore as error:
                logger.warning(unheld := f"No label can be held out. {error}")
        if tests is not None:
            refuse_misfit(tests, public.preprocessing)
            tested = Classification(images, tests, config)
            tested.seen = start.seen
            tested.tested(np.arange(len(tested.test)))
        if is_new:
            labels[held] = ABSENT
            recipe = settings.suited(recipe, public, images, labels, config)
        this.record(recipe, public)
        if start is not public:
            logger.info(f"Building on {start.name}.")
        return cls(recipe, this, config, public, start, held, unheld, tested)

    @property
    def steps(self) -> int:
        train = self.recipe.train
        return train.total_steps(max(1, len(self.round.images) // train.batch_size))

    def run(self) -> dict[str, Any]:
        images, steps = self.round.images, self.steps
        everything = np.arange(len(images))
        if (labelled := images.labelled()) is None:
            adapted = self._train(rounds.FIRST, self.start, everything, steps).encoder
            return self._save(adapted, None, None, None, ["There are no labels yet."])
        notes, held_out, scores = [], None, None
        if not len(self.held):
            final = self._train(rounds.FIRST, self.start, everything, steps)
            notes.append(f"{self.unheld} So the probabilities are not calibrated.")
        else:
            first_steps = max(1, round(_FIRST_SHARE * steps))
            taught = lessons.apart_from(images, self.held)
            logger.info(f"First without {len(self.held):,} of the {len(labelled):,} labels.")
            held = images.subset(self.held)
            held.description = f"The held-out part of {images.description}"
            task = Classification(images.subset(taught), held, self.config)
            first = self._train(rounds.FIRST, self.start, taught, first_steps)
            scores = task, (outcomes := self._compare(first, task))
            difference = results.summarise("fit", outcomes, task)["difference"]
            if difference["interval"][1] < 0:
                return self._save_public(difference["points"])
            assert outcomes[0].logits is not None
            counted = task.tested(outcomes[0].indices)
            held_out = outcomes[0].logits[counted.rows], counted.labels
            logger.info("Now with all the labels.")
            final = self._train(rounds.FINAL, first.encoder, everything, steps - first_steps)
        if self.tested is not None:
            scores = self.tested, self._compare(final, self.tested)
        elif scores is not None:
            notes.append(
                f"The score is of the model before it learnt the {len(self.held):,} held-out "
                "labels. The saved one has learnt those too, and trained for longer."
            )
        if scores is not None:
            notes.append(f"The baseline is a linear probe on {self.public.name}.")
        return self._save(final.encoder, trained_head(final), scores, held_out, notes)

    def _train(self, name: str, start: Encoder, places: Indices, steps: int) -> TrainedRun:
        recipe, images, steps = self.recipe, self.round.images, max(1, steps)
        recipe = settings.changed(recipe, train={"steps": steps, "epochs": None})
        if name == rounds.FINAL:
            recipe = settings.continuing(recipe, self.round.path / rounds.FIRST)
        elif images.labelled() is None:
            recipe = settings.without_labels(recipe)
        draws = self.steps * recipe.train.batch_size
        share = lessons.labelled_share(len(images.labelled() or ()), draws)
        pool = lessons.drawn_from(images, places, share, recipe.train)
        if len(pool) > len(places):
            logger.info(f"Repeats make {len(pool):,} images of {len(places):,}.")
        with stop_requests() as stop_requested:
            start = start.replace(backbone=deepcopy(start.backbone).cpu().requires_grad_())
            run = train_recipe(recipe, self.round.path / name, start=start, source=pool)
            if stop_requested() or not run.summary["finished"]:
                raise Stopped("`mte fit` was stopped. The same command continues it.")
        return replace(run, encoder=run.encoder.replace(name=str(self.round.root)))

    def _compare(self, run: TrainedRun, task: Classification) -> list[Outcome]:
        task.seen = run.encoder.seen
        probe = evaluate_linear(self.public, task, self.config)
        return [self._score(run.encoder, trained_head(run), task, probe), probe]

    def _score(self, encoder: Encoder, head: Head, task: Classification, probe: Outcome) -> Outcome:
        """The `probe` has found which training images are unreadable."""
        excluded = probe.excluded["train"]
        return evaluate_head(encoder, head, task, self.config, excluded=excluded, details={})

    def _save_public(self, points: float) -> dict[str, Any]:
        task = Classification(self.round.images, None, self.config)
        task.seen = self.public.seen
        outcome = probe = evaluate_linear(self.public, task, self.config)
        encoder = self.public.replace(seen=self.public.seen | labels_of(task.train))
        if self.tested is not None:
            assert probe.head is not None
            task = self.tested
            task.seen = self.public.seen
            outcome = self._score(self.public, probe.head, task, probe)
        note = (
            f"Training made the model clearly worse, by {-points:.1f} points on the held-out "
            f"labels. So the saved classifier is a linear probe on {self.public.name}."
        )
        return self._save(encoder, probe.head, (task, [outcome, outcome]), probe.held_out, [note])

    def _save(
        self,
        encoder: Encoder,
        head: Head | None,
        scores: tuple[Classification, list[Outcome]] | None,
        held_out: HeldOut | None,
        notes: list[str],
    ) -> dict[str, Any]:
        root, images, scored = self.round.root, self.round.images, None
        is_trained = encoder.backbone is not self.public.backbone
        result: dict[str, Any] = {"format_version": results.FORMAT_VERSION, "protocol": "fit"}
        if scores is not None:
            task, outcomes = scores
            result = results.summarise("fit", outcomes, task)
            # The page does not compare the probe with itself.
            shown = result if is_trained else result | {"baseline": None, "difference": None}
            scored = Scored(shown, task, outcomes[0])
            on_main(lambda: results.save_scores(root, outcomes, task, result))
        classes = (labelled := images.labelled()) and labelled.classes
        parts: dict[str, Any] = {"head": head, "held_out": held_out, "scored": scored}
        listed = hand_over(
            root, encoder, images, self.config, classes=classes or (), notes=notes, **parts
        )
        on_main(lambda: self.round.conclude(builds_on=is_trained, scored=scored is not None))
        if head is not None:
            notes = [*notes, f"The classifier is in {root}. Read {root / PAGE} before using it."]
        if listed is not None:
            notes = [*notes, _what_next(listed, images)]
        return result | {"label_next": listed and str(listed), "notes": notes}


def _what_next(listed: Path, images: Source) -> str:
    how = "" if images.is_files else "add those labels to the source and "
    return f"Next, label the first fifty or so images of {listed}. Then {how}repeat the command."
