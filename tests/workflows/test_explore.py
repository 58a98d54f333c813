"""`mte explore` finds what was planted, and writes only where it may."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import mte
from mte.workflows.explore import explore
from tests.models.samples import run_command, small_encoder
from tests.workflows.analysis.test_page import Page
from tests.workflows.pictures import HOSTILE_CLASSES

FILES = {"index.html", "duplicates.csv", "outliers.csv", "labels.csv", "map.csv", "explore.json"}


@pytest.fixture
def planted(pictures, tmp_path, monkeypatch):
    """Tinted pictures, with a copy, a foreign image, a wrong label and a broken file."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(pictures, tmp_path / "images")
    Image.open(folder / "r/0.png").resize((44, 40)).save(folder / "r/copy.jpg", quality=90)
    squares = np.indices((40, 40)).sum(0) // 2 % 2 * 255
    Image.fromarray(squares.astype(np.uint8)).save(folder / "g/foreign.png")
    (folder / "b/5.png").rename(folder / "r/misfiled.png")
    (folder / "b/broken.png").write_text("no image")
    return "images"


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_was_planted_is_found(planted, tmp_path):
    assert run_command("explore", "pixels", planted, "--out", "look") == 0
    assert {path.name for path in (tmp_path / "look").iterdir()} == FILES
    assert rows_of("look/duplicates.csv") == [
        ["path", "group"],
        ["images/r/0.png", "1"],
        ["images/r/copy.jpg", "1"],
    ]
    header, *outliers = rows_of("look/outliers.csv")
    assert (header, outliers[0][0], len(outliers)) == (
        ["path", "score"],
        "images/g/foreign.png",
        26,
    )
    scores = [float(score) for _, score in outliers]
    assert scores == sorted(scores, reverse=True)
    header, clearest, *_ = rows_of("look/labels.csv")
    assert header == ["path", "label", "suggested", "share"]
    assert clearest[:3] == ["images/r/misfiled.png", "r", "b"]
    header, *places = rows_of("look/map.csv")
    assert header == ["path", "x", "y", "label"]
    assert all(path.split("/")[1] == label for path, _, _, label in places)
    text = Page(tmp_path / "look/index.html").text
    assert all(name in text for name in ("copy.jpg", "foreign.png", "misfiled.png", "broken.png"))


@pytest.mark.slow
def test_labels_may_be_partly_or_wholly_missing(planted, tmp_path):
    result = explore("pixels", "images/*/*.png", out="look")
    assert (result["labels"]["path"], set(result["map"]["label"])) == ([], {""})
    assert list(result["excluded"]) == ["images/b/broken.png"]
    assert "Labels to check" not in Page(tmp_path / result["page"]).text

    files = sorted(file.relative_to(tmp_path) for file in tmp_path.glob("images/*/*"))
    rows = (f"{file},{file.parent.name.replace('g', '')}" for file in files)
    (tmp_path / "some.csv").write_text("\n".join(["path,label", *rows]))
    result = mte.explore("pixels", "some.csv", out="look")
    assert result["labels"]["path"][0] == "images/r/misfiled.png"
    assert result["map"]["label"].count("") == 9
    assert "no label" in Page(tmp_path / result["page"]).texts


def test_the_page_is_self_contained_and_names_stay_text(hostile_data, tmp_path):
    small_encoder().save(tmp_path / "<i>model")
    source = shutil.copytree(hostile_data[0], tmp_path / "<i>images")
    shutil.copy(min(source.rglob("*.png")), source / HOSTILE_CLASSES[2] / "<i>copy.png")
    (source / HOSTILE_CLASSES[0] / "<i>broken.png").touch()
    page = Page(tmp_path / explore(tmp_path / "<i>model", source, out=tmp_path / "look")["page"])
    assert {"labels differ", *HOSTILE_CLASSES} <= set(page.texts)
    assert '"><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac$ 猫' in page.text
    assert not page.tags & {"script", "i", "link", "iframe"}
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    addresses = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(re.match("data:image/|#", address) for address in addresses)


@pytest.mark.parametrize(("count", "seeds"), [(1, 1), (2, 2), (4, 4), (6, 1)])
def test_a_few_deep_images_with_many_bands_are_enough(tmp_path, count, seeds):
    for index in range(count):
        (tmp_path / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        bands = np.random.default_rng(index % seeds).integers(0, 4096, (120, 9, 5), np.uint16)
        np.save(tmp_path / "images" / str(index % 2) / f"{index}.npy", bands)
    result = explore("pixels", tmp_path / "images", out=tmp_path / "look")
    assert len(result["duplicates"]["path"]) == (count if count > seeds else 0)
    assert np.isfinite([result["outliers"]["score"], result["map"]["x"]]).all()


@pytest.mark.slow
def test_only_its_own_unchanged_output_is_replaced(planted, tmp_path):
    look = tmp_path / "look"
    look.mkdir()
    (look / "notes.txt").write_text("mine")
    explore("pixels", planted, out=look)
    first = contents(look)
    explore("pixels", planted, out=look)
    assert contents(look) == first
    assert first[look / "notes.txt"] == b"mine"

    newer = json.loads(first[look / "explore.json"]) | {"format_version": 2}
    changes = dict.fromkeys(FILES, ("a week's work", "has been changed since"))
    for name, (text, cause) in [*changes.items(), ("explore.json", (json.dumps(newer), "Upgrade"))]:
        (look / name).write_text(text)
        with pytest.raises(mte.UserError, match=cause):
            explore("pixels", planted, out=look)
        assert contents(look) == first | {look / name: text.encode()}
        (look / name).write_bytes(first[look / name])
    with pytest.raises(mte.UserError, match="is a file, not a folder"):
        explore("pixels", planted, out=look / "notes.txt")
    with pytest.raises(mte.UserError, match="There is nothing at"):
        explore("pixels", "imagez", out="new")
    assert not (tmp_path / "new").exists()


def test_an_encoder_is_explored_and_exported(planted, tmp_path):
    encoder = small_encoder()
    assert len(mte.explore(encoder, planted)["duplicates"]["path"]) == 2
    assert mte.export_backbone(encoder, format="timm", out="exported")["difference"] < 1e-5
