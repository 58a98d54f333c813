import platform
import subprocess
import sys

import pytest

from mte.engine import allocator

STEPS = """
import resource, runpy, sys
if sys.argv[2] == "kept":
    runpy.run_path(sys.argv[1])["keep_freed_memory"]()
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"1" * 2**22 for _ in range(10)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults_in_a_step(memory):
    return int(subprocess.check_output([sys.executable, "-c", STEPS, allocator.__file__, memory]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_later_step_finds_its_memory_in_place():
    assert page_faults_in_a_step("kept") < page_faults_in_a_step("returned") / 10
