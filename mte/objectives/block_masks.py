"""Masks made of random rectangles, for a whole batch at once and on any grid."""

import numpy as np
from numpy.typing import NDArray

from mte.core.backbone import Size

RECTANGLES = 32
DRAWS_PER_MASK = 4 * RECTANGLES
_LOG_ASPECT = np.log(1 / 0.3)


def block_masks(
    grid: Size, counts: NDArray[np.int64], draws: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """(masks, patches), with exactly `counts` patches each, from (masks, DRAWS_PER_MASK) uniforms.

    Rectangles are added until the count is reached, and the last is cut short.
    """
    rows, columns = grid
    row, column = np.divmod(np.arange(rows * columns), columns)
    smallest = max(1, min(grid) // 3) ** 2
    masks = np.zeros((len(counts), rows * columns), dtype=bool)
    missing = counts[:, None]
    for size, shape, down, across in draws.reshape(-1, RECTANGLES, 4, 1).transpose(1, 2, 0, 3):
        if not missing.any():
            break
        area = smallest + size * np.maximum(missing - smallest, 0)
        aspect = np.exp((2 * shape - 1) * _LOG_ASPECT)
        height = np.sqrt(area * aspect).round().clip(1, rows)
        width = np.sqrt(area / aspect).round().clip(1, columns)
        top, left = np.floor(down * (rows - height + 1)), np.floor(across * (columns - width + 1))
        inside = (row >= top) & (row < top + height) & (column >= left) & (column < left + width)
        masks |= _first(inside & ~masks, missing)
        missing = counts[:, None] - masks.sum(1, keepdims=True)
    return masks | _first(~masks, missing)


def _first(candidates: NDArray[np.bool_], count: NDArray[np.int64]) -> NDArray[np.bool_]:
    return candidates & (candidates.cumsum(1) <= count)
