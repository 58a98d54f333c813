"""Runs store these values, and cannot continue if the same data gives another."""

import numpy as np
import pytest

from mte.data.config import DataConfig
from mte.data.sources import open_source
from tests.data.samples import Images, write, write_tar

pytestmark = pytest.mark.usefixtures("tables")


def pgm(shade):
    """Written by hand, so that no library's version can change its bytes."""
    return b"P5 1 1 255\n" + bytes([shade])


def listed(root, text):
    return write(root, {"a.pgm": pgm(1), "b.pgm": pgm(2), "l.csv": text.encode()}) / "l.csv"


def archived(root, names):
    members = {name: pgm(n) if name.endswith("pgm") else b"%d" % n for n, name in enumerate(names)}
    return write_tar(root / "a.tar", members)


STORED = {
    "2-53706218ecf2a2de": lambda root: write(root, {"b/1.pgm": pgm(1), "a/2.pgm": pgm(2)}),
    "2-b746bc01771c7138": lambda root: write(root, {"1.pgm": pgm(1), "a/2.pgm": pgm(2)}),
    "2-470f2f55b3a815e8": lambda root: listed(root, "path,label\na.pgm,-1\nb.pgm,3.0\n"),
    "2-e7e0ad9a032c1a31": lambda root: listed(root, "a.pgm,cat\nb.pgm,\n"),
    "2-da5f399491256b6b": lambda root: archived(
        root, ["0.pgm", "0.mask.pgm", "0.cls", "1.cls", "1.pgm"]
    ),
    "1-6d4700f389fc1451": lambda root: Images([np.arange(48, dtype="u1").reshape(6, 8)], [4]),
}


@pytest.mark.parametrize("fingerprint", STORED)
def test_a_fingerprint_stays_as_it_was_stored(tmp_path, fingerprint):
    spec = STORED[fingerprint](tmp_path)
    assert open_source(spec, DataConfig(exact_labels=True)).fingerprint == fingerprint
    by_default = open_source(spec)
    assert by_default.reinterpreted == (by_default.fingerprint != fingerprint)


def test_lists_that_disagree_on_a_group_keep_their_stored_fingerprint(tmp_path):
    longer = listed(tmp_path, "path,ward\na.pgm,007\nb.pgm,w8\n")
    (shorter := tmp_path / "m.csv").write_text("path,ward\na.pgm,w7\n")
    source = open_source((str(longer), str(shorter)), DataConfig(group_column="ward"))
    assert source.spelled_groups() == ["007", "w8", "007"]
    assert source.fingerprint == "3-37aee02c9873adbc"
