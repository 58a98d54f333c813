"""Holds still the global generators, from which a user's own transforms draw."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from mte.core.randomness import derive_seed, seeded


@contextmanager
def seeded_globals(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the generators of torch, numpy and `random`, and leave them as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    derived = derive_seed(seed, *purpose)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    try:
        with seeded(seed, *purpose):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def globals_state() -> bytes:
    """Changes whenever one of the three is drawn from."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
