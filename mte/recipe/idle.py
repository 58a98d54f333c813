"""Which of a recipe's keys have no effect, given its other keys."""

from collections.abc import Iterator
from typing import NamedTuple

from mte.multitoken.config import CLS_KEYS, TEN_KEYS, MultiTokenConfig
from mte.objectives import find_objective
from mte.recipe.loading import Recipe

_REPLACED_BY_A_TRANSFORM = [
    *("global_scale", "aspect", "flip", "vertical_flip", "quarter_turn", "randaugment", "jitter"),
    *("jitter_strength", "grey", "blur", "blur_sigma", "solarize"),
]
_READ_BY_OPTIMIZER = {
    "adamw": {"betas", "eps"},
    "sgd": {"momentum"},
    "lars": {"lars_momentum", "lars_trust", "eps"},
}


class Idle(NamedTuple):
    switch: str  # the key whose value leaves the others without effect
    reason: str
    keys: set[str]


def chosen_later(recipe: Recipe) -> set[str]:
    """The keys whose values will come from the data, the weights or an earlier run."""
    keys, backbone = set(recipe.undecided), recipe.backbone
    if backbone.weights is not None:
        unset = type(backbone).model_fields.keys() - backbone.model_fields_set - {"drop_path"}
        keys |= {f"backbone.{key}" for key in unset}
    if recipe.train.start_from is not None:
        keys |= {"mte.cls_tokens"} - recipe.stated
    return keys


def idle_keys(recipe: Recipe) -> Iterator[Idle]:
    if not recipe.mte.enabled:
        keys = {f"mte.{key}" for key in MultiTokenConfig.model_fields if key != "enabled"}
        yield Idle("mte.enabled", "MTE is off", keys)
    elif not recipe.mte.cls_tokens and "mte.cls_tokens" not in chosen_later(recipe):
        keys = {f"mte.{key}" for key in CLS_KEYS if key != "cls_tokens"}
        yield Idle("mte.cls_tokens", "There are no auxiliary CLS tokens", keys)
    elif not recipe.mte.ten:
        yield Idle("mte.ten", "TEN is off", {f"mte.{key}" for key in TEN_KEYS})

    objective = find_objective(recipe.objective)[0]
    if not objective.has_teacher or objective.teacher_is_frozen:
        keys = {"teacher.momentum", "teacher.final_momentum"}
        yield Idle("objective.name", "This objective has no moving average", keys)

    name = recipe.optimizer.name
    unread = set().union(*_READ_BY_OPTIMIZER.values()) - _READ_BY_OPTIMIZER[name]
    yield Idle("optimizer.name", f"The optimiser is {name}", {f"optimizer.{key}" for key in unread})

    if not recipe.views.local_count:
        keys = {"views.local_jitter_strength", "views.local_grey"}
        yield Idle("views.local_count", "There are no local views", keys)
    if recipe.views.transform is not None:
        replaced = ["global_scale"] if recipe.views.local_count else _REPLACED_BY_A_TRANSFORM
        keys = {f"views.{key}" for key in replaced}
        yield Idle("views.transform", "Your transform makes the views", keys)
