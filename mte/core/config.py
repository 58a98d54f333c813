"""The base of every typed config, and validation with errors that name the key."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from mte.core.errors import UserError, suggest


class Config(BaseModel):
    """Immutable settings. A validator refuses a combination by raising `ValueError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Operational:
    """Marks a key that changes only speed or logging, so that a resumed run may alter it.

    Used as `workers: Annotated[int, Operational] = 2`.
    """


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        items = value.strip().removeprefix("[").removesuffix("]").split(",")
        return [item.strip() for item in items if item.strip()]
    return [value] if isinstance(value, int | float) else value


# Lets a list be typed as `a,b`, because shells expand brackets.
CommaSeparated = BeforeValidator(_split_commas)
Share = Annotated[float, Field(ge=0, le=1)]

C = TypeVar("C", bound=Config)


def parse_config(config_type: type[C], values: Mapping[str, Any], prefix: str = "") -> C:
    """Validate `values`. `prefix` is where they stand in the recipe, such as `position.rope`."""
    try:
        return config_type.model_validate(values)
    except ValidationError as error:
        lines = (_explain(problem, config_type, prefix) for problem in error.errors())
        raise UserError("\n".join(dict.fromkeys(lines))) from None


def operational_keys(config_type: type[Config]) -> set[str]:
    """The dotted keys marked `Operational`."""
    return {key for key, operational in _keys(config_type) if operational}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def section_type(annotation: Any) -> type[Config] | None:
    """The config class in a field's annotation, if the field is a section of its own."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, Config):
            return candidate
    return None


def _keys(config_type: type[Config], prefix: str = "") -> Iterator[tuple[str, bool]]:
    for name, field in config_type.model_fields.items():
        marked = Operational in field.metadata
        yield prefix + name, marked
        if section := section_type(field.annotation):
            for key, operational in _keys(section, f"{prefix}{name}."):
                yield key, marked or operational


def _explain(problem: ErrorDetails, config_type: type[Config], prefix: str) -> str:
    key = ".".join(str(part) for part in (prefix, *problem["loc"]) if part != "")
    if problem["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {_suggest_key(key, problem['input'], config_type, prefix)}"
    if problem["type"] == "missing":
        return f"'{key}' is required. Give it as {key}=VALUE."
    if problem["type"] == "value_error":
        reason = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}" if key else reason
    if problem["type"] in ("model_type", "dict_type"):
        return f"'{key}' is a section, not a value. Set one of its keys, as {key}.KEY=VALUE."
    return f"{key} cannot be {problem['input']!r}. {problem['msg']}."


def _suggest_key(key: str, value: Any, config_type: type[Config], prefix: str) -> str:
    valid = [name for name, _ in _keys(config_type, f"{prefix}." if prefix else "")]
    section, _, leaf = key.rpartition(".")
    misplaced = [name for name in valid if name.rpartition(".")[2] == leaf]
    if misplaced and not isinstance(value, Mapping):
        return "Did you mean " + " or ".join(f"'{name}'" for name in misplaced) + "?"
    return suggest(key, (name for name in valid if name.rpartition(".")[0] == section))
