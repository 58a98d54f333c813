"""The folder of `mte fit`: the newest classifier, above a round for each set of labels."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import Timeout

from mte.core.collectives import barrier
from mte.core.errors import UserError
from mte.core.files import staged, take_lock, write_text, writing
from mte.core.identity import Identity
from mte.data.sources import Source
from mte.data.sources.base import digest, spread
from mte.engine.parallel.launch import on_main
from mte.engine.run.folder import MANIFEST, RunFolder, read_manifest
from mte.models.building import resolved_spec
from mte.models.encoder import Encoder, read_encoder
from mte.recipe.loading import Recipe, recipe_values
from mte.workflows.evaluate import classifier, results
from mte.workflows.fit import handover

logger = logging.getLogger(__name__)

ROUNDS = "rounds"
# A round's runs. The first has not seen the held-out labels, and the second continues it with all.
FIRST, FINAL = "first", "final"
_SCORES = (results.RESULTS, results.PREDICTIONS, results.BASELINE)
_OUTPUTS = (*handover.FILES, *_SCORES)
_DONE = "done"  # holds whether a later round should build on this one
_SAMPLED_NAMES = 64


@contextmanager
def claimed(root: Path) -> Iterator[None]:
    """Refuses a folder that holds other work, or that another command is writing to."""

    def claim() -> None:
        taken = [name for name in (*_OUTPUTS, MANIFEST) if (root / name).exists()]
        if taken and not (root / ROUNDS).is_dir():
            raise UserError(
                f"{root} holds {taken[0]}, and no {ROUNDS}/ of `mte fit`. Choose another --out."
            )
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            try:
                stack.callback(take_lock(root, blocking=False).release)
            except Timeout:
                raise UserError(
                    f"Another command is writing to {root}. Let it finish, or choose another --out."
                ) from None

    with ExitStack() as stack:
        on_main(claim)
        yield


@dataclass(frozen=True)
class Round:
    """The work on one state of the images, their labels and their groups."""

    root: Path
    path: Path
    earlier: list[Path]
    images: Source
    fingerprint: str

    @classmethod
    def of(cls, root: Path, images: Source) -> Self:
        """The last round if it is on the same data, or else a new one."""
        said = ascii((images.label_names(), images.group_names())).encode()
        fingerprint = f"{images.fingerprint}-{digest([said])}"
        rounds = on_main(lambda: _begun(root))
        if rounds and read_manifest(rounds[-1])["identity"]["data.train"] == fingerprint:
            return cls(root, rounds[-1], rounds[:-1], images, fingerprint)
        if images.labelled() is None and (root / classifier.DESCRIPTION).exists():
            raise UserError(
                f"{root} holds a classifier, and {images.description} has no labels: "
                f"{images.partial_labelling}. Give the labels, or choose another --out."
            )
        number = int(rounds[-1].name) + 1 if rounds else 1
        return cls(root, root / ROUNDS / str(number), rounds, images, fingerprint)

    def record(self, recipe: Recipe, public: Encoder) -> None:
        """Stores the settings, or refuses others than those that the round began with."""
        spec = resolved_spec(public.spec)
        backbone = spec.backbone.model_copy(update={"weights": recipe.backbone.weights})
        recipe = recipe.model_copy(update={"backbone": backbone, "position": spec.position})
        facts = {"data.train": self.fingerprint, **public.fingerprint("backbone.weights")}
        names = [self._name(index) for index in spread(len(self.images), _SAMPLED_NAMES)]
        notes = {"begun": asdict(recipe.begun), "names": names}
        notes["preprocessing"] = public.preprocessing.model_dump(mode="json")
        barrier()  # every process has seen whether the round is new
        with RunFolder(self.path, recipe_values(recipe), recipe.identity(facts), notes):
            on_main(self._keep_last_outputs)

    def earlier_model(self, public: Encoder) -> Encoder | None:
        """The newest one of these images that was kept from some labels, so it can be scored."""
        done = [path for path in self.earlier if (path / _DONE).is_file()]
        if not done or (done[-1] / _DONE).read_text() != str(True):
            return None
        stored, facts = read_manifest(done[-1]), public.fingerprint("backbone.weights")
        names = set(map(self._name, range(len(self.images))))
        if Identity(facts).changes(_about_weights(stored["identity"])):
            reason = "other starting weights, or another size or scaling"
        elif 2 * len(names.intersection(stored["names"])) < len(set(stored["names"])):
            reason = "other images"
        elif not (backbone := done[-1] / FIRST / "backbone").is_dir():
            reason = "a backbone that is gone"
        else:
            return read_encoder(backbone).replace(name=str(done[-1] / FIRST))
        logger.info(f"{done[-1]} had {reason}, so this round starts afresh.")
        return None

    def conclude(self, builds_on: bool, scored: bool) -> None:
        """On the main process, once the outputs are this round's."""
        for name in () if scored else _SCORES:  # an earlier round's, which has a copy
            stale = self.root / name
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink(missing_ok=True)
        write_text(self.path / _DONE, str(builds_on))
        for path in self.earlier:  # they cannot be continued any more
            for run in (FIRST, FINAL):
                shutil.rmtree(path / run / "checkpoints", ignore_errors=True)

    def _keep_last_outputs(self) -> None:
        if not self.earlier or not (self.earlier[-1] / _DONE).is_file():
            return
        if not (kept := self.earlier[-1] / "result").exists():
            with staged(kept) as new:
                new.mkdir()
                for path in filter(Path.exists, (self.root / name for name in _OUTPUTS)):
                    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, new / path.name)
            logger.info(f"The data has changed. The last results are kept in {kept}.")

    def _name(self, index: int) -> str:
        """The same in a folder and in a list of its files."""
        return Path(self.images.name(index)).name


def _begun(root: Path) -> list[Path]:
    """The rounds in order. A last one that never took a step would only block a mended command."""
    found = (path for path in (root / ROUNDS).glob("*") if path.name.isdecimal())
    rounds = sorted((p for p in found if (p / MANIFEST).is_file()), key=lambda p: int(p.name))
    if (
        rounds
        and not (rounds[-1] / FIRST / MANIFEST).exists()
        and not (rounds[-1] / _DONE).exists()
    ):
        shutil.rmtree(rounds.pop())
    return rounds


def _about_weights(identity: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if key.startswith("backbone.weights")}
