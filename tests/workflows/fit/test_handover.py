"""The classifier, the list and the page that `mte fit` leaves."""

import csv
import html
import re
import shutil

import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import mte
from mte.data.sources import open_source
from mte.evaluation.classification import Classification
from mte.evaluation.features import ReadingConfig
from mte.evaluation.linear import LinearConfig, evaluate_linear
from mte.workflows.evaluate.results import summarise
from mte.workflows.fit.handover import Scored, hand_over
from tests.workflows.pictures import write_classes

CLASSES = ("<script>alert(1)", "=$x^$ and a long name", "{{ 6*7 }} 猫")


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, records):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """A list of 36 images from 12 patients, without labels, by relative paths."""
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "=images", CLASSES, 12, seed=0)
    records = [
        {"path": f"=images/{name}/image{n}.png", "label": "", "patient": f"<p{n}>"}
        for n in range(12)
        for name in CLASSES
    ]
    write_rows("pool.csv", records)
    return records


def labelled(records):
    return [record | {"label": record["path"].split("/")[-2]} for record in records]


def with_a_probe(encoder, source, folder):
    config = LinearConfig(train={"steps": 10}, rates=(0.01,))
    task = Classification.open(source, None, config)
    outcome = evaluate_linear(encoder, task, config)
    parts = {"head": outcome.head, "classes": task.classes, "held_out": outcome.held_out}
    scored = Scored(summarise("fit", [outcome, outcome], task), task, outcome)
    return hand_over(folder, encoder, open_source(source), config, scored=scored, **parts), scored


@pytest.mark.slow
def test_the_list_can_be_filled_in_and_handed_back_and_is_then_kept(make_encoder, pool, tmp_path):
    encoder, out = make_encoder(), tmp_path / "out"
    for _ in range(2):
        first = hand_over(out, encoder, open_source("pool.csv"), ReadingConfig())
    assert first == out / "label_next.csv"
    assert "no score yet" in (out / "report.html").read_text(encoding="utf-8")
    assert mte.load_backbone(out).digest() == encoder.digest()
    listed = rows(first)
    write_rows(first, labelled(listed[:24]) + listed[24:])
    work = first.read_bytes()

    second, scored = with_a_probe(encoder, f"pool.csv,{first}", out)
    assert (first.read_bytes(), second.name) == (work, "label_next_2.csv")
    assert "36 images, 24 of them" in (out / "report.html").read_text(encoding="utf-8")
    assert scored.result["per_group"].keys() == {row["patient"] for row in listed[:24]}
    assert sorted(r["path"] for r in rows(second)) == sorted(r["path"] for r in listed[24:])


def test_the_list_has_no_copies_and_nothing_unreadable(make_encoder, pool, tmp_path):
    Image.open(pool[0]["path"]).save("of-labelled.bmp")
    shutil.copy(pool[-1]["path"], "of-unlabelled.png")
    (tmp_path / "empty.png").touch()
    more = [pool[0] | {"path": x} for x in ("of-labelled.bmp", "of-unlabelled.png", "empty.png")]
    write_rows("pool.csv", more + labelled(pool[:24]) + pool[24:])
    listed, _ = with_a_probe(make_encoder(), "pool.csv", tmp_path / "out")
    expected = {str(tmp_path / record["path"]) for record in [more[1], *pool[24:-1]]}
    assert sorted(row["path"] for row in rows(listed)) == sorted(expected)


def test_the_page_has_the_figures_of_scikit_learn_and_names_stay_text(make_encoder, pool, tmp_path):
    records = labelled(pool)
    for record in records[:12:3]:
        record["label"] = CLASSES[1]
    write_rows("pool.csv", records)
    listed, scored = with_a_probe(make_encoder(), "pool.csv", tmp_path / "out")
    assert listed is None
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert not re.search("<script|<p3>", page)
    cells = {
        html.unescape(name): re.findall(r"<td.*?>(.*?)</td>", row)
        for name, row in re.findall(r'<th scope="row" title="(.*?)">(.*?)</tr>', page, re.DOTALL)
    }
    truth, said = scored.task.test_labels, scored.outcome.answers[:, 0]
    precision, recall, _, counts = precision_recall_fscore_support(truth, said)
    for c, name in enumerate(scored.task.classes):
        assert cells[name] == [
            str(counts[c]),
            f"{100 * precision[c]:.1f}",
            f"{100 * recall[c]:.1f}",
        ]
        assert [int(n or 0) for n in cells[f"{c + 1}. {name}"]] == [
            *confusion_matrix(truth, said)[c]
        ]
    assert cells["any"] == ["36", "100.0", f"{scored.result['top1']:.1f}"]
    assert cells["<p3>"] == ["3", f"{scored.result['per_group']['<p3>']:.1f}"]
    assert page.count('class="tile"') == min(22, int((truth != said).sum())) > 0

    Image.new("RGB", (16, 16), "white").save("other.png")
    flags = mte.predict(tmp_path / "out", "other.png,pool.csv")["unfamiliar"]
    assert flags == [True] + [False] * 36
