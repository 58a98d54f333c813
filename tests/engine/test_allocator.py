import platform
import subprocess
import sys

import pytest

from mte.engine import allocator

STEPS = """
import resource, runpy, sys

def page_faults_in_a_later_step():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        activations = [b"1" * 2**size for size in (22, 23, 26)]
        del activations
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with runpy.run_path(sys.argv[1])["freed_memory_kept"]():
    print(page_faults_in_a_later_step())
print(page_faults_in_a_later_step())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_memory_stays_between_steps_and_is_returned_after_training():
    output = subprocess.check_output([sys.executable, "-c", STEPS, allocator.__file__])
    during, after = map(int, output.split())
    assert during < after / 10
