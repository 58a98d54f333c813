"""Settings that last as long as the process. The command makes them, and the functions do not."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them


def keep_freed_memory() -> None:
    """For the rest of the process, glibc holds up to 1 GB that it would return to the system.

    It otherwise returns a step's activations, and the next step faults each page in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it takes; it now stops rising by itself


def limit_spinning() -> None:
    """Call before torch is imported. A thread that waits for another then soon goes to sleep.

    By default it spins for milliseconds, on a core that the other needs if the machine is busy.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
