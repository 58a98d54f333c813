"""Divides work between processes so that their number cannot change the result."""

import torch
from torch import Tensor

from mte.core.collectives import gather, gather_objects, process_count, process_index

_ELEMENTS_PER_TRANSFER = 2**22


def own_share(count: int, block: int) -> slice:
    """This process's run of `count` items, which may be empty. No item is in two shares.

    Shares are whole blocks: an item then meets the same neighbours, and so the same rounding,
    as on one process.
    """
    blocks = -(-count // block)
    first, last = (blocks * (process_index() + side) // process_count() for side in (0, 1))
    return slice(min(first * block, count), min(last * block, count))


def join_shares(rows: Tensor, device: torch.device) -> Tensor:
    """Every process's rows in order, on the CPU. A process without rows may give any shape."""
    if process_count() == 1:
        return rows.cpu()
    shapes = gather_objects(tuple(rows.shape))
    counts = [shape[0] for shape in shapes]
    longest, *row_shape = max(shapes)
    joined = torch.empty(sum(counts), *row_shape, dtype=rows.dtype)
    step = max(1, _ELEMENTS_PER_TRANSFER // max(1, joined[:1].numel()))
    for start in range(0, longest, step):
        padded = torch.zeros(min(step, longest - start), *row_shape, dtype=rows.dtype)
        if len(own := rows[start : start + step]):
            padded[: len(own)] = own
        parts = gather(padded.to(device)[None])
        for share, part in zip(joined.split(counts), parts, strict=True):
            target = share[start : start + step]
            target.copy_(part[: len(target)])
    return joined
