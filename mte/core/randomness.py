"""Randomness as a pure function of the seed, the step and the place in the global batch."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray


def derive_seed(seed: int, *purpose: str | int) -> int:
    """An independent 63-bit seed for each purpose."""
    text = "/".join(str(part) for part in (seed, *purpose))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def uniforms(seed: int, purpose: str, step: int, places: range, count: int) -> NDArray[np.float64]:
    """(places, count) numbers in [0, 1). A place gets the same row however the batch is split."""
    stream = np.random.PCG64(derive_seed(seed, purpose, step))
    stream.advance(places.start * count)
    return np.random.Generator(stream).random((len(places), count))


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Initialise one component from its own seed, leaving the CPU generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, *purpose))
        yield
