"""Memory that a process shares with its workers, and that goes with the last of them."""

import ctypes
import multiprocessing
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.heap import Arena


class SharedMemory:
    """Zeros, which take room once they are written. It can be pickled while a worker starts."""

    def __init__(self, size: int) -> None:
        if sys.platform == "linux":
            # Not in /dev/shm, which a container keeps small. Some builds of `os` lack this call.
            file = ctypes.CDLL(None).memfd_create(b"mte", 1)  # MFD_CLOEXEC
            os.ftruncate(file, size)
            weakref.finalize(self, os.close, file)
            self.arena = Arena(size, file)
        else:
            self.arena = Arena(size)
        self._lock = multiprocessing.get_context("spawn").Lock() if os.name == "nt" else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A killed holder's lock is freed by the system, or on Windows gives a `TimeoutError`."""
        if self._lock is None:
            os.lockf(self.arena.fd, os.F_LOCK, 0)
        elif not self._lock.acquire(timeout=10):
            raise TimeoutError
        try:
            yield
        finally:
            if self._lock is None:
                os.lockf(self.arena.fd, os.F_ULOCK, 0)
            else:
                self._lock.release()
