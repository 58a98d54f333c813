"""timm's convention for choosing intermediate feature maps."""

from collections.abc import Sequence

from timm.models import FeatureInfo

from mte.core.errors import UserError

Indices = int | Sequence[int] | None


def block_features(depth: int, dim: int, patch_size: int) -> FeatureInfo:
    """timm's `feature_info` of a ViT: a level for each block."""
    levels = [
        {"module": f"blocks.{n}", "num_chs": dim, "reduction": patch_size} for n in range(depth)
    ]
    return FeatureInfo(levels, tuple(range(depth)))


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
