"""timm's convention for choosing intermediate feature maps."""

from collections.abc import Sequence

from mte.core.errors import UserError

Indices = int | Sequence[int] | None


def choose_levels(indices: Indices, count: int) -> list[int]:
    """None is all of `count` levels, a number is that many last ones, and a list names them."""
    if indices is None:
        return list(range(count))
    if isinstance(indices, int):
        if 0 < indices <= count:
            return list(range(count - indices, count))
    elif indices and all(-count <= index < count for index in indices):
        return sorted({index % count for index in indices})
    raise UserError(
        f"indices={indices!r} does not fit a backbone of {count} levels. Give how many of the "
        f"last ones (1 to {count}), or a list of them (0 to {count - 1})."
    )
