"""The one exception that users see without a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# torch and NumPy have no type of exception for these.
_TOO_LARGE = re.compile(
    "can't allocate memory|size calculation overflowed|Overflow when unpacking|array is too big"
)


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        if not isinstance(error, MemoryError | OverflowError) and not _TOO_LARGE.search(str(error)):
            raise
        reason = str(error).partition("\n")[0][:200] or "out of memory"
        raise UserError(
            f"These settings need more memory than there is ({reason}). Check the sizes that you "
            "gave, such as widths, counts, the image size and the batch."
        ) from None


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or else all of them."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is nothing to choose here."
