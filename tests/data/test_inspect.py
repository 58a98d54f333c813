import json
import tempfile

import numpy as np
import pytest
from PIL import Image

import mte
from mte.cli.main import main
from tests.data.samples import PLAIN, flat, write


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["inspect", *map(str, arguments)])
    printed = capsys.readouterr()
    return stop.value.code, printed.out + printed.err * bool(stop.value.code)


@pytest.fixture
def scans(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ramp = np.linspace(100, 4095, 200).astype(np.uint16).reshape(10, 20)
    files = {"[b]/1.png": ramp, "[b]/2.png": ramp[:5], "c/3.png": ramp, "c/cut.png": b""}
    return write(tmp_path / "scans", files)


def test_it_describes_the_source_and_leaves_its_folder_alone(scans, capsys, monkeypatch):
    before = sorted(scans.rglob("*"))
    monkeypatch.chdir(scans)
    status, text = run(capsys, ".", "views.size=16")
    assert status == 0
    for fact in (
        "2: [b] (2), c (2)",
        "smallest 5×20, median 10×20",
        "3 images of 1 × uint16, from 100 to 4095",
        "c/cut.png: the file is empty",
        "data.low=100 data.high=4095",
    ):
        assert fact in text
    assert Image.open(text.split()[-1]).format == "PNG"
    assert sorted(scans.rglob("*")) == before


def test_the_proposed_scaling_can_be_typed_back(scans, capsys):
    _, text = run(capsys, scans, "views.size=16")
    keys = next(line for line in text.splitlines() if line.startswith("Scaling")).split()[1:]
    _, printed = run(capsys, scans, "views.size=16", *keys, "--json")
    assert (
        json.loads(printed)["preprocessing"]
        == mte.inspect(scans, ["views.size=16"])["preprocessing"]
    )


def test_the_sheet_shows_the_views_in_their_true_colours(tmp_path):
    write(tmp_path / "images", {"a.png": flat((200, 50, 10)), "b.png": flat((0, 90, 250))})
    mte.inspect(tmp_path / "images", {"views": PLAIN | {"size": 8}}, out=tmp_path / "views.png")
    colours = {colour: count for count, colour in Image.open(tmp_path / "views.png").getcolors()}
    assert colours[200, 50, 10] == colours[0, 90, 250] == 2 * 96 * 96


def test_it_still_reports_on_data_that_cannot_train(scans, capsys):
    write(scans, {"c/shallow.png": flat(9)})
    status, text = run(capsys, scans)
    assert status == 0
    assert "mixes depths" in text
    assert "1 images of 3 × uint8" in text


@pytest.mark.parametrize(("out", "message"), [("old.png", "exists"), ("scans/a.png", "elsewhere")])
def test_the_sheet_overwrites_nothing_and_stays_out_of_the_data(scans, capsys, out, message):
    write(scans.parent, {"old.png": b"mine"})
    status, text = run(capsys, scans, "--out", scans.parent / out)
    assert (status, message in text) == (2, True)
    assert (scans.parent / "old.png").read_bytes() == b"mine"
    assert not (scans / "a.png").exists()
