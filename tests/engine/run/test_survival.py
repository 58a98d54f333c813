"""Real signals to real runs, and the other promises that need the shipped recipes."""

import os
import shutil
import signal
import sys

import pytest
import torch

import mte
from mte.core.errors import UserError
from tests.engine.jobs import COMPARABLE
from tests.engine.launching import (
    PATIENCE,
    accelerate,
    assert_same_run,
    figures,
    free_port,
    kill_with_children,
    started,
    wait_for_step,
)

LENGTH = 14


def settings(images):
    common = [f"data.train={images}", f"train.steps={LENGTH}", "train.device=cpu"]
    return [*common, "backbone.drop_path=0.3", "train.checkpoint_every=4", "data.workers=0"]


def assert_ends_identical(recipe, images, run):
    assert len(figures(run, "step")) < LENGTH
    mte.pretrain(recipe, settings(images), out=run)
    mte.pretrain(recipe, settings(images), out=run.with_name("straight"))
    assert figures(run, "step") == list(range(1, LENGTH + 1))
    assert_same_run(run, run.with_name("straight"), tolerance=0)
    weights = "backbone/model.safetensors"
    assert (run / weights).read_bytes() == (run.with_name("straight") / weights).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tiny/ibot", "tiny/moby"])
def test_sigkill_in_the_second_epoch_changes_no_bit(tmp_path, images, recipe):
    run, log = tmp_path / "run", tmp_path / "log"
    command = ["-m", "mte", "pretrain", recipe, *settings(images), "--out", run]
    if recipe == "tiny/moby":
        command = accelerate("single.yaml", free_port(), *command)
    else:
        command.insert(0, sys.executable)
    with started(command, log, threads=torch.get_num_threads()) as process:
        wait_for_step(run, 5, process, log)
        os.killpg(process.pid, signal.SIGSTOP)
        with pytest.raises(UserError, match="Another run is writing"):
            mte.pretrain(recipe, settings(images), out=run)
        kill_with_children(process)
    assert_ends_identical(recipe, images, run)


@pytest.mark.slow
def test_sigterm_to_the_run_and_its_loader_workers_saves(tmp_path, images):
    run, log = tmp_path / "run", tmp_path / "log"
    command = [sys.executable, "-m", "mte", "pretrain", "tiny/byol", *settings(images)]
    command += ["data.workers=2", "--out", run]
    with started(command, log, threads=torch.get_num_threads()) as process:
        wait_for_step(run, 1, process, log)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(PATIENCE) == 75, log.read_text()
    assert "To continue" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert_ends_identical("tiny/byol", images, run)


@pytest.mark.parametrize("recipe", ["tiny/dino", "tiny/ibot"])
def test_a_batch_of_eight_equals_four_passes_of_two(tmp_path, images, recipe):
    common = [f"data.train={images}", *COMPARABLE, "train.steps=2"]
    mte.pretrain(recipe, common, out=tmp_path / "whole")
    mte.pretrain(recipe, [*common, "train.device_batch_size=2"], out=tmp_path / "passes")
    assert_same_run(tmp_path / "passes", tmp_path / "whole", tolerance=1e-5)


def test_a_resumed_run_may_change_its_speed_but_not_its_settings_or_data(tmp_path, images):
    data = shutil.copytree(images, tmp_path / "data")

    def pretrain(*changes):
        common = [f"data.train={data}", *COMPARABLE, "train.steps=1"]
        return mte.pretrain("tiny/mocov3", [*common, *changes], out=tmp_path / "run")

    pretrain()
    assert pretrain("train.log_every=5", "train.activation_checkpointing=true")["finished"]
    with pytest.raises(UserError, match=r"optimizer\.lr: 0\.0001 there, 0\.5 now"):
        pretrain("optimizer.lr=0.5")
    with pytest.raises(UserError, match=r"accumulation.*: 1 there, 2 now"):
        pretrain("train.device_batch_size=4")
    (data / "class0" / "0.png").unlink()
    with pytest.raises(UserError, match=r"data\.train: .24 images.* there, .23 images"):
        pretrain()
