"""The same run on one process, on two under DDP and ZeRO 1 to 3, and on two machines."""

import json
import shutil
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from safetensors.torch import load_file

from mte.engine.run.checkpoints import list_checkpoints
from tests.engine import toy
from tests.engine.jobs import COMPARABLE, JOBS, LATER_OBJECTIVES, OBJECTIVES
from tests.engine.launching import (
    PATIENCE,
    ROOT,
    accelerate,
    assert_same_run,
    figures,
    final_state,
    free_port,
    started,
)

pytestmark = pytest.mark.slow

ZERO = ["zero1", "zero2", "zero3"]
TOYS = ["toy clipped", "toy frozen", "toy skips", "toy sgd skips"]
COMPARED = [
    *(
        (launcher, job)
        for launcher in ("ddp", *ZERO)
        for job in (*OBJECTIVES, *LATER_OBJECTIVES, *TOYS)
    ),
    *((launcher, job) for launcher in ("ddp", "zero3") for job in ("batch norm", "recomputed")),
    ("zero3", "swin"),
    ("ddp", "toy lars"),
    ("ddp", "dinov2 centred"),
    *(("ddp", f"{job} compiled") for job in ("wide", "conv moco", "lejepa")),
    ("zero2", "ibot compiled"),
    ("zero3", "recomputed compiled"),
]
OTHERS = [
    ("zero2", "toy lars"),
    ("zero3", "teacher counted"),
    ("ddp", "norm counted"),
    *((launcher, "toy loses data") for launcher in ("ddp", "zero3")),
    *((launcher, job) for launcher in ZERO for job in ("bf16", "continued")),
    *((launcher, "interrupted") for launcher in ("ddp", "zero1", "zero3")),
    *((launcher, "sgd interrupted") for launcher in ("ddp", "zero2", "zero3")),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def alone(images, root):
    @cache
    def run(job):
        JOBS[job](images, root / "alone" / job)
        return root / "alone" / job

    return run


def launch(config, plan, images, root):
    """Returns the status and the output of two processes that do all the jobs of `plan`."""
    plan_file, log = root / f"{config}.json", root / f"{config}.log"
    plan_file.write_text(json.dumps(plan))
    script = ["-m", "tests.engine.jobs", images, root, plan_file]
    with started(accelerate(config, free_port(), *script), log) as process:
        return process.wait(PATIENCE), log.read_text()


@pytest.fixture(scope="module")
def ddp(images, root):
    jobs = [job for launcher, job in COMPARED + OTHERS if launcher == "ddp"] + ["toy failure"]
    return launch("multi_gpu.yaml", [("ddp", {}, job) for job in jobs], images, root)


@pytest.fixture(scope="module")
def zero(images, root, alone):
    """One launch serves all three stages, each with the stage that its own config file gives."""
    environments = {}
    for name in ZERO:
        arguments = ["--config_file", str(ROOT / "launch" / f"{name}.yaml"), "-m", "mte"]
        parsed, *_ = _validate_launch_command(launch_command_parser().parse_args(arguments))
        assert (parsed.use_deepspeed, f"zero{parsed.zero_stage}") == (True, name)
        environments[name] = {"ACCELERATE_DEEPSPEED_ZERO_STAGE": str(parsed.zero_stage)}
        shutil.copytree(alone("interrupted"), root / name / "continued")
    # Releases each block as soon as it has run, as happens unasked only in a large model.
    tight = {"zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0}}
    (root / "tight.json").write_text(json.dumps(tight))
    released = {
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(root / "tight.json"),
        "ACCELERATE_CONFIG_DS_FIELDS": "",
    }
    plan = [
        (
            name,
            released
            if name == "zero3"
            and job.removesuffix(" compiled")
            in ("recomputed", "ibot", "plugin", "teacher counted", *TOYS)
            else environments[name],
            job,
        )
        for name, job in COMPARED + OTHERS
        if name in ZERO
    ]
    status, output = launch("zero3.yaml", plan, images, root)
    assert status == 0, output
    return output


@pytest.fixture
def launched(request, root):
    def folder(launcher, job):
        output = request.getfixturevalue("ddp" if launcher == "ddp" else "zero")
        assert (root / launcher / job).exists(), output
        return root / launcher / job

    return folder


@pytest.mark.parametrize(("launcher", "job"), COMPARED)
def test_two_processes_train_as_one_does(launched, alone, launcher, job):
    run, job = launched(launcher, job), job.removesuffix(" compiled")
    assert_same_run(run, alone(job))
    for monitored in ("score", "knn"):
        assert figures(run, monitored) == pytest.approx(figures(alone(job), monitored), rel=1e-4)


@pytest.mark.parametrize("launcher", ["ddp", *ZERO])
def test_every_process_skips_alike_and_ends_with_the_whole_learner(launched, launcher):
    run = launched(launcher, "toy skips")
    assert figures(run, "skipped") == [0, 1, 1, 2, 2, 2]
    saved = final_state(run)
    for process in (0, 1):
        returned = load_file(run / f"returned{process}.safetensors")
        assert all(torch.equal(tensor, saved[name]) for name, tensor in returned.items())


@pytest.mark.parametrize("launcher", ZERO)
def test_with_bf16_the_teacher_still_moves_at_a_momentum_near_one(launched, launcher):
    paths = list_checkpoints(launched(launcher, "bf16") / "checkpoints")
    before, after = (load_file(path) for path in paths)
    name = "backbone.blocks.0.mlp.fc1.weight"
    teacher, student = before[f"teacher.{name}"], after[f"student.{name}"]
    assert teacher.dtype == student.dtype == torch.float32
    assert (after[f"teacher.{name}"] != teacher).float().mean() > 0.9
    expected = teacher.double().lerp(student.double(), 0.0005).float()
    torch.testing.assert_close(after[f"teacher.{name}"], expected, atol=1e-9, rtol=2e-7)


@pytest.mark.parametrize("launcher", ["ddp", "zero1", "zero3"])
def test_a_signal_to_one_process_saves_a_run_that_one_process_continues(
    launched, alone, images, launcher
):
    run = launched(launcher, "interrupted")
    assert figures(run, "step") == [1, 2]
    assert JOBS["continued"](images, run)["finished"]
    assert_same_run(run, alone("ibot"))


@pytest.mark.parametrize("launcher", ["ddp", "zero2", "zero3"])
def test_sgds_momentum_is_saved_whole(launched, alone, images, launcher):
    run = launched(launcher, "sgd interrupted")
    assert figures(run, "step") == [1, 2]
    assert JOBS["sgd"](images, run)["finished"]
    assert_same_run(run, alone("sgd"))


@pytest.mark.parametrize("launcher", ZERO)
def test_a_run_saved_by_one_process_continues_under_zero(launched, alone, zero, launcher):
    assert zero.count("Continuing from step 2 of 4") == len(ZERO)
    assert_same_run(launched(launcher, "continued"), alone("ibot"))


@pytest.mark.parametrize("launcher", ["ddp", "zero3"])
def test_data_lost_on_one_process_within_a_step_saves_the_step_before(launched, root, launcher):
    folder = launched(launcher, "toy loses data")
    assert "Step 3 is saved" in folder.with_suffix(".refused0").read_text()
    for out in (folder, root / f"unbroken {launcher}"):
        toy.run(out)
    assert_same_run(folder, out)


@pytest.mark.parametrize(
    ("launcher", "job", "most"), [("zero3", "teacher counted", 16), ("ddp", "norm counted", 1)]
)
def test_few_messages_are_sent(launched, launcher, job, most):
    counts = json.loads((launched(launcher, job) / "collectives0.json").read_text())
    assert 1 <= min(counts) <= max(counts) <= most


def test_lars_is_refused_under_zero_on_every_process(zero, root):
    for process in (0, 1):
        assert "flat shards" in (root / "zero2" / f"toy lars.refused{process}").read_text()
    assert not (root / "zero2" / "toy lars").exists()


def test_an_error_on_one_process_ends_them_all(ddp, root):
    status, output = ddp
    assert status != 0
    assert "ZeroDivisionError" in output
    assert figures(root / "ddp" / "toy failure", "step") == [1, 2]


def test_two_machines_train_as_one_process_does(images, root, alone):
    port, out = free_port(), root / "machines"
    command = ["-m", "mte", "pretrain", "tiny/dino", f"data.train={images}", *COMPARABLE]
    with ExitStack() as stack:
        logs = [root / f"machine{rank}.log" for rank in (0, 1)]
        launches = [
            accelerate("multi_node.yaml", port, "--machine_rank", rank, *command, "--out", out)
            for rank in (0, 1)
        ]
        machines = [
            stack.enter_context(started(*pair)) for pair in zip(launches, logs, strict=True)
        ]
        for machine, log in zip(machines, logs, strict=True):
            assert machine.wait(PATIENCE) == 0, log.read_text()
    assert "on 2 × cpu" in logs[0].read_text()
    assert_same_run(out, alone("dino"))
