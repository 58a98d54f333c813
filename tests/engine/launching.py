"""Starts real processes on the CPU and over loopback, and compares the runs that they leave."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from safetensors.torch import load_file

from mte.engine.run.checkpoints import list_checkpoints
from mte.engine.run.metrics import read_records

ROOT = Path(__file__).parents[2]
PATIENCE = 900  # seconds; only a hang takes so long


def write_images(folder):
    """24 images in two classes: three steps an epoch at the tiny recipes' batch."""
    generator = np.random.default_rng(0)
    for index in range(24):
        path = folder / f"class{index % 2}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = generator.integers(0, 256, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((40, 40), Image.Resampling.BILINEAR).save(path)
    return folder


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def accelerate(config, port, *arguments):
    launch = [sys.executable, "-m", "accelerate.commands.launch"]
    options = ["--config_file", ROOT / "launch" / config, "--main_process_port", port]
    return [*launch, *options, *arguments]


@contextmanager
def started(command, log, threads=1, **environment):
    """Whatever is still running at the end is killed, with its children."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    fixed = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads), "PYTHONPATH": search_path}
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            env=os.environ | fixed | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_with_children(process)


def kill_with_children(process):
    """Returns once all are dead: a child that is still dying holds its files, and their locks."""
    children = psutil.Process(process.pid).children(recursive=True)
    for member in [*children, process]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()
    deadline = time.monotonic() + PATIENCE
    while not all(map(is_dead, children)):
        assert time.monotonic() < deadline, children
        time.sleep(0.005)


def is_dead(process):
    """An orphan may never be reaped, and is called a zombie before its last thread has ended."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def wait_for_step(run, step, process, log):
    deadline = time.monotonic() + PATIENCE
    while len(read_records(run / "metrics.jsonl")) < step:
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.005)


def final_state(run):
    return load_file(list_checkpoints(run / "checkpoints")[-1])


def figures(run, name):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        math.nan if record[name] is None else record[name] for record in records if name in record
    ]


def assert_same_run(run, reference, tolerance=1e-4):
    """Student, teacher, centres, queues and moments, and every step's loss and gradient norm."""
    assert figures(run, "step") == figures(reference, "step")
    for name in ("loss", "grad_norm"):
        expected = pytest.approx(figures(reference, name), rel=tolerance, abs=0, nan_ok=True)
        assert figures(run, name) == expected
    ours, theirs = final_state(run), final_state(reference)
    assert ours.keys() == theirs.keys()
    gradient_size = max(1, np.nanmax(figures(reference, "grad_norm")))
    for name, expected in theirs.items():
        # Weights are of order one; moments are as large as the gradient, or as its square.
        power = {"exp_avg": 1, "exp_avg_sq": 2}.get(name.rpartition(".")[2], 0)
        error = (ours[name].double() - expected.double()).abs().max()
        assert error <= tolerance * gradient_size**power, name
