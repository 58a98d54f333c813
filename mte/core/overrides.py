"""Reads YAML files and `key=value` arguments into nested mappings."""

from collections.abc import Iterable, Mapping
from io import StringIO
from itertools import islice
from json import JSONEncoder
from pathlib import Path
from typing import Any, get_args, get_origin

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from mte.core.config import C, Config, flatten, parse_config, section_type
from mte.core.errors import UserError
from mte.core.plugins import by_name

# From the command line as ["a.b=1"], or from Python as {"a.b": 1} or {"a": {"b": 1}}.
Overrides = Iterable[str] | Mapping[str, Any]
_MOST_VALUES = 100_000
_TOO_LONG = "it is too long once its aliases are written out."


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML 1.2 mapping, in which `1e-3` is a number and `off` is text."""
    try:
        values = _load(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except YAMLError as error:
        problem = str(error).replace('in "<byte string>", ', "").split("\n\nTo suppress")[0]
        raise UserError(
            f"{path} is not valid YAML: {problem}\nMend it, and save it as UTF-8."
        ) from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold lines of the form 'key: value'.")
    return _nest(values or {})


def to_yaml(values: Mapping[str, Any]) -> str:
    """Text that `read_yaml` reads back, with keys in their given order."""
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.default_flow_style, yaml.width = False, 4096  # a path stays on one line
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(values), text)
    return text.getvalue()


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged


def parse_overrides(overrides: Overrides, config_type: type[Config] = Config) -> dict[str, Any]:
    """Overrides as a nested mapping. `null` unsets a key."""
    if isinstance(overrides, Mapping):
        return _nest(overrides)
    values = {}
    for argument in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise UserError(f"'{argument}' is not a setting. Write it as key=value, unspaced.")
        values[key] = _parse_value(text, typed=_is_typed(key, config_type))
    return _nest(values)


def configure(config_type: type[C], overrides: Overrides) -> C:
    """The defaults of `config_type` with `overrides` applied."""
    return parse_config(config_type, parse_overrides(overrides, config_type))


def refuse_keys(given: Mapping[str, Any], remedies: Mapping[str, str], who: str) -> None:
    """`remedies` names the keys, or whole sections, that `who` settles, and what to do instead."""
    for key in flatten(given):
        if remedy := remedies.get(key) or remedies.get(key.partition(".")[0]):
            raise UserError(f"{who} does not take '{key}'. {remedy}")


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """Unlike other aliases, those after `<<` are written out while the file is read."""
        super().flatten_mapping(node)
        if len(node.value) > _MOST_VALUES:
            raise YAMLError(_TOO_LONG)


# No key takes a date, and a folder may be named like one.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def _load(text: str | bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        values = yaml.load(text)
        written_out = JSONEncoder(skipkeys=True, default=str).iterencode(values)
        if any(islice(written_out, _MOST_VALUES, None)):
            raise YAMLError(_TOO_LONG)
    except (RecursionError, ValueError) as error:  # also for an alias that holds itself
        raise YAMLError(str(error)) from None
    return values


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for given_key, given in values.items():
        key, value = by_name(given_key), by_name(given)
        first, _, rest = str(key).partition(".")
        # A plug-in's name, `package.module:Class`, keeps its dots.
        if ":" in rest and first != "position":
            module, _, tail = str(key).partition(":")
            class_name, _, rest = tail.partition(".")
            first = f"{module}:{class_name}"
        inner = {rest: value} if rest else value
        nested = merge(nested, {first: _nest(inner) if isinstance(inner, Mapping) else inner})
    return nested


def _is_typed(key: str, config_type: type[Config]) -> bool:
    name, _, rest = key.partition(".")
    field = config_type.model_fields.get(name)
    if field is None:
        return False
    if not rest:
        kinds = (field.annotation, *get_args(field.annotation))
        return not any(get_origin(kind) is dict for kind in kinds)
    section = section_type(field.annotation)
    return section is not None and _is_typed(rest, section)


def _parse_value(text: str, typed: bool) -> Any:
    if text == "null":
        return None
    # A typed field converts its own text, so a path such as `2024` or `a #1` stays as written.
    if typed:
        return text
    try:
        is_list = "," in text and not text.lstrip().startswith(tuple("[{'\""))
        return _load(f"[{text}]" if is_list else text)
    except YAMLError:
        return text
