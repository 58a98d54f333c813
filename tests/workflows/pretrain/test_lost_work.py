"""Whatever ends a run, its steps are kept; and what it says of its data is of today's data."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import mte
from mte.cli.early import SECTIONS
from mte.core.overrides import read_yaml
from mte.data.workers import run_jobs
from mte.recipe.loading import Recipe
from tests.engine.launching import assert_same_run

LONG = ["train.steps=12", "train.checkpoint_every=1000", "data.cache_mb=0"]


def after_step(step, action):
    return lambda record: record["step"] == step and action()


def saved_step(run):
    return int(max((run / "checkpoints").iterdir()).stem[5:])


@pytest.fixture
def images(pictures, tmp_path):
    return shutil.copytree(pictures, tmp_path / "images")


@pytest.fixture
def without_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_hang_up_saves(quick, tmp_path, without_nohup):
    hang_up = after_step(2, lambda: signal.raise_signal(signal.SIGHUP))
    assert not mte.pretrain("tiny/dino", [*quick, *LONG], out=tmp_path, callback=hang_up)[
        "finished"
    ]
    assert saved_step(tmp_path) == 3


@pytest.mark.slow
def test_a_closed_pipe_saves(quick, pictures, tmp_path, without_nohup):
    keys = [*quick, "train.steps=100000", f"data.val={pictures}", "monitor.every=2"]
    command = [sys.executable, "-m", "mte", "pretrain", "tiny/dino", *keys, "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        next(line for line in process.stdout if line.startswith(b"step 2/"))
        process.stdout.close()
        assert process.wait(300) == 75
    assert saved_step(tmp_path) >= 2


@pytest.mark.slow
def test_images_that_vanish_save_a_run_that_ends_as_an_unbroken_one(images, tmp_path):
    keys, run = [f"data.train={images}", *LONG, "train.device_batch_size=4"], tmp_path / "run"
    vanish = after_step(4, lambda: images.rename(tmp_path / "gone"))
    with pytest.raises(mte.UserError, match="Step 5 is saved"):
        mte.pretrain("tiny/moby", keys, out=run, callback=vanish)
    (tmp_path / "gone").rename(images)
    for out in (run, tmp_path / "unbroken"):
        assert mte.pretrain("tiny/moby", keys, out=out)["skipped_steps"] == 0
    assert_same_run(run, out, tolerance=0)


@pytest.mark.slow
def test_a_killed_worker_saves(quick, tmp_path):
    others = set(psutil.Process().children())
    kill = after_step(
        2, lambda: [child.kill() for child in set(psutil.Process().children()) - others]
    )
    with pytest.raises(mte.UserError, match=r"(?s)worker that reads images was killed.*is saved"):
        mte.pretrain("tiny/dino", [*quick, *LONG, "data.workers=1"], out=tmp_path, callback=kill)
    assert saved_step(tmp_path) >= 2


@pytest.mark.slow
def test_a_mended_file_is_named_and_the_run_may_go_on(images, tmp_path):
    keys, run, file = [f"data.train={images}", *LONG], tmp_path / "run", images / "g/1.png"
    whole = file.read_bytes()
    file.write_bytes(whole[:99])
    mte.pretrain(
        "tiny/dino",
        keys,
        out=run,
        callback=after_step(2, lambda: signal.raise_signal(signal.SIGTERM)),
    )
    file.write_bytes(whole)
    with pytest.raises(mte.UserError, match=r"g/1\.png changed.*train\.accept_changed_data=true"):
        mte.pretrain("tiny/dino", keys, out=run)
    with pytest.raises(mte.UserError, match="seed: 0 there"):
        mte.pretrain("tiny/dino", [*keys, "train.accept_changed_data=true", "seed=1"], out=run)
    assert mte.pretrain("tiny/dino", [*keys, "train.accept_changed_data=true"], out=run)["finished"]
    assert mte.pretrain("tiny/dino", keys, out=run)["finished"]
    (change,) = json.loads((run / "run.json").read_text())["data_changes"]
    assert "1.png" in change["change"]
    file.unlink()
    with pytest.raises(mte.UserError, match=r"as they are now, give train\.start_from"):
        mte.pretrain("tiny/dino", [*keys, "train.accept_changed_data=true"], out=run)


@pytest.mark.slow
def test_a_finished_run_scores_new_validation_images_afresh(quick, colours, tmp_path):
    def scores(out, val):
        summary = mte.pretrain(
            "tiny/byol",
            [
                *quick[1:],
                f"data.train={colours['test'] / 'red'}",
                "train.batch_size=3",
                f"data.val={val}",
            ],
            out=tmp_path / out,
        )
        return {key: value for key, value in summary.items() if key.startswith("knn")}

    first = scores("run", colours["train"])
    assert (
        scores("run", quick[0].partition("=")[2])
        == scores("new", quick[0].partition("=")[2])
        != first
    )


def test_readers_leave_a_runs_checkpoints_alone(quick, tmp_path):
    mte.pretrain("tiny/byol", [*quick, "train.checkpoint_every=2"], out=tmp_path)
    (tmp_path / "checkpoints/step-00000003.safetensors").write_bytes(b"being copied")
    (tmp_path / "checkpoints/.partial1").mkdir()
    before = sorted(os.listdir(tmp_path / "checkpoints"))
    mte.analyze(tmp_path, ["shifts=", "sizes="])
    assert sorted(os.listdir(tmp_path / "checkpoints")) == before


@pytest.mark.slow
def test_a_study_hears_a_signal_in_a_runs_last_step_and_keeps_accumulation(
    data, tmp_path, monkeypatch
):
    (file := tmp_path / "s.yaml").write_text(
        "recipe: tiny/mocov3\nseeds: [0]\narms: {a: {}, b: {mte.enabled: false}}"
    )
    keys, out = data | {"train.steps": 1}, tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(mte.Objective, "commit", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert not mte.study(file, keys, out=out)["finished"]
    assert os.listdir(out / "runs") == ["a.seed0"]
    shutil.rmtree(out / "runs")
    with pytest.raises(mte.UserError, match=r"accumulation.*: 1 there, 4 now"):
        mte.study(file, keys | {"train.device_batch_size": 2}, out=out)


@pytest.mark.slow
def test_every_path_may_begin_with_a_tilde_and_is_stored_whole(images, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(images)
    mte.pretrain("tiny/dino", ["data.train=r,~/images/g", "train.steps=1"], out="~/run")
    assert read_yaml(tmp_path / "run/config.yaml")["data"]["train"] == [
        str(images / c) for c in "rg"
    ]
    mte.embed("~/run", "~/images", out="~/features.npz")
    mte.inspect("~/images", out="~/views.png")
    mte.export_backbone("~/run", format="timm", out="~/exported")
    assert not Path("~").exists()


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases are written out"),
        ("train: &t {x: *t}", "Circular reference"),
        (BOMB.replace("[", "{<<: [").replace("]", "]}"), "aliases are written out"),
        ("data: {train: 2024-02-30}", "nothing at 2024-02-30"),
        ("objective: {prototypes: 1000000000000000}", "more memory than there is"),
        ("backbone: {dim: 100000000000000000000000}", "more memory than there is"),
    ],
    ids=["bomb", "recursive", "merged", "date", "huge", "overflowing"],
)
def test_an_absurd_recipe_is_refused(text, cause, tmp_path):
    (tmp_path / "r.yaml").write_text(f"base: tiny/dino\n{text}")
    with pytest.raises(mte.UserError, match=cause):
        mte.pretrain(tmp_path / "r.yaml", dry_run=True)


def test_a_name_that_is_too_long_is_not_blamed_on_the_disk(model, pictures, tmp_path):
    with pytest.raises(mte.UserError, match="shorter name"):
        mte.embed(model, pictures, out=tmp_path / f"{'x' * 300}.npz")


def test_a_queue_longer_than_the_data_is_warned_of(quick, caplog):
    for length, warned in ((24, False), (25, True)):
        mte.pretrain("tiny/moby", [*quick, f"objective.queue_length={length}"], dry_run=True)
        assert ("objective.queue_length=6" in caplog.text) == warned


@pytest.mark.parametrize("slip", ["trian.steps=3", "data.train=absent"])
def test_a_slip_is_reported_before_torch_is_imported(slip):
    assert set(SECTIONS) == set(Recipe.model_fields)
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); "
    code += f"from mte.cli.main import main; main(['pretrain', 'demo', '{slip}'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "False\n")


class Undeliverable:
    """As a batch in the memory of a worker that is still dying."""

    def __reduce__(self):
        return os.stat, ("",)


def undeliverable(job):
    return Undeliverable()


def test_no_worker_outlives_its_failure_to_end_a_later_step_by_its_death():
    others = set(multiprocessing.active_children())
    with pytest.raises(mte.UserError) as held:  # it keeps the loader from being collected
        next(run_jobs(undeliverable, range(9), 1, torch.device("cpu")))
    assert held.match("was killed")
    assert set(multiprocessing.active_children()) <= others
