"""The one exception that users see without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or else all of them."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is nothing to choose here."
