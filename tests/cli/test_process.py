import os
import platform
import subprocess
import sys
from unittest.mock import patch

import pytest

import mte
from mte.cli import process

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
    return int(subprocess.check_output([sys.executable, "-c", STEPS, process.__file__, memory]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_later_step_finds_its_memory_in_place():
    assert page_faults_in_a_step("kept") < page_faults_in_a_step("returned") / 10


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_spinning_is_limited_unless_the_user_has_chosen(given, spins):
    with patch.dict(os.environ, given, clear=True):
        process.limit_spinning()
        assert os.environ.get("GOMP_SPINCOUNT") == spins


def test_a_function_leaves_the_allocator_of_its_caller_alone(quick, mte_command, tmp_path):
    with patch("ctypes.CDLL") as library, patch("platform.libc_ver", lambda: ("glibc", "")):
        mte.pretrain("tiny/byol", quick, out=tmp_path)
        assert not library().mallopt.called
        mte_command("recipes")
        assert library().mallopt.called
