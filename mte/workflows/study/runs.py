"""Checks, trains and scores the runs of a study, one at a time."""

import logging
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from mte import __version__, migrations
from mte.backbones.config import Model, model_name
from mte.core.collectives import process_count
from mte.core.errors import UserError
from mte.core.identity import Identity
from mte.engine.config import split_batch
from mte.engine.groups import check_optimizer
from mte.engine.parallel.launch import Processes, on_main, start_processes
from mte.engine.precision import choose_precision
from mte.engine.run.folder import is_in_use, read_manifest
from mte.evaluation.analyses.robustness import check_conditions
from mte.models.encoder import Encoder
from mte.models.loading import load_backbone
from mte.recipe.loading import AUTO, COMPILE, MODELS, PATHS, Recipe
from mte.recipe.stored import stored_in_run
from mte.workflows.evaluate.finetune import Stopped
from mte.workflows.pretrain.assembly import Assembly, assemble
from mte.workflows.pretrain.record import ACCUMULATION, accepting_changes, run_folder
from mte.workflows.pretrain.start_from import EarlierRun
from mte.workflows.pretrain.training import train_recipe
from mte.workflows.study.data import StudyData
from mte.workflows.study.file import Cell, StudyConfig
from mte.workflows.study.folder import StudyFolder
from mte.workflows.study.scores import scored, tuning

logger = logging.getLogger(__name__)

_COMPILED = ", compiled"
_DATA = {"data.train", "scored on"}


@dataclass
class StudyRuns:
    """All processes make every call together."""

    config: StudyConfig
    cells: list[Cell]
    folder: StudyFolder
    data: StudyData | None = None  # None if the study has finished, and its inputs are gone
    models: dict[Model, Encoder] = field(default_factory=dict)  # as `local_models` gives them
    results: dict[str, dict[str, Any]] = field(default_factory=dict)  # of finished runs, by name
    _say_once: Callable[[str], None] = field(default_factory=lambda: cache(logger.warning))

    def recall(self, cell: Cell, seed: int) -> bool:
        """Take up the run's stored result, if it has one with the scores that are wanted."""
        folder, name = self.folder, cell.run_name(seed)
        if name in self.results:
            return True
        if (result := on_main(lambda: folder.results().get(name))) is None:
            return False
        result = self._checked(cell, seed, result)
        if result["scoring"] == self.config.scoring():
            self.results[name] = result
        elif not cell.untrained and not on_main((folder.run(name) / "checkpoints").is_dir):
            raise UserError(
                f"{name} was scored for {result['scoring']}, and {folder.run(name)} is gone, so it "
                "cannot be scored anew. Restore those keys, or choose another --out."
            )
        return name in self.results

    def check(self, cell: Cell, seeds: list[int]) -> int | None:
        """Refuse now what would fail hours later. Returns the steps, if they are known yet."""
        if cell.time_of is not None:
            self._twin(cell)
        processes = start_processes(cell.recipe.train.device)
        out = self.folder.run(cell.run_name(seeds[0]))
        run = self._assemble(_as_chosen(cell.recipe, out), processes)
        check_optimizer(run.learner, cell.recipe.optimizer, processes)
        choose_precision(cell.recipe.train.precision, processes.device)
        size = run.start.preprocessing.image_size
        check_conditions(run.start.backbone, size, self.config.shifts, self.config.sizes)
        if "classifier" in self.config.scores and cell.recipe.objective["name"] != "supervised":
            raise UserError("Only supervised training has a classifier. Drop it from `scores`.")
        if "finetune" in self.config.scores and self.data is not None:
            tuning(cell.recipe, self.config, self.data.sample)
        if cell.time_of is not None:
            return None
        if cell.untrained:
            return 0
        for seed in seeds:
            seeded = replace(run, recipe=run.recipe.model_copy(update={"seed": seed}))
            on_main(run_folder(seeded, self.folder.run(cell.run_name(seed))).check)
        return run.total_steps

    def is_in_use(self, cell: Cell, seed: int) -> bool:
        return on_main(partial(is_in_use, self.folder.run(cell.run_name(seed))))

    def complete(self, cell: Cell, seed: int) -> bool:
        """Train or continue the run, score it and store its result. False if it was stopped."""
        assert self.data is not None
        folder, name = self.folder, cell.run_name(seed)
        recipe = _as_chosen(self._recipe(cell, seed), folder.run(name))
        processes = start_processes(recipe.train.device)
        if cell.untrained:
            run = self._assemble(recipe, processes)
            encoder, learner = run.start, run.learner
            summary: dict[str, Any] = {"steps": 0, "skipped_steps": 0, "seconds": 0.0}
            compiled = False
        else:
            watched, images = self.data.watching(recipe), self.data.train
            trained = train_recipe(watched, folder.run(name), source=images)
            encoder, learner, summary = trained.encoder, trained.learner, trained.summary
            compiled = trained.compiled
            if not summary["finished"]:
                return False
        sample, trained_as = self.data.sample, read_manifest(folder.run(name))["identity"]
        try:
            scores = scored(encoder, learner, recipe, self.config, sample, processes.device)
        except Stopped:
            return False
        result = {
            "mte_version": __version__,
            **{"group": cell.group, "arm": cell.arm, "point": cell.point, "seed": seed},
            **scores,
            **{key: summary[key] for key in ("steps", "skipped_steps", "seconds")},
            "hardware": _hardware(processes) + (_COMPILED if compiled else ""),
            "accumulation": trained_as.get(ACCUMULATION),
            "batch_size": trained_as.get("train.batch_size"),  # the recipe's may be `auto`
            "scoring": self.config.scoring(),
            "begun": asdict(recipe.begun),
            "settings": self._identity(cell, seed).values,
        }
        # The main process's clock counts, so that all derive the same steps from it.
        self.results[name] = on_main(lambda: result)
        on_main(lambda: folder.write({}, {name: result}))
        return True

    def _checked(self, cell: Cell, seed: int, result: dict[str, Any]) -> dict[str, Any]:
        """The stored result, which records any change that the user accepts."""
        name, identity = cell.run_name(seed), self._identity(cell, seed)
        complaint = f"In {self.folder.file}, {name} is the result of a different run"
        stored = migrations.with_models(result["settings"], self._models_of(cell.recipe))
        if self.data is None:
            inputs = {key for key in stored if "#" in key or key in (*PATHS, *_DATA)}
            replace(identity, accepted=inputs).check(stored, complaint)
            return result
        identity, changes = accepting_changes(identity, stored, cell.recipe, self._say_once)
        sources = [self.data.train, self.data.sample.queries]
        other_images = identity.changes(stored).keys() & _DATA
        if other_images and migrations.reads_differently(result, sources, changed=True):
            changes.append({"change": "the images are read differently"})
            self._say_once("The images are read differently since the study began. It goes on.")
            identity = replace(identity, accepted={*identity.accepted, *_DATA})
        identity.check(stored, complaint)
        # Where it changes the result, runs with different accumulation must not be paired.
        trained_as = read_manifest(self.folder.run(name))["identity"]
        if passes := result.get("accumulation") or trained_as.get(ACCUMULATION):
            size = result.get("batch_size") or cell.recipe.train.batch_size
            train = cell.recipe.train.model_copy(update={"batch_size": size})
            now = split_batch(train, process_count()).accumulation
            Identity({ACCUMULATION: now}).check({ACCUMULATION: passes}, complaint)
        recorded = {"changes": [*result.get("changes", ()), *changes]} if changes else {}
        return migrations.checked(result) | {"settings": identity.values} | recorded

    def _recipe(self, cell: Cell, seed: int) -> Recipe:
        recipe = cell.recipe.model_copy(update={"seed": seed})
        if cell.time_of is None:
            return recipe
        # The schedules need the number of steps in advance, so it comes from a measured pace.
        names = [cell.run_name(seed, arm) for arm in (cell.time_of, self._twin(cell).arm)]
        for other in self.cells:  # another command that shares the folder may have finished them
            if other.run_name(seed) in names:
                self.recall(other, seed)
        if missing := [name for name in names if name not in self.results]:
            raise UserError(f"Its length depends on {missing[0]}, which has not finished.")
        rival, twin = (self.results[name] for name in names)
        if rival.get("hardware") != twin.get("hardware") or not twin["seconds"]:
            raise UserError(
                f"The times of {names[0]} and {names[1]} cannot be compared: they are too short, "
                "from different hardware, or only one was compiled. Delete both from study.json "
                "and runs/ to redo them."
            )
        steps = max(1, round(twin["steps"] * rival["seconds"] / twin["seconds"]))
        as_twin = str(twin.get("hardware")).endswith(_COMPILED)  # or the pace would differ
        train = recipe.train.model_copy(update={"steps": steps, "epochs": None, "compile": as_twin})
        return recipe.model_copy(update={"train": train}).deciding("train.steps", steps)

    def _twin(self, cell: Cell) -> Cell:
        """The earlier arm with the same recipe, whose pace is also this one's."""
        for other in self.cells[: self.cells.index(cell)]:
            beside = (other.group, other.point) == (cell.group, cell.point)
            same = beside and other.recipe.identity({}).values == cell.recipe.identity({}).values
            if same and not (other.time_of or other.untrained):
                return other
        raise UserError(
            "`time_of` needs an arm above this one with the same settings, to measure their pace. "
            "Add one."
        )

    def _assemble(self, recipe: Recipe, processes: Processes) -> Assembly:
        assert self.data is not None
        unwatched = recipe.model_copy(update={"data": recipe.data.model_copy(update={"val": None})})
        return assemble(unwatched, processes, source=self.data.train)

    def _identity(self, cell: Cell, seed: int) -> Identity:
        recipe = cell.recipe
        facts: dict[str, Any] = {"seed": seed, "time_of": cell.time_of, "untrained": cell.untrained}
        for key, model in self._models_of(recipe).items():
            facts |= model.fingerprint(key)
        if self.data and (earlier := recipe.train.start_from):
            facts["train.start_from#checkpoint"] = EarlierRun(earlier).fingerprint
        return recipe.identity(
            facts | (self.data.identity() if self.data else {}), free=["data.val"]
        )

    def _models_of(self, recipe: Recipe) -> dict[str, Encoder]:
        named = {key: attrgetter(key)(recipe) for key in MODELS}
        return {key: self.models[model] for key, model in named.items() if model in self.models}


def local_models(cells: list[Cell]) -> dict[Model, Encoder]:
    """Those that the runs start or learn from. A published one is known by its name."""
    named = dict.fromkeys(attrgetter(key)(cell.recipe) for cell in cells for key in MODELS)
    return {
        model: load_backbone(model)
        for model in named
        if model is not None and not model_name(model).startswith(("hf:", "timm:"))
    }


def _as_chosen(recipe: Recipe, run: Path) -> Recipe:
    """An unfinished run keeps what was chosen for it."""
    if (stored := stored_in_run(run)) is not None:
        for key in recipe.undecided + ((COMPILE,) if recipe.train.compile == AUTO else ()):
            recipe = recipe.deciding(key, stored.settings[key])
    return recipe


def _hardware(processes: Processes) -> str:
    if processes.device.type == "cuda":
        return f"{processes.count} × {torch.cuda.get_device_name(processes.device)}"
    # The model matters: a study may move between machines, and paces differ twofold.
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    model = capabilities.get("cpu_name") or platform.processor() or platform.machine()
    # A virtual machine may give one name to several generations.
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{processes.count} × {model} ({instructions}), threads: {torch.get_num_threads()}"
