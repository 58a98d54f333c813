import gzip
import os
import tarfile

import pytest

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.sources import open_source
from tests.data.samples import encoded, flat, shades_and_labels, write, write_tar

pytestmark = pytest.mark.usefixtures("tables")


def tar_of(path, listing):
    """From "a.png=1 a.cls=cat": an image is given by its shade."""
    pairs = (member.split("=") for member in listing.split())
    members = [(n, encoded(flat(int(v))) if n.endswith("png") else v.encode()) for n, v in pairs]
    return write_tar(path, members)


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("0.png=1 0.cls=a 0.25.png=2 0.5.cls=b 0.5.png=3", [(1, "a"), (2, None), (3, "b")]),
        ("cat.0.png=1 cat.1.png=2 cat.1.mask.png=9", [(1, None), (2, None)]),
        ("b.cls=y a.mask.png=9 b.png=2 a.png=1 c.mask.png=9 a.cls=x", [(2, "y"), (1, "x")]),
        ("Dr.png=1 Dr.No.png=2 Dr.No.cls=b Dr.cls=a", [(1, "a"), (2, "b")]),
        ('7.0.png=1 7.1.png=2 7.json={"label":3.0}', [(1, "3"), (2, "3")]),
        ("0.png=1 0.cls=a 0.png=2 0.cls=b", [(1, "a"), (2, "b")]),
    ],
)
def test_every_image_is_read_once_with_its_own_label(tmp_path, listing, expected):
    assert shades_and_labels(open_source(tar_of(tmp_path / "a.tar", listing))) == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_what_is_left_out_is_counted_each_time(tmp_path, caplog, streaming):
    path = tar_of(tmp_path / "a.tar", "0.png=1 0.mask.png=9 1.mask.png=9 2.h5=? 0.cls=a")
    config = DataConfig(train=path, streaming=streaming, length=1 if streaming else None)
    for _ in range(1 if streaming else 2):  # the second time, from the converted copy
        caplog.clear()
        open_source(path, config)
        assert "2 .mask.png, 1 .h5 files are left out" in caplog.text


def test_a_file_with_two_names_is_two_images(tmp_path):
    write(tmp_path / "in", {"a.png": flat(1)})
    os.link(tmp_path / "in" / "a.png", tmp_path / "in" / "b.png")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(tmp_path / "in", ".")
    assert shades_and_labels(open_source(tmp_path / "a.tgz")) == [(1, None)] * 2


AT = 20 * 1024  # where a header starts
DAMAGE = {
    "a changed header": (lambda whole: whole[:AT] + b"X" + whole[AT + 1 :], None),
    "cut in a header": (lambda whole: whole[: AT + 100], None),
    "a hole": (lambda whole: whole[:AT] + bytes(2048) + whole[AT + 2048 :], None),
    "two in one": (lambda whole: whole * 2, None),
    "compressed and cut": (lambda whole: gzip.compress(whole)[:-6], None),
    "cut between members": (lambda whole: whole[:AT], "lacks its end mark"),
    "never filled": (lambda whole: whole[:AT].ljust(len(whole), b"\0"), "empty bytes"),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_named(tmp_path, warnings_logged, kind, streaming):
    path = tar_of(tmp_path / "shard.tar", " ".join(f"{n}.png={n}" for n in range(40)))
    damage, warning = DAMAGE[kind]
    path.write_bytes(damage(path.read_bytes()))
    config = DataConfig(train=path, streaming=streaming, length=40 if streaming else None)
    if warning is None:
        with pytest.raises(UserError, match=r"Cannot read .*shard\.tar"):
            open_source(path, config)
    else:
        open_source(path, config)
        assert str(path) in warnings_logged()
        assert warning in warnings_logged()
