import os
import socket
import subprocess
import sys

import pytest
import torch

from mte.core.errors import UserError
from mte.engine.parallel import device
from tests.engine.launching import PATIENCE


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "_NVIDIA_DRIVER", tmp_path / "driver")
    for name in device._ASK_FOR_GPUS:
        monkeypatch.delenv(name, raising=False)
    device._say_once.cache_clear()


@pytest.mark.parametrize(
    ("build", "visible", "reason"),
    [
        (None, "0", "built without CUDA"),
        ("13.0", "", "hides every GPU"),
        ("13.0", "0", "CUDA 13.0"),
    ],
)
def test_cuda_without_a_gpu_fails_and_says_why(monkeypatch, build, visible, reason):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UserError, match=reason):
        device.uses_gpu("cuda", False)


@pytest.mark.parametrize(
    ("asked", "environment", "warnings"),
    [
        ("auto", {}, 0),
        ("auto", {"SLURM_JOB_GPUS": "0,1"}, 1),
        ("auto", {"LOCAL_RANK": "0"}, 1),
        ("auto", {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": ""}, 0),
        ("cpu", {"CUDA_VISIBLE_DEVICES": "0"}, 0),
    ],
)
def test_the_cpu_is_warned_of_once_where_gpus_were_expected(
    monkeypatch, caplog, asked, environment, warnings
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert [device.uses_gpu(asked, False) for _ in range(2)] == [False, False]
    assert caplog.text.count("This runs on the CPU") == warnings


@pytest.mark.slow
def test_a_process_on_the_cpu_does_not_join_one_on_a_gpu():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    other = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    other.set("mte/device", "a GPU")
    launch = {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-m", "mte", "pretrain", "tiny/dino", "train.device=cpu", "--dry-run"],
        env=os.environ | launch | {"MASTER_PORT": str(port)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert "would train on the CPU, and another on a GPU" in done.stderr
