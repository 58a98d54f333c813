"""A recipe: every component's config, composed from YAML files and overrides."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from glob import glob
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PrivateAttr

from mte import migrations
from mte.backbones.config import VIT, BackboneConfig
from mte.core.backbone import Size
from mte.core.config import Config, Operational, flatten, operational_keys, parse_config
from mte.core.errors import UserError
from mte.core.identity import Identity
from mte.core.overrides import Overrides, merge, parse_overrides
from mte.core.own_code import fingerprint_code
from mte.core.plugins import find_component
from mte.core.position import PositionScheme
from mte.core.preprocessing import Preprocessing
from mte.data.config import DataConfig
from mte.data.views.config import ViewsConfig
from mte.engine.config import OptimizerConfig, TeacherConfig, TrainConfig
from mte.evaluation.monitor import MonitorConfig
from mte.models.encoder import Encoder, own_classes
from mte.models.loading import starting_backbone
from mte.multitoken.config import MultiTokenConfig
from mte.objectives import find_objective, objective_class
from mte.position.selection import SCHEMES
from mte.recipe.catalogue import find_recipe, shipped_name
from mte.recipe.stored import Beginning, Stored

logger = logging.getLogger(__name__)

Layer = dict[str, Any]
AUTO = "auto"
COMPILE = "train.compile"  # free to change, and otherwise kept, since it changes the rounding
# The keys that may be `auto`, in the order in which they are then chosen for the data.
CHOOSABLE = (
    *("views.size", "teacher.size", "views.preset", "train.batch_size", "train.steps"),
    *("optimizer.frozen_blocks", "views.pool"),
)
MODELS = ("backbone.weights", "teacher.weights")
PATHS = ("data.train", "data.val", *MODELS, "train.start_from")
_FOR_SCORES = ("data.val", "data.group_column")  # they do not change a run's training


class Recipe(Config):
    seed: NonNegativeInt = 0
    data: DataConfig = DataConfig()
    views: ViewsConfig = ViewsConfig()
    backbone: BackboneConfig = BackboneConfig()
    position: dict[str, dict[str, Any]] = Field(default_factory=dict)  # options, by scheme
    mte: MultiTokenConfig = MultiTokenConfig()
    objective: dict[str, Any] = Field(default_factory=dict)  # its name and its options
    optimizer: OptimizerConfig = OptimizerConfig()
    teacher: TeacherConfig = TeacherConfig()
    train: TrainConfig = TrainConfig()
    monitor: Annotated[MonitorConfig, Operational] = MonitorConfig()
    report: Annotated[bool, Operational] = False  # end by writing report.html
    _begun: Beginning = PrivateAttr(default_factory=Beginning)
    _stated: frozenset[str] = PrivateAttr(frozenset())
    _typed: frozenset[str] = PrivateAttr(frozenset())
    _undecided: tuple[str, ...] = PrivateAttr(())  # they hold their defaults until they are chosen
    _stated_views: Layer = PrivateAttr(default_factory=dict)  # without what their preset adds

    @property
    def undecided(self) -> tuple[str, ...]:
        return self._undecided

    @property
    def begun(self) -> Beginning:
        return self._begun

    @property
    def stated(self) -> frozenset[str]:
        """The keys that the user gave, in a file or in the command."""
        return self._stated

    @property
    def typed(self) -> frozenset[str]:
        """The keys that the user gave in the command."""
        return self._typed

    def deciding(self, key: str, value: Any) -> "Recipe":
        """The recipe with a value for one of its `undecided` keys."""
        name, leaf = key.split(".")
        section = getattr(self, name)
        stated = self._stated_views if name == "views" else section.model_dump()
        stated = stated | {leaf: value}
        decided = self.model_copy(update={name: parse_config(type(section), stated, name)})
        decided._undecided = tuple(other for other in self._undecided if other != key)
        decided._stated_views = stated if name == "views" else self._stated_views
        return decided

    def starting_weights(
        self,
        image_size: Size | None,
        channels: Callable[[Preprocessing], int] = attrgetter("channels"),
    ) -> Encoder:
        """`backbone.weights`, as `starting_backbone` gives them."""
        return starting_backbone(self.backbone, self.position, image_size, channels, self.seed)

    def identity(self, facts: Mapping[str, Any], free: Iterable[str] = _FOR_SCORES) -> Identity:
        """All that decides the result. `facts` and `free` are as in `Identity.of`."""
        sections = {"objective": find_objective(self.objective)[0].config_type}
        for name in self.position:
            scheme = find_component(name, SCHEMES, PositionScheme, "position")
            sections[f"position.{name}"] = scheme.config_type
        code = {f"backbone#code of {name}": x for name, x in own_classes(self.backbone).items()}
        if ":" in (name := self.objective["name"]):
            code[f"objective#code of {name}"] = fingerprint_code(name, "objective.name")
        if self.views.transform is not None:
            code["views.transform#code"] = fingerprint_code(self.views.transform, "views.transform")
        facts = dict.fromkeys(self._undecided, AUTO) | code | dict(facts)
        free = [*free, "data.encoding"]  # whose effect is in the fingerprint of the images
        return Identity.of(self, facts, free=free, sections=sections)


def load_recipe(
    recipe: str | os.PathLike[str],
    overrides: Overrides = (),
    stored: Stored | None = None,
    *,
    derived: Layer | None = None,  # what the caller has worked out, which counts as shipped
    written: Iterable[str] = (),  # the keys among `overrides` that come from a file of the user's
) -> Recipe:
    """A shipped name or a YAML path, laid over its bases, with `overrides` on top.

    In a folder that is being continued, its `stored` settings take the shipped recipes' place.
    """
    files = _layers(find_recipe(recipe))
    name = next(filter(None, map(shipped_name, reversed(files))), None)
    shipped = [layer for path, layer in files.items() if shipped_name(path)] + [derived or {}]
    own = [layer for path, layer in files.items() if not shipped_name(path)]
    written = {*written, *(key for layer in own for key in flatten(layer))}
    own.append(parse_overrides(overrides, Recipe))
    stated = frozenset(key for layer in own for key in flatten(layer))
    if stored is None:
        loaded = _validated(_composed([*shipped, *own]))
        loaded._begun = Beginning(name, tuple(sorted(written)))
    else:
        if None not in (name, stored.begun.recipe) and name != stored.begun.recipe:
            raise UserError(
                f"{stored.folder} holds a different run, of the recipe {stored.begun.recipe} and "
                f"not {name}. Nothing was changed. Name that one, or choose another --out."
            )
        layers = [_kept(stored, _composed(shipped), stated), *(_checked(x, stored) for x in own)]
        loaded = _validated(_composed(layers))
        loaded._begun = stored.begun
    loaded._stated, loaded._typed = stated, frozenset(flatten(own[-1]))
    return loaded


def departures(stored: Stored, today: Recipe) -> dict[str, Any]:
    """The stored settings that `today`, which was loaded without them, has other values for."""
    now = flatten(recipe_values(today))
    plain = today.backbone.name == VIT and today.backbone.weights is None

    def is_chosen_later(key: str) -> bool:
        is_open = not plain or now.get(key) in (None, [])
        if key == "data.framing" and now[key] is None:
            return stored.settings[key] == "whole"
        return now.get(key) == AUTO or (key.startswith(("backbone.", "position.")) and is_open)

    skipped = {*operational_keys(Recipe), *PATHS, *today.stated}
    return {
        key: value
        for key, value in stored.settings.items()
        if key not in skipped and not is_chosen_later(key) and value != now.get(key)
    }


def say_what_is_kept(stored: Stored, load_anew: Callable[[], Recipe]) -> None:
    with suppress(UserError):  # today's recipe need not even suit the command
        if kept := departures(stored, load_anew()):
            logger.info(
                "%s keeps the settings that it began with, where a new --out would not: %s",
                stored.folder,
                " ".join(f"{key}={json.dumps(value)}" for key, value in kept.items()),
            )


def _kept(stored: Stored, shipped: Layer, stated: frozenset[str]) -> Layer:
    """A line that has gone from the user's file is an edit, so its key is worked out again."""
    anew = {*(operational_keys(Recipe) - {COMPILE}), *(set(stored.begun.written) - stated)}
    anew |= set(PATHS) - stored.settings.keys()
    kept = {key: value for key, value in stored.settings.items() if key not in anew}
    kept |= {key: value for key, value in flatten(shipped).items() if key in anew}
    return parse_overrides(kept)


def _checked(layer: Layer, stored: Stored) -> Layer:
    """The user's keys, less those that only stand for what the folder holds."""
    kept = {}
    for key, value in flatten(layer).items():
        was_chosen = value == AUTO and key in (*CHOOSABLE, COMPILE) and key in stored.settings
        former = stored.begun.superseded
        is_former = key in former and str(_absolute(value)) == str(_absolute(former[key]))
        if not was_chosen and not is_former:
            kept[key] = value
    return parse_overrides(kept)


def _composed(layers: Iterable[Layer]) -> Layer:
    values: Layer = {}
    for layer in layers:
        values = merge(_without_superseded(values, layer), layer)
    return values


def _validated(values: Layer) -> Recipe:
    values = parse_overrides(values)  # a copy
    for section in (
        _section(values, "objective"),
        _section(values, "position"),
        *(_section(_section(values, "optimizer"), name) for name in ("freeze", "lr_scale")),
    ):
        for key in [key for key, value in section.items() if value is None]:
            del section[key]
    undecided = tuple(key for key in CHOOSABLE if flatten(values).get(key) == AUTO)
    for name, leaf in (key.split(".") for key in undecided):
        del values[name][leaf]
    loaded = parse_config(Recipe, values)
    loaded._undecided = undecided
    loaded._stated_views = _section(values, "views") if undecided else {}
    _, options = find_objective(loaded.objective)
    return loaded.model_copy(
        update={"objective": loaded.objective | options.model_dump(mode="json")}
    )


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """Every key as a plain value: a recipe that needs no base, and works from any folder."""
    values = recipe.model_dump(mode="json")
    for section, key in (path.split(".") for path in PATHS):
        values[section][key] = _absolute(values[section][key])
    return merge(values, parse_overrides(dict.fromkeys(recipe.undecided, AUTO), Recipe))


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if not isinstance(value, str):
        return value
    # Anything else, such as `hf:OWNER/NAME`, is no path. Options follow a `#`.
    path = os.path.expanduser(value)
    if os.path.exists(path) or glob(path.partition("#")[0], recursive=True):
        return os.path.join(os.getcwd(), path)
    roots = [root.strip() for root in value.removeprefix("[").removesuffix("]").split(",")]
    return _absolute(roots) if len(roots) > 1 and _absolute(roots) != roots else value


def _layers(path: Path, above: tuple[Path, ...] = ()) -> dict[Path, Layer]:
    """The file's bases from the bottom up, then the file."""
    if path.resolve() in above:
        raise UserError(f"{path} is its own base, directly or through others. Change its `base`.")
    layer = migrations.recipe_file(path)
    base = layer.pop("base", None)
    # A section whose keys are all commented out changes nothing.
    layer = {k: v for k, v in layer.items() if v is not None or k not in Recipe.model_fields}
    if base is None:
        return {path: layer}
    return _layers(find_recipe(str(base), path.parent), (*above, path.resolve())) | {path: layer}


def _without_superseded(inherited: Layer, layer: Layer) -> Layer:
    """Drop the inherited keys that a choice in `layer` makes meaningless."""
    kept = {key: dict(_section(inherited, key)) or value for key, value in inherited.items()}
    train, backbone = _section(layer, "train"), _section(layer, "backbone")
    for chosen, other in (("steps", "epochs"), ("epochs", "steps")):
        if train.get(chosen) is not None:
            _section(kept, "train").pop(other, None)
    data = _section(kept, "data")
    if "train" in _section(layer, "data") and str(data.get("val")).startswith("builtin:"):
        del data["val"]  # the demo's test images say nothing about other training images
    if (objective := _section(layer, "objective").get("name")) and _section(kept, "objective"):
        known = objective_class(objective).config_type
        kept["objective"] = {k: v for k, v in kept["objective"].items() if k in known.model_fields}
    old = _section(kept, "backbone")
    name = old.get("name", BackboneConfig().name)
    if backbone.get("weights") is not None or backbone.get("name", name) != name:
        # Weights from timm are for the one architecture that is named beside them.
        tied = name != VIT and str(old.get("weights")).startswith("timm:")
        lasting = {"drop_path"} if tied else {"drop_path", "weights"}
        kept["backbone"] = {key: old[key] for key in old.keys() & lasting}
        kept.pop("position", None)
    elif "position" in backbone:
        schemes = parse_config(
            BackboneConfig, {"position": backbone["position"]}, "backbone"
        ).position
        kept["position"] = {k: v for k, v in _section(kept, "position").items() if k in schemes}
    return kept


def _section(layer: Layer, name: str) -> Layer:
    section = layer.get(name)
    return section if isinstance(section, dict) else {}
