import os
import unicodedata

import pytest

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.labels import require_labels
from mte.data.sources import open_source
from tests.data.samples import write

ROWS = [("img/a.png", "chèvre"), ("img/b c.png", "dog"), ("img/é.png", "chèvre")]
BODY = "".join(f"{path},{label}\n" for path, label in ROWS)
CLEAN = "path,label\n" + BODY


def open_list(folder, content, **keys):
    write(folder, [path for path, _ in ROWS] + ["img/x, y.png"])
    path = folder / "list.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_source(path, DataConfig(**keys))


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16, big end first": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "semicolons": CLEAN.replace(",", ";"),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "backslashes": CLEAN.replace("/", "\\"),
    "title": "My images\n\n" + CLEAN,
    "padded title": "My images,\n,\n" + CLEAN,
    "title with a comma": "My images, 2024\n" + CLEAN,
    "title and no header": "My images\n" + BODY,
    "no header": BODY,
    "blank rows": CLEAN.replace("\n", "\n\n,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join(f'"{path}","{label}"\n' for path, label in ROWS),
    "label first": "Class;File\n" + "".join(f"{label};{path}\n" for path, label in ROWS),
    "row numbers": ",file,species\n" + "".join(f"7,{path},{label}\n" for path, label in ROWS),
    "more columns": "path,site,label\n" + "".join(f"{p},north,{label}\n" for p, label in ROWS),
    "footer": CLEAN + "Total,3\n",
    "all at once": ("Scans;\n\n" + CLEAN.replace(",", ";").replace("/", "\\"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, way):
    source = open_list(tmp_path, SAVED[way])
    paths = [os.path.relpath(source.name(index), tmp_path) for index in range(len(source))]
    assert list(zip(paths, [source.classes[i] for i in source.labels], strict=True)) == ROWS


def test_a_plain_list_of_paths_may_hold_commas_and_absolute_paths(tmp_path):
    source = open_list(tmp_path, f"img/x, y.png\n{tmp_path}/img/a.png\n")
    assert [source.read(index).shape for index in range(len(source))] == [(8, 8, 3)] * 2
    assert source.labels is None


def test_columns_can_be_named(tmp_path):
    text = "left,right,site,kind\nimg/a.png,img/é.png,north,cat\n"
    with pytest.raises(UserError, match=r"holds the images \(left, right\)"):
        open_list(tmp_path, text)
    with pytest.raises(UserError, match=r"data\.label_column"):
        require_labels(open_list(tmp_path, text, image_column="right"))
    with pytest.raises(UserError, match="Did you mean 'kind'"):
        open_list(tmp_path, text, image_column="right", label_column="kinds")
    source = open_list(tmp_path, text, image_column="right", label_column="kind")
    assert (os.path.basename(source.name(0)), source.classes) == ("é.png", ("cat",))


def test_numbers_name_the_same_class_with_or_without_a_point(tmp_path):
    text = "".join(f"img/a.png,{label}\n" for label in ("10", "1.0E+01", "2.0", "2", "2.5", "07"))
    assert open_list(tmp_path, text).classes == ("2", "07", "10", "2.5")


@pytest.mark.parametrize("blank", ["", "NaN", "n/a", "#N/A", "#DIV/0!"])
def test_a_missing_label_is_reported_with_its_line(tmp_path, blank):
    with pytest.raises(UserError, match="line 5 has no label"):
        require_labels(open_list(tmp_path, CLEAN + f"img/a.png,{blank}\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no images|not text"),
        ("id,label\n17,cat\n", "with its ending"),
        ("a.png,cat\n", "relative to the list's own folder"),
        (CLEAN.replace("img/b", '"img/b'), "quotes"),
        (CLEAN.replace("dog", '"dog'), "quotes"),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        open_list(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("img/a.png tiger\n" * 120 + "img/a.png tiger shark\n", 121),
        ("path label\nimg/a.png tiger\nimg/a.png tiger shark\n", 3),
        (CLEAN + "img/a.png,bear, polar\n", 5),
        ("path;label\n" + "img/a.png;bear;polar\n" * 3, 2),
        ("img/a.png,fox,\n" * 120 + "img/a.png,bear, polar\n", 121),
        ("label,path\ncat,img/a.png\nbear, polar,img/a.png\n", 3),
    ],
    ids=range(6),
)
def test_a_row_with_a_cell_too_many_is_named(tmp_path, content, line):
    with pytest.raises(UserError, match=f"line {line} has .* quotes"):
        require_labels(open_list(tmp_path, content))


def test_a_row_may_lack_its_last_cell_and_not_its_label(tmp_path):
    text = "path,label,note\nimg/a.png,cat,blurred\nimg/é.png,dog\n"
    assert open_list(tmp_path, text).label_names() == ["cat", "dog"]
    with pytest.raises(UserError, match="line 3 has fewer cells"):
        require_labels(open_list(tmp_path, text.replace("dog", "blurred")))


def test_a_cell_with_two_findings_is_refused(tmp_path):
    with pytest.raises(UserError, match="'crack;dark' looks like several labels"):
        require_labels(open_list(tmp_path, CLEAN + "img/a.png,crack;dark\n"))


def test_images_listed_once_for_each_of_their_labels_are_refused(tmp_path):
    source = open_list(tmp_path, CLEAN + BODY.replace("chèvre", "dark"))
    with pytest.raises(UserError, match=r"2 images, such as img/a\.png, .* several labels"):
        require_labels(source)


def test_two_lists_that_disagree_on_labels_are_refused(tmp_path):
    first = open_list(tmp_path, CLEAN).description
    (other := tmp_path / "other.csv").write_text(CLEAN, encoding="utf-8")
    assert len(open_source([first, other]).labels) == 2 * len(open_source(first))
    other.write_text(CLEAN.replace("chèvre", "dark"), encoding="utf-8")
    with pytest.raises(UserError, match="listed with several labels"):
        require_labels(open_source([first, other]))


@pytest.mark.parametrize(
    ("header", "values", "is_label"),
    [
        ("finding", ["a", "b"], True),
        ("thyroid", ["a", "b"], True),
        ("Class ID", ["0", "1"], True),
        ("patient", ["a", "b"], False),
        ("Subject ID", ["a", "b"], False),
        ("fold", ["0", "1"], False),
        ("is_valid", ["True", "False"], False),
        ("width", ["640", "320"], False),
        ("orderID", ["a", "b"], False),
        ("part", ["train", "Val"], False),
        ("", ["train", "test"], False),
        ("what", [f"a cat on mat {n}" for n in range(30)], False),
    ],
)
def test_the_only_other_column_is_the_labels_unless_it_shows_otherwise(
    tmp_path, header, values, is_label
):
    text = f"path,{header}\n" * bool(header) + "".join(f"img/a.png,{value}\n" for value in values)
    for groups in ("auto", None):
        source = open_list(tmp_path, text, group_column=groups)
        assert source.label_names() == (values if is_label else None)
        assert source.reinterpreted != is_label
    if not is_label:
        with pytest.raises(UserError, match=r"data\.label_column"):
            require_labels(source)


def test_groups_and_splits_leave_the_label_column_clear(tmp_path):
    text = "path,split,finding,patient\nimg/a.png,train,cat,7\n"
    for groups in ("auto", None):
        assert open_list(tmp_path, text, group_column=groups).label_names() == ["cat"]
    by_patient = open_list(tmp_path, text, label_column="patient")
    assert (by_patient.label_names(), by_patient.groups) == (["7"], None)


@pytest.mark.parametrize("header", ["", "path,finding\n"])
@pytest.mark.parametrize("delimiter", ",\t ")
@pytest.mark.parametrize("bare", ["img/a.png\n", "img/a.png,\n"])
def test_labels_may_begin_far_down_the_list(tmp_path, header, delimiter, bare):
    content = (header + bare * 150 + "img/a.png,cat\n").replace(",", delimiter)
    assert open_list(tmp_path, content).label_names() == [None] * 150 + ["cat"]


def test_a_column_that_begins_far_down_leaves_the_label_open(tmp_path):
    content = "path,weather,finding\n" + "img/a.png,north,\n" * 150 + "img/a.png,north,cat\n"
    assert "set data.label_column" in open_list(tmp_path, content).labelling


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("windows-1251", ["кот", "пёс"]), ("Shift-JIS", ["猫", "犬"]), ("latin2", ["żółw", "łoś"])],
)
def test_an_encoding_can_be_named_and_yields_to_a_bom(tmp_path, encoding, labels):
    text = "".join(f"img/a.png,{label}\n" for label in labels)
    for saved in (encoding, "utf-8-sig", "utf-16", "utf-32"):
        assert open_list(tmp_path, text.encode(saved), encoding=encoding).label_names() == labels


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_is_never_guessed(tmp_path, encoding):
    with pytest.raises(UserError, match=r"not text in utf-8.*data\.encoding"):
        open_list(tmp_path, "img/a.png,x\n".encode(encoding) + b"\xe8" * (encoding == "cp1252"))
    with pytest.raises(ValueError, match="name an encoding"):
        DataConfig(encoding="cyrillics")
