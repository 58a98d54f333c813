import csv
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import mte
from mte import UserError


@pytest.fixture
def new_images(write_colours, tmp_path):
    """One folder of images, the second of which is empty, under a name that needs quoting."""
    folder = write_colours(tmp_path / 'é, "new"', {"green": 4}, seed=5)
    (folder / "green" / "1.png").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def classifier(model, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    mte.evaluate("linear", model, ["train.steps=50"], **colours, out=folder)
    return folder


def test_embed_writes_each_readable_images_features_beside_its_path(
    mte_command, model, new_images, tmp_path
):
    for name in ("f.npz", "f.parquet"):
        _, err = mte_command("embed", model, new_images, "--out", tmp_path / name)
        assert "1.png" in err
    stored, table = np.load(tmp_path / "f.npz"), pq.read_table(tmp_path / "f.parquet").to_pydict()
    paths = [str(new_images / "green" / f"{number}.png") for number in (0, 2, 3)]
    assert stored["paths"].tolist() == table["path"] == paths
    assert stored["labels"].tolist() == table["label"] == ["green"] * 3
    encoder = mte.load_backbone(model)
    with torch.no_grad():
        expected = encoder(torch.stack([encoder.preprocess(path) for path in paths]))
    np.testing.assert_allclose(stored["features"], expected, atol=5e-3)  # a GPU convolves in TF32
    np.testing.assert_array_equal(table["features"], stored["features"])


def test_pixels_are_the_preprocessed_pixels(colours):
    path = colours["test"] / "red" / "0.png"
    features = mte.embed("pixels", path, ["data.mean=0", "data.std=1"])["features"]
    expected = np.asarray(Image.open(path)).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(features, expected.reshape(1, -1), atol=1e-6)


def test_the_variance_correction_acts_only_at_a_new_size(model, colours):
    def features(variance, size):
        name = f"{model}#variance={variance}"
        return mte.embed(name, colours["test"], image_size=size)["features"]

    np.testing.assert_array_equal(features("off", 16), features("measured", 16))
    assert not np.allclose(features("off", 32), features("measured", 32), atol=1e-4)


def test_random_is_the_same_architecture_with_other_weights(make_encoder, colours, tmp_path):
    make_encoder(seed=7, dim=24).save(tmp_path)
    names = (tmp_path, f"random:{tmp_path}")
    own, fresh = (mte.embed(name, colours["test"])["features"] for name in names)
    assert own.shape == fresh.shape == (9, 24)
    assert not np.allclose(own, fresh, atol=0.1)


def test_an_existing_or_unknown_kind_of_file_is_refused(mte_command, model, colours, tmp_path):
    (tmp_path / "kept.npz").write_text("mine")
    for name, message in (
        ("kept.npz", "already exists"),
        ("f.npy", ".npz or .parquet"),
        ("kept.npz/f.npz", "not a folder"),
    ):
        _, err = mte_command("embed", model, colours["test"], "--out", tmp_path / name, status=2)
        assert message in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_predict_names_classes_from_a_classifier_that_has_moved(
    mte_command, classifier, new_images, tmp_path
):
    moved = shutil.copytree(classifier, tmp_path / "moved")
    _, err = mte_command("predict", moved, new_images / "green", "--out", tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == [f"{new_images}/green/{n}.png" for n in (0, 2, 3)]
    assert all(row["prediction"] == "green" and float(row["probability"]) > 1 / 3 for row in rows)
    assert "1.png" in err


def test_predict_gives_every_classs_probability_and_flags_what_is_new(
    mte_command, classifier, colours, tmp_path
):
    Image.fromarray(np.uint8(np.eye(16) * 255)).save(tmp_path / "line.png")
    source = f"{tmp_path / 'line.png'},{colours['train']}"
    _, err = mte_command(
        "predict", classifier, source, "--probabilities", "--out", tmp_path / "p.csv"
    )
    with (tmp_path / "p.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["unfamiliar"] for row in rows] == ["True"] + ["False"] * 36
    assert "1 of 37 images are unlike" in err
    for row in rows:
        shares = [float(row[f"probability_{name}"]) for name in ("blue", "green", "red")]
        assert sum(shares) == pytest.approx(1, abs=1e-5)
        assert row["probability"] == row[f"probability_{row['prediction']}"] == str(max(shares))
    # All 36 held-out answers were right.
    assert np.mean([float(row["probability"]) for row in rows[1:]]) == pytest.approx(0.98, 0.015)


def test_the_labels_of_test_do_not_shape_the_classifier(classifier, model, colours, tmp_path):
    for name, other in (("red", "blue"), ("blue", "red")):
        shutil.copytree(colours["test"] / name, tmp_path / "swapped" / other)
    sources = colours | {"test": tmp_path / "swapped"}
    mte.evaluate("linear", model, ["train.steps=50"], **sources, out=tmp_path / "out")
    heads = (folder / "classifier.safetensors" for folder in (classifier, tmp_path / "out"))
    assert len({path.read_bytes() for path in heads}) == 1


def test_a_probe_on_pixels_predicts_too_and_keeps_no_image(colours, tmp_path):
    mte.evaluate("linear", "pixels", ["train.steps=5"], **colours, out=tmp_path)
    answers = mte.predict(tmp_path, colours["test"] / "blue")
    assert (answers["prediction"], answers["unfamiliar"]) == (["blue"] * 3, [None] * 3)


def test_what_is_not_this_classifier_is_refused(classifier, model, make_encoder, colours, tmp_path):
    with pytest.raises(UserError, match="no classifier"):
        mte.predict(model, colours["test"])
    copy = shutil.copytree(classifier, tmp_path / "copy")
    make_encoder(seed=1).save(copy / "backbone")
    with pytest.raises(UserError, match="do not belong together"):
        mte.predict(copy, colours["test"])
    (copy / "classifier.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        mte.predict(copy, colours["test"])
