"""Finds the commonest slips at once, so that they need not wait for torch to be imported."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from glob import glob

from mte.core.errors import UserError, suggest

# A test holds these to `Recipe`, whose module imports torch.
SECTIONS = (
    *("seed", "data", "views", "backbone", "position", "mte", "objective", "optimizer"),
    *("teacher", "train", "monitor", "report"),
)


def check_paths(*sources: str | None) -> None:
    """Only a plain path is judged here, and all else when it is opened."""
    for source in filter(None, sources):
        path = os.path.expanduser(source)
        if source != "null" and not set(source) & set(":,*?[#") and not os.path.exists(path):
            folder, name = os.path.split(path.rstrip(os.sep))
            close = get_close_matches(name, glob("*", root_dir=folder or None), n=1)
            hint = f"Did you mean {os.path.join(folder, close[0])}?" if close else "Check the path."
            raise UserError(f"There is nothing at {source}. {hint}")


def check_settings(settings: Iterable[str]) -> None:
    for section, dot, _ in (text.partition("=")[0].partition(".") for text in settings):
        if dot and section not in SECTIONS:
            raise UserError(f"Unknown section '{section}'. {suggest(section, SECTIONS)}")
