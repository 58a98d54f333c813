"""Reads a study's file, and lists the runs that it asks for."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from mte.core.config import CommaSeparated, Config, flatten, parse_config
from mte.core.errors import UserError, suggest
from mte.core.overrides import Overrides, merge, parse_overrides, read_yaml
from mte.core.randomness import derive_seed
from mte.recipe.catalogue import find_recipe
from mte.recipe.loading import Layer, Recipe, load_recipe
from mte.recipe.stored import Stored

FORMAT_VERSION = 1
_MOST_RUNS = 1000
_LONGEST_NAME = 250  # in bytes, of a run's folder
_NAME = re.compile(r"[a-z0-9][a-z0-9_+-]{0,39}")  # a file's name on any system
_MAY_BE_BLANK = ("title", "settings", "groups", "arms", "grid")
_SHARED_KEYS = ("data.train", "data.val", "data.image_column", "data.label_column")

Score = Literal["knn", "linear", "classifier", "finetune", "fused"]
_Seeds = Annotated[tuple[NonNegativeInt, ...], CommaSeparated, Field(min_length=1)]


class _GroupKeys(Config):
    """The keys of a group that are neither a recipe's nor for one arm."""

    only: Annotated[tuple[str, ...], CommaSeparated] = ()
    grid: Layer = Field(default_factory=dict)
    seeds: _Seeds | None = None  # None: the study's

    @classmethod
    def of(cls, group: Layer | None) -> Self:
        own = {k: v for k, v in (group or {}).items() if k in cls.model_fields and v is not None}
        return parse_config(cls, own, "study.groups")


class StudyConfig(Config):
    format_version: PositiveInt = FORMAT_VERSION
    title: str = ""
    recipe: str | None = None
    settings: Layer = Field(default_factory=dict)  # recipe keys for every run
    groups: dict[str, Layer | None] = Field(default_factory=dict)  # each repeats the arms
    arms: dict[str, Layer | None] = Field(min_length=1)
    only: Annotated[tuple[str, ...], CommaSeparated] = ()  # the arms to run; empty: all
    grid: Layer = Field(default_factory=dict)  # recipe keys, each with a list of values
    seeds: _Seeds = (0, 1, 2)

    held_out: Annotated[float, Field(gt=0, lt=1)] | None = None  # score on this share of data.train
    classes: Annotated[int, Field(ge=2)] | None = None  # use only so many
    scores: Annotated[tuple[Score, ...], CommaSeparated, Field(min_length=1)] = ("knn",)
    shifts: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    sizes: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    finetune: Layer = Field(default_factory=dict)  # keys of `mte eval finetune`, for that score

    def scoring(self) -> dict[str, Any]:
        keys = {"scores", "shifts", "sizes"} | (
            {"finetune"} if "finetune" in self.scores else set()
        )
        return self.model_dump(mode="json", include=keys)

    def arms_by_group(self) -> dict[str, list[str]]:
        """Those that both the study's `only` and the group's let run."""
        chosen = [arm for arm in self.arms if arm in self.only or not self.only]
        limits = {name: _GroupKeys.of(group).only for name, group in self.groups.items()}
        return {
            name: [arm for arm in chosen if arm in only or not only]
            for name, only in (limits or {"": ()}).items()
        }

    def grids_by_group(self) -> dict[str, Layer]:
        """Flat. Where the study and the group list values for one key, the group's count."""
        return {
            name: flatten(self.grid) | flatten(_GroupKeys.of(group).grid)
            for name, group in (self.groups or {"": None}).items()
        }

    def seeds_of(self, group: str) -> tuple[int, ...]:
        return _GroupKeys.of(self.groups.get(group)).seeds or self.seeds

    @model_validator(mode="after")
    def _check(self) -> Self:
        mentioned = list(self.only)
        for group in self.groups.values():
            within = (group or {}).get("arms", {})
            if not isinstance(within, dict) or not all(
                isinstance(v, dict) for v in within.values()
            ):
                raise ValueError(
                    "A group's `arms` gives keys by arm, as in {mte: {optimizer.lr: 1e-3}}."
                )
            mentioned += [*within, *_GroupKeys.of(group).only]
        for name in mentioned:
            if name not in self.arms:
                raise ValueError(f"There is no arm '{name}'. {suggest(name, self.arms)}")
        if not any(self.arms_by_group().values()):
            raise ValueError("No arm is in both the study's `only` and a group's. Widen either.")
        for name in (*self.groups, *self.arms):
            if not _NAME.fullmatch(name):
                raise ValueError(
                    f"'{name}' cannot name a group or an arm, because it also names files. Use up "
                    "to 40 lower-case letters, digits, '_', '+' and '-'."
                )
        if self.finetune and "finetune" not in self.scores:
            raise ValueError("`finetune` has keys, and is not among the `scores`. Add it there.")
        if any(len(set(own)) < len(own) for own in (self.seeds, *map(self.seeds_of, self.groups))):
            raise ValueError("A seed is listed twice, which would count one run as two. Drop it.")
        for key, values in chain(*(grid.items() for grid in self.grids_by_group().values())):
            if (
                not isinstance(values, list)
                or not values
                or len(set(map(str, values))) < len(values)
            ):
                raise ValueError(f"grid: give {key} a list of different values, such as [1, 2].")
        return self


class _ArmKeys(Config):
    """The keys of an arm that are not a recipe's."""

    against: Annotated[tuple[str, ...] | None, CommaSeparated] = None  # None: the first arm
    time_of: str | None = None  # train for as long as that arm did
    untrained: bool = False  # score the starting weights


@dataclass(frozen=True)
class Cell:
    """One arm, in one group and at one point of the grid: a run for each seed."""

    group: str
    point: dict[str, Any]
    arm: str
    seeds: tuple[int, ...]
    load: Callable[[Stored | None], Recipe]
    against: tuple[str, ...]
    time_of: str | None
    untrained: bool
    stored: Stored | None = None  # the settings that it goes on with

    @cached_property
    def recipe(self) -> Recipe:
        with _naming(self.group, self.arm):
            return self.load(self.stored)

    def run_name(self, seed: int, arm: str | None = None) -> str:
        """Also of another arm's run in the same group and at the same point."""
        point = (f"{key}={_as_name(value)}" for key, value in self.point.items())
        name = ".".join(filter(None, (self.group, arm or self.arm, *point, f"seed{seed}")))
        if len(name.encode()) <= _LONGEST_NAME:
            return name
        return f"{name.encode()[:200].decode(errors='ignore')}.{derive_seed(0, name):x}.seed{seed}"


def every_run(cells: list[Cell]) -> list[tuple[Cell, int]]:
    """Seed by seed, so that whatever has finished is already paired."""
    seeds = dict.fromkeys(seed for cell in cells for seed in cell.seeds)
    return [(cell, seed) for seed in seeds for cell in cells if seed in cell.seeds]


class _Arguments(Recipe):
    """What a command may set."""

    study: StudyConfig | None = None


def read_study(
    path: str | os.PathLike[str], overrides: Overrides
) -> tuple[StudyConfig, list[Cell]]:
    path = Path(path).expanduser()
    values = _with_bases(path)
    given = parse_overrides(overrides, _Arguments)
    own = given.pop("study", {})
    if not isinstance(own, Mapping):
        raise UserError("'study' is a section, not a value. Set a key, such as study.seeds=0,1.")
    if own.get("recipe") is not None:  # a typed path starts from here, not from the file
        own = {**own, "recipe": str(find_recipe(str(own["recipe"])).resolve())}
    if not values.get("arms"):
        raise UserError(
            f"{path} is not a study: it lists no `arms`. See docs/reference/studies.md."
        )
    config = parse_config(StudyConfig, merge(values, own), "study")
    if "seeds" in own:  # the command outranks the groups, as it does for a recipe's keys
        groups = {name: (group or {}) | {"seeds": None} for name, group in config.groups.items()}
        config = config.model_copy(update={"groups": groups})
    _check_size(config)
    _check_keys(config, given)
    return config, list(_cells(config, given, path.parent))


def _with_bases(path: Path, above: tuple[Path, ...] = ()) -> Layer:
    if path.resolve() in above:
        raise UserError(f"{path} is its own base, directly or through others. Change its `base`.")
    # A section whose keys are all commented out changes nothing.
    values = {k: v for k, v in read_yaml(path).items() if v is not None or k not in _MAY_BE_BLANK}
    version = values.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} is for a newer version of mte. Upgrade mte-pretrain.")
    if (base := values.pop("base", None)) is None:
        return values
    return merge(_with_bases(path.parent / str(base), (*above, path.resolve())), values)


def _cells(config: StudyConfig, given: Layer, folder: Path) -> Iterator[Cell]:
    grids, running = config.grids_by_group(), config.arms_by_group()
    places = (product([name], product(*grids[name].values()), running[name]) for name in running)
    for group, chosen, arm in chain.from_iterable(places):
        arms = running[group]
        point = dict(zip(grids[group], chosen, strict=True))
        in_group, in_arm = dict(config.groups.get(group) or {}), dict(config.arms[arm] or {})
        for key in _GroupKeys.model_fields:
            in_group.pop(key, None)
        in_both = in_group.pop("arms", {}).get(arm) or {}
        own = {key: in_arm.pop(key) for key in _ArmKeys.model_fields if key in in_arm}
        layers = (config.settings, in_group, given, in_arm, in_both, parse_overrides(point, Recipe))
        with _naming(group, arm):
            keys = parse_config(_ArmKeys, own)
            _check_references(keys, arm, arms, config)
        named = [name for name in keys.against or () if name in arms]
        against = tuple(name for name in named or arms[:1] if name != arm)
        load = partial(_recipe, config.recipe, layers, given, folder)
        seeds = config.seeds_of(group)
        yield Cell(group, point, arm, seeds, load, against, keys.time_of, keys.untrained)


@contextmanager
def _naming(group: str, arm: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the arm '{f'{group}.{arm}'.lstrip('.')}': {error}") from None


def _recipe(
    name: str | None, layers: tuple[Layer, ...], given: Layer, folder: Path, stored: Stored | None
) -> Recipe:
    values: Layer = {"recipe": name}
    for layer in layers:
        keys = flatten(layer)
        for chosen, other in (("steps", "epochs"), ("epochs", "steps")):
            if keys.get(f"train.{chosen}") is not None and f"train.{other}" not in keys:
                values = merge(values, {"train": {other: None}})
        values = merge(values, layer)
    if (name := values.pop("recipe")) is None:
        raise UserError("No recipe is named. Give `recipe` in the study, the group or the arm.")
    written = flatten(values).keys() - flatten(given).keys()
    return load_recipe(find_recipe(str(name), folder), values, stored, written=written)


def _check_size(config: StudyConfig) -> None:
    points = {name: prod(map(len, grid.values())) for name, grid in config.grids_by_group().items()}
    count = sum(
        points[name] * len(arms) * len(config.seeds_of(name))
        for name, arms in config.arms_by_group().items()
    )
    if count > _MOST_RUNS:
        raise UserError(f"The study has {count:,} runs, and may have {_MOST_RUNS:,}. Divide it.")


def _check_keys(config: StudyConfig, given: Layer) -> None:
    """Refuse a key that would make arms equal, or score them on different images."""
    groups = [group or {} for group in config.groups.values()]
    by_groups = {key for group in groups for key in flatten(group)}
    by_arms = {key for arm in config.arms.values() for key in flatten(arm or {})}
    by_arms |= {key.split(".", 2)[-1] for key in by_groups if key.startswith("arms.")}
    grid, typed = set(chain(*config.grids_by_group().values())), flatten(given).keys()
    if "recipe" in typed:
        raise UserError("The study's own keys begin with `study.`. Give study.recipe=NAME.")
    if "seed" in {*by_arms, *by_groups, *grid, *typed, *config.settings}:
        raise UserError("A study sets `seed` itself. Give its seeds, as in study.seeds=0,1,2.")
    if clash := sorted(typed & (by_arms | grid)):
        raise UserError(
            f"The study's arms or its grid vary {clash[0]}, so it cannot be set for all runs. "
            "Change it in the study's file."
        )
    if clash := sorted((by_arms | by_groups | grid) & set(_SHARED_KEYS)):
        raise UserError(f"All runs of a study read the same images. Give {clash[0]} as key=value.")


def _check_references(keys: _ArmKeys, arm: str, running: list[str], config: StudyConfig) -> None:
    others = [name for name in config.arms if name != arm]
    for name in keys.against or ():
        if name not in others:
            raise UserError(f"`against` names no other arm '{name}'. {suggest(name, others)}")
    earlier = running[: running.index(arm)]
    if keys.time_of is not None and (keys.untrained or keys.time_of not in earlier):
        raise UserError(
            "`time_of` must name an arm that runs before this one, and this one must train. "
            + suggest(keys.time_of, earlier)
        )


def _as_name(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(r"[^\w.,+-]", "_", text)
