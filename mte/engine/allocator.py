"""Keeps the memory that a step on the CPU frees, for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for its settings


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """glibc otherwise returns activations and gradients, and each step faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        # The thresholds no longer rise by themselves, so they get the values that they rise to.
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.malloc_trim(0)
