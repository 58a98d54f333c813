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


def keyed_uniforms(
    seed: int, purpose: str, keys: NDArray[np.int64], count: int
) -> NDArray[np.float64]:
    """(*keys.shape, count) numbers in [0, 1). A key gets the same row at every step."""
    counters = keys.astype(np.uint64)[..., None] * np.uint64(count) + np.arange(
        count, dtype=np.uint64
    )
    # SplitMix64, which can start anywhere for all keys at once.
    bits = np.uint64(derive_seed(seed, purpose)) + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2.0**53


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Initialise one component from its own seed, leaving the CPU generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, *purpose))
        yield
