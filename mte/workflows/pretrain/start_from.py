"""`train.start_from`: a new run takes student, teacher and running state from an earlier one."""

import math
from pathlib import Path

from torch import Tensor, nn

from mte.core.backbone import Backbone
from mte.core.errors import UserError
from mte.core.overrides import read_yaml
from mte.core.preprocessing import Preprocessing
from mte.engine.parallel.launch import on_main
from mte.engine.run.checkpoints import Checkpoint, newest_whole_checkpoint
from mte.learner.learner import ObjectiveLearner
from mte.models.building import BackboneSpec, resize_backbone
from mte.models.encoder import read_encoder
from mte.models.strict import load_strictly
from mte.recipe.loading import Recipe

_KERNELS = "student.readout.pooling.weight"  # (tokens, dim, side²)


class EarlierRun:
    def __init__(self, run: str) -> None:
        self._path = Path(run).expanduser()
        newest = on_main(lambda: newest_whole_checkpoint(self._path / "checkpoints", tidy=False))
        if newest is None:
            raise UserError(
                f"train.start_from: {run} is not a run with a checkpoint. To take only a backbone, "
                "give backbone.weights."
            )
        self._checkpoint = Checkpoint(newest)
        self.fingerprint = (
            f"step {self._checkpoint.progress.step}, checksum {self._checkpoint.metadata['crc32']}"
        )

    def preprocessing(self) -> Preprocessing | None:
        """That of a finished run, which other images must not change."""
        folder = self._path / "backbone"
        return read_encoder(folder).preprocessing if folder.is_dir() else None

    def with_its_kernels(self, recipe: Recipe) -> Recipe:
        """The pooling kernels keep their size, which would otherwise follow a larger grid."""
        if recipe.mte.kernel_size is not None or _KERNELS not in self._checkpoint.names:
            return recipe
        side = math.isqrt(self._checkpoint[_KERNELS].shape[-1])
        return recipe.model_copy(
            update={"mte": recipe.mte.model_copy(update={"kernel_size": side})}
        )

    def hand_over(self, learner: ObjectiveLearner, spec: BackboneSpec) -> None:
        parts = {"student": learner.student, "teacher": learner.teacher, "state": learner.state}
        modules = nn.ModuleDict({name: part for name, part in parts.items() if part is not None})
        names = (name for name in self._checkpoint.names if name.partition(".")[0] in parts)
        tensors = {name: self._checkpoint[name] for name in names}
        try:
            for name in modules.keys() - {"state"}:
                backbone = modules[name].get_submodule("backbone")
                assert isinstance(backbone, Backbone)
                tensors |= self._resized(tensors, f"{name}.backbone.", backbone, spec)
            load_strictly(modules, tensors, str(self._checkpoint.path))
        except UserError as error:
            raise UserError(
                f"{str(error).rpartition(chr(10))[0]}\ntrain.start_from needs the backbone, the "
                f"objective and the MTE keys of {self._path}. To take only its backbone, give "
                "backbone.weights."
            ) from None

    def _resized(
        self, tensors: dict[str, Tensor], prefix: str, backbone: Backbone, spec: BackboneSpec
    ) -> dict[str, Tensor]:
        """One backbone's tensors, with the position tables at the new image size."""
        sides = read_yaml(self._path / "config.yaml")["views"]["size"]
        earlier, its_spec = resize_backbone(backbone, spec, (sides[0], sides[-1]))
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        load_strictly(earlier, own, str(self._checkpoint.path))
        return resize_backbone(earlier, its_spec, spec.image_size)[0].state_dict(prefix=prefix)
