import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from mte.core.batch import BatchSplit
from mte.core.randomness import seeded, uniforms


@given(*[st.integers(1, 4)] * 3)
def test_draws_do_not_depend_on_how_the_batch_is_split(per_device, processes, accumulation):
    split = BatchSplit(per_device, processes, accumulation)
    parts = [
        uniforms(0, "crops", 7, split.places(process, index), 3)
        for index in range(accumulation)
        for process in range(processes)
    ]
    assert (np.concatenate(parts) == uniforms(0, "crops", 7, range(split.size), 3)).all()


def test_seed_purpose_and_step_each_change_the_draws():
    cases = [(0, "a", 0), (1, "a", 0), (0, "b", 0), (0, "a", 1)]
    assert len({uniforms(*case, range(1), 1).item() for case in cases}) == len(cases)


def test_a_seeded_component_neither_reads_nor_moves_the_callers_generator():
    draws = []
    for _ in range(2):
        torch.rand(1)
        before = torch.get_rng_state()
        with seeded(0, "head"):
            draws.append(torch.rand(1))
        assert torch.equal(torch.get_rng_state(), before)
    assert draws[0] == draws[1]
