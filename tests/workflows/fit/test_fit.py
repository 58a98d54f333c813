"""`mte fit`, from no labels to all of them."""

import csv
import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mte
from mte.core.errors import UserError
from mte.data.loader import TrainLoader
from mte.data.sources import open_source
from mte.engine.parallel.launch import start_processes
from mte.evaluation.duplicates import Contents
from mte.evaluation.splits import Split, labels_of
from mte.workflows.evaluate.finetune import Stopped
from mte.workflows.fit.settings import FitChooser, read_recipe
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
        pairs = sorted(zip(names, labels, strict=True), key=lambda pair: bool(pair[1]))
        runs.append({Path(*Path(name).parts[-3:]): label for name, label in pairs})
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

    test = write_colours(tmp_path / "test", {"red": 3, "green": 3, "blue": 3})
    (test / "blue").rename(test / "another")
    fit(images, {"optimizer.lr": 0}, out=tmp_path / "tested", test=test)
    assert mte.predict(tmp_path / "tested", images) == answers
    assert "+0.00 points" not in (tmp_path / "tested/report.html").read_text(encoding="utf-8")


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


def fill(path, count, label="label", image="path", changes=lambda row: {}):
    """As a spreadsheet saves it."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    for record in records[:count]:
        record[label] = Path(record[image]).parent.name
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, records[0], delimiter=";")
        writer.writeheader()
        writer.writerows(record | changes(record) for record in records)


def test_the_same_command_reads_every_list_that_was_filled_in(fit, listing, shown):
    source = listing(0)
    fill(fit(source)["label_next"], 15)
    fill(fit(source)["label_next"], 12)
    assert Path(fit(source)["label_next"]).name == "label_next_3.csv"
    assert [sum(map(bool, run.values())) for run in shown[::2]] == [0, 15, 27]

    shutil.rmtree("out/rounds/1")
    fit(source)
    assert sorted(path.name for path in Path("out/rounds").iterdir()) == ["2", "3"]


def test_a_list_is_written_so_that_the_keys_of_the_source_read_it(fit, listing):
    listing(3)
    Path("images").rename("Röntgen, 2")
    text = re.sub(r"images(/.*png)", r'"Röntgen, 2\1"', Path("list.csv").read_text())
    Path("list.csv").write_text(text.replace("path,label", "file,finding"), "cp1252")
    keys = {"data": {"encoding": "cp1252", "image_column": "file", "label_column": "finding"}}
    fill(fit("list.csv", keys)["label_next"], 12, "finding", "file")
    result = fit("list.csv", keys)
    assert result["n_test"] + result["n_train"] == 21


def test_a_blank_list_that_is_part_of_the_source_is_not_replaced(fit, listing):
    listed = Path(fit(listing(3))["label_next"])
    before = listed.read_bytes()
    assert Path(fit(f"list.csv,{listed}")["label_next"]) != listed
    assert listed.read_bytes() == before


def test_patients_stay_apart_when_a_spreadsheet_has_rewritten_their_names(fit, listing, shown):
    source = listing(2, patients=True)
    listed = fit(source)["label_next"]
    fill(listed, 40, changes=lambda row: {"patient": row["patient"] + ".0E+0"})
    result = fit(source)
    assert set(result["per_group"]) <= {f"p{number}" for number in range(10)}
    assert patients(scored()).isdisjoint(patients(shown[-2]))


def test_patients_that_are_named_only_later_are_not_scored_if_they_were_learnt(listing):
    seen = labels_of(open_source(listing(2)).labelled())  # a third of p0 and of p1
    images = Contents(open_source(listing(30, patients=True)))
    tested = Split(images, images, images.source.labels).tested(np.arange(90), seen)
    assert set(tested.groups) == {f"p{number}" for number in range(2, 10)}


def test_sixteen_bit_images_keep_their_range_when_a_list_comes_back(fit, tmp_path):
    random = np.random.default_rng(0)
    for number in range(300):
        (folder := tmp_path / "deep" / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        values = random.integers(0, 1000 + 10 * number, (16, 16), np.uint16)
        Image.fromarray(values).save(folder / f"{number}.png")
    (source := tmp_path / "deep.csv").write_text("\n".join(map(str, tmp_path.glob("deep/*/*"))))
    fill(fit(source, out=(out := tmp_path / "out"))["label_next"], 24)
    fit(source, out=out)
    start = json.loads((out / "rounds/2/first/run.json").read_text())["identity"]
    assert mte.load_backbone(out / "rounds/1/first").digest() in start["backbone.weights"]


def test_a_list_that_comes_back_does_not_change_the_size(model, tmp_path):
    for name, side in (("a", 96), ("b", 96), ("c", 112)):
        Image.new("L", (side, side)).save(tmp_path / f"{name}.png")
    (listed := tmp_path / "list.csv").write_text("path\na.png\nb.png\nc.png")
    (again := tmp_path / "again.csv").write_text("path\nc.png")
    sources = (str(listed), str(again), str(again))
    recipe = read_recipe(sources, {"backbone.weights": str(model)})
    chooser = FitChooser(recipe, open_source(sources), start_processes("cpu"))
    assert chooser.views_size()[0] == 96
