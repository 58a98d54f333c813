import pytest

import mte
from tests.studies.pictures import HOSTILE_CLASSES, QUICK, write_classes


@pytest.fixture(scope="session")
def hostile_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    name = '"><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac$ 猫'
    return [write_classes(root / s, HOSTILE_CLASSES, 8, seed, name) for seed, s in enumerate("ab")]


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, hostile_data):
    """DINO with MTE and layer-wise positions, which has every analysis. Copy it to change it."""
    out = tmp_path_factory.mktemp("runs") / "<i>run"
    train, val = hostile_data
    keys = {"data.train": train, "data.val": val, "backbone.position": "lape"}
    tokens = {"mte.cls_tokens": 2, "mte.pooled_tokens": 2, "views.local_count": 0}
    mte.pretrain("tiny/dino", QUICK | keys | tokens, out=out)
    return out
