import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import mte
from mte import UserError
from mte.core.overrides import read_yaml
from mte.data.loader import TrainLoader
from mte.recipe.loading import load_recipe

BRIEF = ["train.steps=4", "train.log_every=1", "device=cpu", "data.workers=0"]


def weights(folder):
    return load_file(folder / "backbone" / "model.safetensors")


def test_the_published_recipe_is_ibots_without_mixup():
    recipe = load_recipe("finetune")
    optimizer, views = recipe.optimizer, recipe.views
    assert (recipe.train.epochs, recipe.train.batch_size) == (200, 1024)
    assert (optimizer.lr, optimizer.lr_batch_size, optimizer.warmup) == (4e-3, 1024, 20 / 200)
    assert (optimizer.weight_decay, optimizer.layer_decay) == (0.05, 0.75)
    assert (recipe.backbone.drop_path, recipe.objective["label_smoothing"]) == (0.1, 0.1)
    assert (views.randaugment, views.cutmix, views.erasing, views.mixup) == (9, 1, 0.25, 0)


def test_it_learns_saves_a_classifier_and_leaves_the_model_alone(model, colours, tmp_path):
    before = (model / "model.safetensors").read_bytes()
    keys = ["train.steps=25", "optimizer.lr=0.2"]
    result = mte.evaluate("finetune", model, keys, **colours, out=tmp_path)
    assert (result["top1"], result["steps"], result["batch_size"]) == (100, 25, 8)
    assert mte.predict(tmp_path, colours["test"] / "red")["prediction"] == ["red"] * 3
    assert (model / "model.safetensors").read_bytes() == before


@pytest.mark.slow
def test_layers_start_from_the_model_and_move_by_the_layer_decay(make_encoder, colours, tmp_path):
    make_encoder(seed=3).save(tmp_path / "start" / "backbone")
    keys = [
        "train.steps=1",
        "optimizer.warmup=0",
        "optimizer.weight_decay=0",
        "optimizer.eps=1e-12",
    ]
    keys += ["optimizer.lr=0.01", "optimizer.lr_batch_size=null", "optimizer.layer_decay=0.5"]
    mte.evaluate("finetune", tmp_path / "start", keys, **colours, out=tmp_path / "tuned")
    start, tuned = weights(tmp_path / "start"), weights(tmp_path / "tuned")
    # Adam's first step moves a weight by its rate.
    for name, rate in (
        ("patch_embed.proj.weight", 0.01 / 8),
        ("blocks.0.mlp.fc1.weight", 0.01 / 4),
        ("blocks.1.mlp.fc1.weight", 0.01 / 2),
    ):
        assert float((tuned[name] - start[name]).abs().max()) == pytest.approx(rate, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "keys", "rate"),
    [(16, [], 3e-4), (192, [], 1e-4), (768, [], 5e-5), (64, ["optimizer.lr=1e-5"], 1e-5)],
)
def test_with_few_labels_a_narrow_transformer_gets_a_higher_rate(
    make_encoder, colours, tmp_path, width, keys, rate
):
    make_encoder(dim=width, depth=1).save(tmp_path / "start")
    mte.evaluate("finetune", tmp_path / "start", [*BRIEF, *keys], **colours, out=tmp_path / "tuned")
    config = read_yaml(tmp_path / "tuned" / "config.yaml")
    assert config["optimizer"]["lr"] == pytest.approx(rate)


@pytest.mark.slow
def test_a_new_resolution_starts_from_the_corrected_table(model, colours, tmp_path):
    keys = ["train.steps=1", "optimizer.lr=0", "optimizer.final_lr=0", "preset=published"]
    name, table = f"{model}#variance=measured", "position.learned.table"
    mte.evaluate("finetune", name, keys, **colours, image_size=32, out=tmp_path)
    original, resized = load_file(model / "model.safetensors")[table], weights(tmp_path)[table]
    assert resized.shape[1] == 1 + 8 * 8
    assert float(resized[:, 1:].std()) == pytest.approx(float(original[:, 1:].std()), rel=0.01)
    config = read_yaml(tmp_path / "config.yaml")
    assert (config["views"]["cutmix"], config["backbone"]["drop_path"]) == (1, 0.1)


@pytest.mark.slow
def test_the_untrained_baseline_gets_the_same_steps_without_layer_decay(model, colours, tmp_path):
    keys = [*BRIEF, "label_fraction=0.5"]
    result = mte.evaluate(
        "finetune", model, keys, **colours, baseline=f"random:{model}", out=tmp_path
    )
    assert result["steps"] == result["baseline"]["steps"] == 4
    assert result["n_train"] == json.loads((tmp_path / "summary.json").read_text())["images"] == 18
    configs = [read_yaml(folder / "config.yaml") for folder in (tmp_path, tmp_path / "baseline")]
    assert [config["optimizer"]["layer_decay"] for config in configs] == [0.85, 1]


@pytest.mark.slow
def test_a_stopped_run_gives_no_score_and_continues_to_the_same_weights(
    model, colours, tmp_path, monkeypatch
):
    whole = mte.evaluate("finetune", model, BRIEF, **colours, out=tmp_path / "whole")
    batches = TrainLoader.batches

    def interrupted(loader, start, stop):
        for batch in batches(loader, start, stop):
            if batch.step == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(TrainLoader, "batches", interrupted)
        with pytest.raises(UserError, match="same command continues"):
            mte.evaluate("finetune", model, BRIEF, **colours, out=tmp_path / "parts")
    assert not (tmp_path / "parts" / "results.json").exists()
    for _ in range(2):  # the second time, there is nothing left to train
        assert mte.evaluate("finetune", model, BRIEF, **colours, out=tmp_path / "parts") == whole
    torch.testing.assert_close(
        weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0
    )
    with pytest.raises(UserError, match=r"optimizer\.lr"):
        mte.evaluate(
            "finetune", model, [*BRIEF, "optimizer.lr=1"], **colours, out=tmp_path / "parts"
        )


def test_an_unreadable_training_image_is_left_out(model, colours, write_colours, tmp_path):
    train = write_colours(tmp_path, {"blue": 2, "red": 2})
    (train / "red" / "0.png").write_bytes(b"")
    result = mte.evaluate("finetune", model, BRIEF, train=train, test=colours["test"])
    assert (result["n_train"], result["batch_size"]) == (3, 3)
    assert list(result["excluded"]["train"]) == [str(train / "red" / "0.png")]
