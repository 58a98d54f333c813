import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mte.core.batch import Batch
from mte.core.objective import Setting
from mte.objectives.block_masks import DRAWS_PER_MASK, block_masks
from mte.objectives.ibot import Ibot, IbotConfig


def masks_for(places, grid, step=0):
    batch = Batch(torch.empty(2, len(places), 0), None, None, step, places)
    return Ibot(IbotConfig(prototypes=2), Setting(8, None, 0)).choose_mask(batch, grid)


@given(st.integers(1, 16), st.integers(1, 16))
def test_any_grid_gets_exactly_the_count(rows, columns):
    counts = np.arange(rows * columns + 1)
    draws = np.random.default_rng(0).random((len(counts), DRAWS_PER_MASK))
    assert (block_masks((rows, columns), counts, draws).sum(1) == counts).all()


@pytest.mark.parametrize("side", [4, 6, 14])
def test_half_the_views_are_masked_by_a_tenth_to_a_half(side):
    ratios = masks_for(range(1000), (side, side)).mean(-1).ravel()
    masked = ratios[ratios > 0]
    assert len(masked) / len(ratios) == pytest.approx(0.5, abs=0.04)
    assert masked.mean() == pytest.approx(0.3, abs=0.015)
    assert 0.1 - 0.5 / side**2 <= masked.min() <= masked.max() <= 0.5


def test_masked_patches_come_in_blocks():
    masks = masks_for(range(200), (14, 14)).reshape(-1, 14, 14)
    # Scattered patches would have a masked neighbour a third of the time.
    assert (masks[:, 1:] & masks[:, :-1]).sum() / masks[:, 1:].sum() > 0.7
    assert (masks[..., 1:] & masks[..., :-1]).sum() / masks[..., 1:].sum() > 0.7


def test_masks_follow_the_step_and_place_not_the_split():
    whole = masks_for(range(8), (6, 6))
    assert (whole[:, 5:] == masks_for(range(5, 8), (6, 6))).all()
    assert (whole != masks_for(range(8), (6, 6), step=1)).any()
