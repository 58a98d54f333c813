"""`mte fit`, from no labels to all of them."""

import csv
import json
import signal
from pathlib import Path

import pytest
import torch

import mte
from mte.core.errors import UserError
from mte.data.loader import TrainLoader
from mte.workflows.evaluate.finetune import Stopped
from tests.workflows.pictures import write_classes

pytestmark = pytest.mark.slow
CLASSES = ("a", "b", "c")


@pytest.fixture
def listing(tmp_path, monkeypatch):
    """Lists 90 images, with labels on the first `count` of each class, from 10 patients."""
    monkeypatch.chdir(tmp_path)
    write_classes(Path("images"), CLASSES, 30, seed=0)

    def write(count, patients=False, counts=None):
        counts = dict.fromkeys(CLASSES, count) | (counts or {})
        lines = ["path,label" + ",patient" * patients]
        for number in range(30):
            for name in CLASSES:
                line = f"images/{name}/image{number}.png,{name * (number < counts[name])}"
                lines.append(line + f",p{number % 10}" * patients)
        Path("list.csv").write_text("\n".join(lines))
        return "list.csv"

    return write


@pytest.fixture
def fit(model):
    keys = {"backbone.weights": str(model), "views.size": 16, "train.steps": 10}
    keys |= {"train.device": "cpu", "data.workers": 0, "objective.hidden_dim": 16}

    def run(source, more=None, out="out", test=None):
        return mte.fit(source, keys | (more or {}), out=out, test=test)

    return run


@pytest.fixture
def shown(monkeypatch):
    """For each run, the images that its loader holds, and their labels."""
    runs, batches = [], TrainLoader.batches

    def noting(self, start, stop):
        names = [self.source.name(index) for index in range(len(self.source))]
        labels = self.source.label_names() or [None] * len(names)
        runs.append({Path(*Path(n).parts[-3:]): x for n, x in zip(names, labels, strict=True)})
        return batches(self, start, stop)

    monkeypatch.setattr(TrainLoader, "batches", noting)
    return runs


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def scored(folder="out"):
    return {Path(*Path(row["path"]).parts[-3:]) for row in rows(f"{folder}/predictions.csv")}


def patients(paths):
    return {int(path.stem.removeprefix("image")) % 10 for path in paths}


def test_the_score_is_of_unseen_patients_and_the_saved_model_learns_every_label(
    fit, listing, shown
):
    result = fit(listing(9, patients=True))
    first, final = shown
    assert patients(scored()).isdisjoint(patients(first))
    assert len(first) == 90 - 9 * len(patients(scored()))
    assert (len(final), sum(map(bool, final.values()))) == (90, 27)
    assert result["holds_for"] == "new groups"
    assert result["n_test"] == result["baseline"]["n_test"] == 9

    assert set(mte.predict("out", "list.csv")["prediction"]) <= set(CLASSES)
    assert all(Path("out", name).is_file() for name in ("report.html", "label_next.csv"))
    with pytest.raises(UserError, match="learnt the labels"):
        mte.evaluate("knn", "out", train="list.csv")


def test_more_labels_build_on_the_last_round_without_scoring_what_it_learnt(fit, listing, shown):
    assert "top1" not in fit(listing(0))
    assert len(rows("out/label_next.csv")) > 50
    fit(listing(6))
    before = mte.predict("out", "images")
    result = fit(listing(12))

    _, first, _, again, _ = shown
    taught = {path for run in (first, again) for path, label in run.items() if label}
    assert len(scored()) >= 12
    assert scored().isdisjoint(taught)
    assert result["learnt"] == 0
    start = json.loads(Path("out/rounds/3/first/run.json").read_text())["identity"]
    assert mte.load_backbone("out/rounds/2/first").digest() in start["backbone.weights"]
    assert mte.predict("out/rounds/2/result", "images") == before
    with pytest.raises(UserError, match="holds a classifier"):
        fit(listing(0))


@pytest.mark.parametrize("run", [1, 2])
def test_a_stopped_command_continues_to_the_same_model(fit, listing, monkeypatch, run):
    whole = fit(listing(6), out="whole")
    batches, calls = TrainLoader.batches, []

    def interrupted(self, start, stop):
        calls.append(start)
        if len(calls) == run:
            signal.raise_signal(signal.SIGINT)
        return batches(self, start, stop)

    monkeypatch.setattr(TrainLoader, "batches", interrupted)
    with pytest.raises(Stopped):
        fit("list.csv")
    with pytest.raises(UserError, match=r"train\.steps: 10 there, 12 now"):
        fit("list.csv", {"train.steps": 12})
    assert fit("list.csv")["top1"] == whole["top1"]
    assert len(calls) == 3
    assert calls[run] > 0
    torch.testing.assert_close(*(mte.load_backbone(x).state_dict() for x in ("whole", "out")))


def test_the_test_images_give_the_score_and_leave_the_model_alone(fit, listing):
    fit(listing(6), out="alone")
    result = fit("list.csv", test=write_classes(Path("test"), CLASSES, 5, seed=1))
    answers = mte.predict("out", "test")
    assert answers == mte.predict("alone", "test")
    hits = [
        Path(path).parent.name == x for path, x in zip(*list(answers.values())[:2], strict=True)
    ]
    assert result["top1"] == pytest.approx(100 * sum(hits) / 15)


def test_the_starting_weights_are_saved_when_training_ruins_them(
    fit, write_colours, model, tmp_path
):
    images = write_colours(tmp_path / "images", {"red": 20, "green": 20, "blue": 20})
    result = fit(images, {"optimizer.lr": 0}, out=tmp_path / "out")  # the head stays at zero
    assert "clearly worse" in result["notes"][0]
    assert result["top1"] == 100
    assert mte.load_backbone(tmp_path / "out").digest() == mte.load_backbone(model).digest()
    answers = mte.predict(tmp_path / "out", images)
    assert answers["prediction"] == [Path(path).parent.name for path in answers["path"]]


def test_a_class_with_one_label_is_taught_and_one_label_each_gives_no_score(fit, listing, shown):
    assert fit(listing(6, counts={"c": 1}))["per_class"]["c"] is None
    assert "c" in shown[0].values()
    result = fit(listing(1))
    assert "top1" not in result
    assert "not calibrated" in result["notes"][0]
    assert not Path("out/results.json").exists()
    assert len(mte.predict("out", "images")["prediction"]) == 90


def test_refusals_leave_nothing_in_the_way(fit, listing):
    with pytest.raises(UserError, match="belong to 'a'"):
        fit(listing(0, counts={"a": 3}))
    with pytest.raises(UserError, match="as --test"):
        fit(listing(3), {"data.val": "images"})
    with pytest.raises(UserError, match="frozen_blocks"):
        fit("list.csv", {"optimizer.frozen_blocks": 9})
    fit("list.csv")
    assert [path.name for path in Path("out/rounds").iterdir()] == ["1"]
    Path("other").mkdir()
    Path("other/report.html").write_text("mine")
    with pytest.raises(UserError, match="Choose another --out"):
        fit("list.csv", out="other")


def test_a_convolutional_network_with_mte_continues_without_its_keys(fit, listing, make_encoder):
    make_encoder(size=64, name="test_resnet").save("resnet")
    keys = {"backbone.weights": "resnet", "views.size": 64, "train.steps": 2, "mte.enabled": True}
    result = fit(listing(3), keys | {"train.batch_size": 4})
    assert mte.fit("list.csv", out="out")["per_class"] == result["per_class"]
