"""Finds a component by its built-in name, or as `module:Class` in the user's own code."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from mte.core.errors import UserError, suggest

_GIVEN: dict[str, type] = {}  # classes given from Python, which may be local or a notebook's


def by_name(value: Any) -> Any:
    """A class, or each one in a list, as the `module:Class` by which a recipe holds it."""
    if isinstance(value, list | tuple) and any(isinstance(item, type) for item in value):
        return [by_name(item) for item in value]
    if not isinstance(value, type):
        return value
    _GIVEN[name := f"{value.__module__}:{value.__name__}"] = value
    return name


def find_object(name: str, key: str) -> Any:
    """What `module:name` names, or None if the module has no such thing."""
    if name in _GIVEN:
        return _GIVEN[name]
    module_name, _, attribute = name.partition(":")
    # `python -m mte` searches the working folder, and the `mte` script should agree with it.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module_name), attribute, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key}: cannot import '{module_name}' ({error}). "
            "Put it in the working folder or on PYTHONPATH."
        ) from None


def find_component(name: str, built_in: Mapping[str, type], base: type, key: str) -> Any:
    """The subclass of `base` that the recipe key `key` names."""
    if name in built_in:
        return built_in[name]
    module_name, _, class_name = name.partition(":")
    if not class_name or not all(part.isidentifier() for part in module_name.split(".")):
        raise UserError(
            f"{key}: there is no '{name}'. {suggest(name, built_in)} "
            "Name a class of your own as module:Class."
        )
    component = find_object(name, key)
    if not (isinstance(component, type) and issubclass(component, base)):
        raise UserError(
            f"{key}: '{module_name}' has no class '{class_name}' that subclasses "
            f"mte.{base.__name__.removeprefix('Base')}. Check the name and the base class."
        )
    if inspect.isabstract(component):
        missing = " and ".join(sorted(getattr(component, "__abstractmethods__", ())))
        raise UserError(f"{key}: '{name}' is incomplete. Define {missing}.")
    return component
