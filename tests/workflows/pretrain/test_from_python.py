"""A user's own transform, classes, trackers and earlier run."""

import copy
import json
import os
import random
import signal
import subprocess
import sys
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from lightly.transforms import DINOTransform
from PIL import Image
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mte
from mte.engine.parallel.launch import Processes
from mte.engine.run import following
from mte.recipe.loading import load_recipe
from mte.workflows.pretrain.assembly import assemble
from tests.engine.launching import assert_same_run, final_state

CROP = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()])


def from_every_generator(image):
    noise = np.random.rand() + random.random() + torch.rand(3, 32, 32)
    return v2.functional.to_image(image.resize((32, 32))) / 510 + noise / 6


class LikeAlbumentations:
    additional_targets = ()

    def set_random_seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, *, image):
        top = self.generator.integers(4)
        return {"image": image[top : top + 32, :32]}


def stop(record):
    if record["step"] == 1:
        signal.raise_signal(signal.SIGTERM)


def first_batch(keys):
    run = assemble(load_recipe("tiny/dino", keys), Processes(torch.device("cpu")))
    return next(run.loader.batches(0, 1)), run.start.preprocessing


@pytest.mark.parametrize(
    "transform",
    [
        f"{__name__}:CROP",
        from_every_generator,
        LikeAlbumentations(),
        DINOTransform(32, local_crop_size=16, n_local_views=2),
        None,  # the Dataset has the transform
    ],
    ids=["named", "function", "arrays", "lightly", "dataset"],
)
@pytest.mark.slow
def test_a_run_with_a_random_transform_continues_exactly(transform, pictures, tmp_path):
    images = pictures if transform else ImageFolder(pictures, CROP)
    keys = {"data.train": images, "views.transform": transform, "train.steps": 4, "data.workers": 0}
    mte.pretrain("tiny/dino", keys, out=tmp_path / "whole")
    assert not mte.pretrain("tiny/dino", keys, out=tmp_path / "cut", callback=stop)["finished"]
    mte.pretrain("tiny/dino", keys | {"data.workers": 1}, out=tmp_path / "cut")
    assert_same_run(tmp_path / "cut", tmp_path / "whole", tolerance=0)
    views = first_batch(keys)[0].global_views
    assert not torch.equal(views[0], views[1])


@pytest.mark.parametrize("normalises", [False, True])
def test_its_views_are_normalised_once_as_evaluation_does(normalises, tmp_path):
    for index in range(8):
        Image.new("RGB", (32, 32), (200, 100, 50)).save(tmp_path / f"{index}.png")
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.4] * 3, [0.2] * 3)]
    keys = {"data.train": tmp_path, "data.mean": 0.5, "data.std": 0.25}
    batch, _ = first_batch(keys | {"views.transform": v2.Compose(steps[: 2 + normalises])})
    expected = (torch.tensor([200, 100, 50]) / 255 - 0.5) / 0.25
    torch.testing.assert_close(batch.global_views[0, 0, :, 0, 0], expected)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (v2.RandomResizedCrop(24), r"sizes \[\(24, 24\), \(24, 24\)\]\. Set views\.size"),
        (lambda image: 5 * torch.randn(3, 32, 32), "floats from 0 to 1"),
        (lambda image: None, "made a NoneType"),
        ("python:Compose", "Give it again"),
        (f"{__name__}:absent", "is not a pipeline"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(transform, cause, pictures):
    with pytest.raises(mte.UserError, match=cause):
        first_batch({"data.train": pictures, "views.transform": transform})


def test_a_thin_image_is_cropped_all_along_its_length(tmp_path):
    ramp = np.tile(np.linspace(0, 255, 320).astype(np.uint8), (32, 1))
    for index in range(8):
        Image.fromarray(ramp).save(tmp_path / f"{index}.png")
    keys = {
        "data.train": tmp_path,
        "data.framing": "centre",
        "views.jitter": 0,
        "views.solarize": 0,
    }
    means = first_batch(keys)[0].global_views.mean((2, 3, 4))
    assert means.min() < -0.8 < 0.8 < means.max()


def test_classes_stand_for_their_names(pictures, tmp_path):
    class Plain(mte.Objective):
        def head(self, copies):
            return mte.MlpHead(copies, [self.setting.dim, 4])

        def target(self, output, batch, progress):
            return output

        def image_loss(self, output, target):
            return F.mse_loss(output, target.flip(0))

    class Nowhere(mte.PositionScheme):
        def plan(self, patches, grid, stage):
            return mte.PositionPlan()

    keys = {"objective.name": Plain, "backbone.position": ["learned", Nowhere], "train.steps": 1}
    mte.pretrain("tiny/byol", keys | {"data.train": pictures}, out=tmp_path)
    assert f"{__name__}:Plain" in (tmp_path / "config.yaml").read_text()
    assert mte.load_backbone(tmp_path).spec.backbone.position[1].endswith(":Nowhere")


@pytest.mark.slow
@pytest.mark.parametrize("set_up", ["", "import logging; logging.basicConfig(); "])
def test_a_script_sees_progress_unless_it_has_set_up_logging(set_up, quick, tmp_path):
    code = f"{set_up}import mte; mte.pretrain('tiny/byol', {quick}, out={str(tmp_path)!r})"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ("step 3/3" in shown.stderr) == (not set_up)


@pytest.mark.slow
def test_trackers_get_the_recipe_and_a_continued_run_joins_itself(
    quick, records, tmp_path, monkeypatch
):
    store = (tmp_path / "mlruns").as_uri()
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    offline |= {"MLFLOW_TRACKING_URI": store, "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (offline | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    import mlflow
    import wandb

    keys, run = [*quick, "train.trackers=wandb,mlflow"], tmp_path / "run"
    mte.pretrain("tiny/byol", keys, out=run, callback=stop)
    ids, client = json.loads((run / "trackers.json").read_text()), mlflow.MlflowClient(store)
    assert client.get_run(ids["mlflow"]).info.status == "KILLED"
    ids["sent"]["mlflow"] -= 1  # as after a kill between a record and its note
    (run / "trackers.json").write_text(json.dumps(ids))
    mte.pretrain("tiny/byol", [*keys, "train.keep_checkpoints=1"], out=run)
    wandb.teardown()

    assert client.get_run(ids["mlflow"]).info.status == "FINISHED"
    assert os.environ.pop("WANDB_FINISH_TIMEOUT") == "20"
    logged = sorted((m.step, m.value) for m in client.get_metric_history(ids["mlflow"], "loss"))
    assert logged == [(record["step"], record["loss"]) for record in records(run)]
    assert client.get_run(ids["mlflow"]).data.params["objective.name"] == "byol"
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{ids['wandb']}.wandb"}
    assert any(b"grad_norm" in file.read_bytes() for file in files)


def test_an_unknown_tracker_is_refused(quick):
    with pytest.raises(mte.UserError, match="Did you mean 'wandb'"):
        mte.pretrain("tiny/byol", [*quick, "train.trackers=wand"], dry_run=True)


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.slow
def test_a_run_starts_from_all_of_an_earlier_one(size, quick, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    mte.pretrain("tiny/ibot", quick, out=first)
    with pytest.raises(mte.UserError, match=f"train.start_from={first}"):
        mte.pretrain("tiny/ibot", [*quick, "train.steps=9"], out=first)
    still = ["optimizer.lr=0", "teacher.momentum=1", "objective.centre_momentum=1"]
    keys = [*quick, *still, f"train.start_from={first}", f"views.size={size}"]
    mte.pretrain("tiny/ibot", keys, out=second)

    before, after = (
        load_file(run / "checkpoints/step-00000003.safetensors") for run in (first, second)
    )
    for name in (name for name in before if name.startswith(("student", "teacher", "state"))):
        if size == 32 or "position" not in name:
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=1e-7)
    resized = mte.load_backbone(first, image_size=size)
    torch.testing.assert_close(mte.load_backbone(second).state_dict(), resized.state_dict())
    with pytest.raises(mte.UserError, match=r"give backbone\.weights"):
        mte.pretrain("tiny/byol", [*quick, f"train.start_from={first}"], dry_run=True)


def test_a_backbone_without_auxiliary_cls_tokens_says_so(quick, caplog):
    keys = [*quick, "backbone.name=test_resnet"]
    assert "6 pooled tokens only" in mte.pretrain("tiny/byol", keys, dry_run=True)["derived"]["mte"]
    assert "no effect" not in caplog.text
    mte.pretrain("tiny/byol", [*keys, "mte.cls_tokens=4"], dry_run=True)
    assert "no effect: mte.cls_tokens" in caplog.text


@pytest.mark.slow
def test_an_encoder_or_a_timm_model_stands_for_a_model(model, colours, quick, tmp_path):
    encoder, resnet = mte.load_backbone(model), timm.create_model("test_resnet")
    by_object, by_path = (
        mte.evaluate("knn", m, baseline=resnet, **colours) for m in (encoder, model)
    )
    assert by_object | {"model": ""} == by_path | {"model": ""}
    assert mte.embed(resnet, colours["test"])["features"].shape == (9, resnet.num_features)
    mte.export_backbone(encoder, format="timm", out=tmp_path / "exported")
    mte.evaluate("finetune", resnet, ["train.steps=1"], image_size=32, **colours)

    before = copy.deepcopy(resnet.state_dict())
    keys = dict(key.split("=") for key in quick) | {
        "backbone.weights": resnet,
        "teacher.weights": encoder,
    }
    for _ in ("begun", "continued"):
        assert mte.pretrain("tiny/distill", keys, out=tmp_path / "run")["finished"]
    torch.testing.assert_close(resnet.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["backbone.heads=1", "backbone.position=learned,rope"])
def test_an_earlier_run_of_another_architecture_is_refused(key, quick, tmp_path):
    mte.pretrain("tiny/byol", quick, out=tmp_path)
    with pytest.raises(mte.UserError, match="Repeat that run's backbone"):
        mte.pretrain("tiny/byol", [*quick, key, f"train.start_from={tmp_path}"], dry_run=True)


@pytest.mark.slow
def test_an_earlier_run_goes_on_with_grey_images_and_frozen_blocks(quick, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    mte.pretrain("tiny/dino", [*quick, "teacher.momentum=0.5"], out=first)
    keys = [*quick, f"train.start_from={first}", "optimizer.frozen_blocks=1"]
    mte.pretrain("tiny/dino", [*keys, "data.train=builtin:fashion-mnist#test"], out=second)
    before, after = (mte.load_backbone(run) for run in (first, second))
    assert after.preprocessing == before.preprocessing
    saved, name = final_state(second), "blocks.0.mlp.fc1.weight"
    for network in ("student", "teacher"):
        assert torch.equal(saved[f"{network}.backbone.{name}"], before.backbone.state_dict()[name])


@pytest.mark.slow
def test_the_verdict_is_against_the_earlier_run_at_every_repeat(quick, colours, tmp_path):
    keys = [*quick, f"data.val={colours['train']}", "optimizer.lr=0.1"]
    first = mte.pretrain("tiny/byol", keys, out=tmp_path / "first")
    for _ in range(2):
        again = [*keys, f"train.start_from={tmp_path / 'first'}"]
        assert (
            mte.pretrain("tiny/byol", again, out=tmp_path / "second")["knn_start"]
            == first["knn_end"]
        )


def test_a_transform_that_fails_saves_the_run(pictures, tmp_path):
    calls = count()

    def failing(image):
        return CROP(image) if next(calls) < 40 else 1 / 0

    keys = {"data.train": pictures, "views.transform": failing, "data.workers": 0}
    with pytest.raises(mte.UserError, match=r"(?s)ZeroDivisionError.*Step 2 is saved"):
        mte.pretrain("tiny/byol", keys, out=tmp_path)


def test_a_random_dataset_has_no_pool(pictures):
    with pytest.raises(mte.UserError, match=r"Set views\.pool=null"):
        first_batch({"data.train": ImageFolder(pictures, CROP), "views.pool": 2})


def test_the_launchers_sigterm_does_not_cut_the_closing_short(quick, tmp_path, monkeypatch):
    def end(tracker, status):
        os.kill(os.getpid(), signal.SIGTERM)
        statuses.append(status)

    statuses, heard = [], []
    monkeypatch.setattr(following, "start_tracker", lambda *_: (Mock(), None))
    monkeypatch.setattr(following, "end_tracker", end)
    keys, before = (
        [*quick, "train.trackers=mlflow"],
        signal.signal(signal.SIGTERM, lambda *s: heard.append(s)),
    )
    monkeypatch.setattr(following, "import_module", Mock())
    try:
        mte.pretrain("tiny/byol", keys, out=tmp_path, callback=stop)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (statuses, heard) == (["KILLED"], [])


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("byol", ["mte.enabled=false", "mte.ten=false"]),
        ("byol", ["mte.cls_tokens=0", "mte.cls_start_std=1"]),
        ("byol", ["mte.ten=false", "mte.ten_residual=false"]),
        ("simclr", ["teacher.momentum=0.5"]),
    ],
)
def test_a_given_key_without_effect_is_warned_of(recipe, keys, quick, caplog):
    mte.pretrain(f"tiny/{recipe}", [*quick, *keys], dry_run=True)
    assert f"no effect: {keys[-1].partition('=')[0]}." in caplog.text


@pytest.mark.parametrize("knowingly", [False, True])
def test_a_files_key_that_its_shipped_base_leaves_idle_is_warned_of(
    knowingly, quick, tmp_path, caplog
):
    (tmp_path / "own.yaml").write_text("base: cifar10/byol\nmte: {mask: false}")
    keys = ["mte.cls_tokens=0"] if knowingly else []
    mte.pretrain(tmp_path / "own.yaml", [*quick, "train.batch_size=8", *keys], dry_run=True)
    assert ("no effect: mte.mask. Change mte.cls_tokens" in caplog.text) != knowingly
