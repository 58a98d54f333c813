"""A recipe: every component's config, composed from YAML files and overrides."""

import os
from glob import glob
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from mte.backbones.config import BackboneConfig
from mte.core.config import Config, Operational, parse_config
from mte.core.errors import UserError
from mte.core.objective import Objective
from mte.core.overrides import Overrides, merge, parse_overrides, read_yaml
from mte.core.plugins import find_component
from mte.data.config import DataConfig
from mte.data.views import ViewsConfig
from mte.engine.config import OptimizerConfig, TeacherConfig, TrainConfig
from mte.evaluation.monitor import MonitorConfig
from mte.multitoken.config import MultiTokenConfig
from mte.objectives import OBJECTIVES, find_objective
from mte.workflows.catalogue import find_recipe

Layer = dict[str, Any]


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


def load_recipe(recipe: str | os.PathLike[str], overrides: Overrides = ()) -> Recipe:
    """A shipped name or a YAML path, laid over its bases, with `overrides` on top."""
    values: Layer = {}
    for layer in (*_layers(find_recipe(recipe)), parse_overrides(overrides, Recipe)):
        values = merge(_without_superseded(values, layer), layer)
    for section in (
        _section(values, "objective"),
        _section(values, "position"),
        _section(_section(values, "optimizer"), "freeze"),
    ):
        for key in [key for key, value in section.items() if value is None]:
            del section[key]
    loaded = parse_config(Recipe, values)
    _, options = find_objective(loaded.objective)
    return loaded.model_copy(
        update={"objective": loaded.objective | options.model_dump(mode="json")}
    )


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """Every key as a plain value: a recipe that needs no base, and works from any folder."""
    values = recipe.model_dump(mode="json")
    for section, key in (("data", "train"), ("data", "val"), ("backbone", "weights")):
        values[section][key] = _absolute(values[section][key])
    return values


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    # Anything else, such as `hf:OWNER/NAME`, is no path. Options follow a `#`.
    if isinstance(value, str) and (os.path.exists(value) or glob(value.partition("#")[0])):
        return os.path.join(os.getcwd(), value)
    return value


def _layers(path: Path, above: tuple[Path, ...] = ()) -> list[Layer]:
    """The file's bases from the bottom up, then the file."""
    if path.resolve() in above:
        raise UserError(f"{path} is its own base, directly or through others. Change its `base`.")
    layer = read_yaml(path)
    base = layer.pop("base", None)
    # A section whose keys are all commented out changes nothing.
    layer = {k: v for k, v in layer.items() if v is not None or k not in Recipe.model_fields}
    if base is None:
        return [layer]
    return [*_layers(find_recipe(str(base), path.parent), (*above, path.resolve())), layer]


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
        known = find_component(str(objective), OBJECTIVES, Objective, "objective.name").config_type
        kept["objective"] = {k: v for k, v in kept["objective"].items() if k in known.model_fields}
    old = _section(kept, "backbone")
    name = old.get("name", BackboneConfig().name)
    if backbone.get("weights") is not None or backbone.get("name", name) != name:
        kept["backbone"] = {key: old[key] for key in old.keys() & {"drop_path", "weights"}}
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
