import pytest

import mte
from tests.workflows.pictures import QUICK


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, hostile_data):
    """DINO with MTE and layer-wise positions, which has every analysis. Copy it to change it."""
    out = tmp_path_factory.mktemp("runs") / "<i>run"
    train, val = hostile_data
    keys = {"data.train": train, "data.val": val, "backbone.position": "lape"}
    tokens = {"mte.cls_tokens": 2, "mte.pooled_tokens": 2, "views.local_count": 0}
    mte.pretrain("tiny/dino", QUICK | keys | tokens, out=out)
    return out
