"""Joins a backbone, an objective and MTE into the one thing that the loop trains."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mte.core.backbone import Backbone, Size
from mte.core.batch import Batch, upload
from mte.core.collectives import mean_over_processes
from mte.core.compiling import active_compiler
from mte.core.errors import UserError
from mte.core.learner import Autocast, Figures, Learner, Observed, PassResult, Role
from mte.core.network import FrozenWork, Network, NetworkModule
from mte.core.objective import BaseObjective, Objective, Pass, Setting
from mte.core.randomness import seeded
from mte.core.readout import GLOBAL, Readout
from mte.core.roles import parameter_roles
from mte.learner.health import CollapseWatch, feature_health, feature_symptoms
from mte.learner.reuse import Trunk, is_repeatable
from mte.learner.student import moving_average, new_student
from mte.multitoken.config import MultiTokenConfig
from mte.multitoken.readout import MultiTokenReadout
from mte.objectives import find_objective


def build_learner(
    backbone: Backbone,
    objective: Mapping[str, Any],
    mte: MultiTokenConfig,
    *,
    image_size: Size,
    classes: int | None,
    seed: int,
    frozen_teacher: Backbone | None = None,
    batch_size: int | None = None,
    images: int | None = None,
    frozen_blocks: int = 0,
    channels: int = 3,
) -> "ObjectiveLearner":
    """`objective` is the recipe's section: a name and options. The student takes `backbone`."""
    objective_type, config = find_objective(objective)
    if mte.enabled and not issubclass(objective_type, Objective):
        raise UserError(
            f"MTE needs a loss on whole images, and {objective_type.__name__} has none. Set "
            "mte.enabled=false, or in an objective of your own subclass mte.Objective."
        )
    grid = backbone.grid(image_size)
    readout = (
        MultiTokenReadout(mte, backbone, grid, seed, frozen_blocks) if mte.enabled else Readout()
    )
    teacher_dim = None if frozen_teacher is None else frozen_teacher.dim
    setting = Setting(
        backbone.dim, classes, seed, teacher_dim, batch_size, images, image_size, grid, channels
    )
    objectives = {}
    # Each output that gives a target has a centre or queue of its own.
    for source in dict.fromkeys(readout.target_of.values()):
        with seeded(seed, "objective"):
            objectives[source] = objective_type(config, setting)
        check_pairing(objectives[source], backbone)
    main = objectives[readout.target_of[GLOBAL]]
    if main.masks_patches and objective_type.pass_losses is Objective.pass_losses:
        raise UserError(
            f"{objective_type.__name__} sets masks_patches, and the usual pass hides nothing. Give "
            "it a pass_losses that encodes with a mask, as mte/objectives/ibot.py does."
        )
    return ObjectiveLearner(new_student(backbone, readout, main, seed), objectives, frozen_teacher)


def check_pairing(objective: BaseObjective | type[BaseObjective], backbone: Backbone) -> None:
    if objective.masks_patches is True and backbone.mask_dim is None:
        raise UserError(
            "This objective hides patches, and this backbone cannot mask them. "
            "Use a ViT or a Swin, or an objective without masks, such as dino."
        )
    if objective.drops_patches is True and (reason := backbone.why_no_dropping()):
        raise UserError(f"This objective drops patches. {reason}")


class _Varying:
    """Stands for what differs at each step. A pass that uses it fails to compile whole."""

    def _refuse(self, *other: object) -> NoReturn:
        raise TypeError("the objective reads the step outside its pass_inputs")

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse


_VARYING: Any = _Varying()


class ObjectiveLearner(Learner):
    student: NetworkModule
    teacher: NetworkModule | None
    frozen: Backbone | None

    def __init__(
        self,
        student: NetworkModule,
        objectives: Mapping[str, BaseObjective],  # by the output whose target each gives
        frozen_teacher: Backbone | None,
    ) -> None:
        self.student, self.state, self.frozen = student, nn.ModuleDict(objectives), frozen_teacher
        self.objective, self._objectives = objectives[student.readout.target_of[GLOBAL]], objectives
        self.teacher = self._any_teacher = None
        if frozen_teacher is not None:
            self._any_teacher = NetworkModule(frozen_teacher, Readout(), {})
        elif self.objective.has_teacher:
            heads = {*objectives, *self.objective.teacher_heads()}
            self.teacher = self._any_teacher = moving_average(student, heads)
        self._trunk: Trunk | None = None
        self._watch = CollapseWatch()

    def run_pass(
        self, batch: Batch, progress: float, autocast: Autocast = nullcontext
    ) -> PassResult:
        inputs, device = self.objective.pass_inputs(batch, progress), batch.global_views.device
        batch = replace(batch, inputs={name: upload(x, device) for name, x in inputs.items()})
        work = None if self._trunk is None else self._trunk.work_on(batch, autocast)
        if (compiler := active_compiler()) is None:
            return self._compute(batch, progress, work, autocast)

        def by_blocks() -> PassResult:
            networks = filter(None, (self.student, self._any_teacher))
            compiler.make_regions(b for each in networks for b in each.backbone.repeated_blocks())
            return self._compute(batch, progress, work, autocast)

        if not compiler.whole:
            return by_blocks()
        any_step = replace(batch, step=_VARYING, places=_VARYING, view_ids=_VARYING)
        whole = partial(ObjectiveLearner._compute, self, any_step, _VARYING, work, autocast)
        return compiler.call(whole, instead=by_blocks, is_pass=True)

    def _compute(
        self, batch: Batch, progress: float, work: FrozenWork | None, autocast: Autocast
    ) -> PassResult:
        student_work = None if self.objective.teacher_is_frozen else work
        student, teacher = Network(self.student, autocast, frozen_work=student_work), None
        if self._any_teacher is not None:
            teacher = Network(self._any_teacher, autocast, learns=False, frozen_work=work)
        observed: Observed = {source: {} for source in self._objectives}
        this = Pass(batch, progress, student, teacher, self._objectives, observed)
        losses = _scalars(self.objective.pass_losses(this), type(self.objective).__name__)
        terms = {name: loss.detach() for name, loss in losses.items()}
        total = torch.stack(list(losses.values())).sum()
        return PassResult(total, terms, observed, student.for_health)

    def reuse_frozen_work(self, blocks: int, view_count: int, limit: int) -> bool:
        """Run the first `blocks` once for student and teacher, and keep what is frozen about the
        views of `views.pool` within `limit` bytes. Returns whether there is anything to keep.
        """
        backbone, extra = self.student.backbone, self.student.readout.extra_tokens()
        blocks = min(blocks, len(backbone.repeated_blocks()) - 1)
        same = backbone.splits and is_repeatable(backbone) and (extra is None or extra.entry)
        hides = self.objective.masks_patches or self.objective.drops_patches
        repeats = self.teacher is not None or (view_count and not hides)
        if self.frozen is None and blocks > 0 and same and repeats:
            # A copy, since ZeRO 3 needs every process to run the student's blocks equally often.
            copy = deepcopy(backbone).eval() if self.teacher is None else self.teacher.backbone
            self.frozen = copy.requires_grad_(False)
        if self.frozen is not None:
            self._trunk = Trunk(self.frozen, blocks, view_count, limit)
        return self._trunk is not None

    def restored(self) -> None:
        # That copy is of the starting weights, which may have changed since the run began.
        if self.frozen is not None and self._any_teacher is None:
            self.frozen.load_state_dict(self.student.backbone.state_dict())

    def evaluated(self) -> NetworkModule:
        is_teacher = self.objective.evaluates == "teacher"
        return self.teacher if self.teacher is not None and is_teacher else self.student

    def evaluated_backbone(self) -> Backbone:
        return self.evaluated().backbone

    def couples_images(self) -> bool:
        """Whether an image's gradient depends on the others in its pass."""
        modules = (*self.student.modules(), *self.state.modules())
        has_batch_norm = any(isinstance(m, _BatchNorm) for m in modules)
        return has_batch_norm or self.objective.couples_images

    def roles(self) -> dict[str, Role]:
        student, backbone = self.student, self.student.backbone
        top = len(backbone.repeated_blocks()) + 1
        roles = parameter_roles(student, "heads", lambda _: top)
        if student.mask_token is not None:
            roles["mask_token"] = Role("auxiliary", "embedding", top)
        for name, role in parameter_roles(student.readout, "auxiliary", lambda _: top).items():
            roles[f"readout.{name}"] = role
        names = {parameter: name for name, parameter in self.parameters().items()}
        for name, role in parameter_roles(self.state, "objective", lambda _: top).items():
            roles.setdefault(names[self.state.get_parameter(name)], replace(role, part="objective"))
        reads_pixels = set((backbone.patch_embedding() or nn.Identity()).parameters())
        for name, role in parameter_roles(backbone, "backbone", backbone.layer_of).items():
            is_embedding = backbone.get_parameter(name) in reads_pixels
            roles[f"backbone.{name}"] = (
                replace(role, part="patch_embedding") if is_embedding else role
            )
        return roles

    def sharding_units(self) -> list[nn.Module]:
        student = self.student
        blocks = student.backbone.repeated_blocks()
        heads = [head for name, head in student.heads.items() if name in student.readout.target_of]
        return [*blocks, *heads, *student.predictors.values()]

    @torch.no_grad()
    def commit(self, keep: Tensor, observed: Sequence[Observed]) -> None:
        for source, objective in self._objectives.items():
            passes = [each[source] for each in observed]
            objective.commit(keep, **{k: torch.stack([p[k] for p in passes]) for k in passes[0]})

    def health(self, last: PassResult, step: int, progress: float) -> Figures:
        features, target = last.for_health.get("features"), last.for_health.get("target")
        figures = Figures() if features is None else feature_health(features)
        if target is not None and isinstance(self.objective, Objective):
            figures |= self.objective.target_health(target)
        figures |= self.objective.health()
        symptoms = feature_symptoms(figures) | self.objective.symptoms(figures)
        self._watch.observe(symptoms, step, progress)
        if len(last.terms) > 1:
            terms = mean_over_processes(torch.stack(list(last.terms.values()))).tolist()
            figures |= {f"loss_{name}": term for name, term in zip(last.terms, terms, strict=True)}
        return figures


def _scalars(losses: Any, owner: str) -> dict[str, Tensor]:
    if not isinstance(losses, Mapping) or not losses:
        raise UserError(f"{owner}.pass_losses must return named losses, as {{'main': loss}}.")
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shape = getattr(loss, "shape", None)
            found = f"of shape {tuple(shape)}" if shape else f"a {type(loss).__name__}"
            raise UserError(
                f"The loss '{name}' of {owner} is {found}, and must be a scalar tensor. "
                "Return the mean over the images, as with loss.mean()."
            )
    return {name: loss.reshape(()) for name, loss in losses.items()}
