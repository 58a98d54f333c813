"""What the first release read, it must read again under `data.edition=1`.

The expected values were printed by that release.
"""

import numpy as np
import pytest

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.pixels import Unreadable
from mte.data.sources import open_source
from tests.data.samples import Images, dicom, tiff, write, write_tar

RAMP = np.arange(48).reshape(6, 8)


def pgm(shade):
    """Written by hand, so that no library's version can change its bytes."""
    return b"P5 1 1 255\n" + bytes([shade])


def listed(root, text):
    return write(root, {"a.pgm": pgm(1), "b.pgm": pgm(2), "l.csv": text.encode()}) / "l.csv"


def archived(root, names):
    members = {name: pgm(n) if name.endswith("pgm") else b"%d" % n for n, name in enumerate(names)}
    return write_tar(root / "a.tar", members)


SOURCES = {
    "classes": lambda root: write(root, {"b/1.pgm": pgm(1), "a/2.pgm": pgm(2)}),
    "strays": lambda root: write(root, {"1.pgm": pgm(1), "a/2.pgm": pgm(2)}),
    "list": lambda root: listed(root, "path,label\na.pgm,-1\nb.pgm,3.0\n"),
    "list with a gap": lambda root: listed(root, "a.pgm,cat\nb.pgm,\n"),
    "tar": lambda root: archived(root, ["0.pgm", "0.mask.pgm", "0.cls", "1.cls", "1.pgm"]),
    "dataset": lambda root: Images([RAMP.astype("u1")], [4]),
    "fixed: DICOM": lambda root: write(
        root, {"1.pgm": pgm(1), "2.dcm": b"", "3": bytes(128) + b"DICM"}
    ),
    "fixed: NA folder": lambda root: write(root, {"NA/1.pgm": pgm(1), "a/2.pgm": pgm(2)}),
    "fixed: NA": lambda root: listed(root, "a.pgm,cat\nb.pgm,NA\n"),
    "fixed: wide row": lambda root: listed(root, "path,label\na.pgm,bear, polar\nb.pgm,fox\n"),
    "fixed: tar": lambda root: archived(root, ["0.pgm", "0.5.pgm", "1.pgm", "0.mask.pgm"]),
}
RELEASED = {
    "classes": "2-53706218ecf2a2de",
    "strays": "2-b746bc01771c7138",
    "list": "2-470f2f55b3a815e8",
    "list with a gap": "2-e7e0ad9a032c1a31",
    "tar": "2-da5f399491256b6b",
    "dataset": "1-6d4700f389fc1451",
    "fixed: DICOM": "1-c824c5c90c48ee62",
    "fixed: NA folder": "2-1bcb825bbd89e579",
    "fixed: NA": "2-be4187780e397a4c",
    "fixed: wide row": "2-bff7b4e652b9f6c7",
    "fixed: tar": "3-069cc8e041ad7da4",
}


@pytest.mark.usefixtures("tables")
@pytest.mark.parametrize("kind", SOURCES)
def test_a_fingerprint_changes_only_with_the_edition_and_only_if_a_fault_was_fixed(tmp_path, kind):
    spec = SOURCES[kind](tmp_path)
    assert open_source(spec, DataConfig(edition=1)).fingerprint == RELEASED[kind]
    try:
        today = open_source(spec).fingerprint
    except UserError:
        today = None
    assert (today != RELEASED[kind]) == kind.startswith("fixed")


def test_the_first_edition_decodes_as_it_did():
    lowest = np.where(RAMP < 8, np.finfo("f4").min, RAMP).astype("f4")
    with_alpha = np.dstack([RAMP, np.full_like(RAMP, 255)]).astype("f4")
    files = [
        tiff(lowest, extratags=[(42113, "s", 0, "-3.40282e+38", True)]),
        tiff(lowest, lowest + 1),
        tiff(with_alpha, photometric="minisblack", extrasamples=[2], metadata=None),
        dicom(RAMP.astype("u2")),
    ]
    source = open_source([Images(files), Images(files)], DataConfig(edition=1)).subset(range(4))
    for index, expected in enumerate((lowest[..., None], lowest[..., None], with_alpha)):
        np.testing.assert_array_equal(source.read(index), expected, strict=True)
    with pytest.raises(Unreadable, match="not an image"):
        source.read(3)
