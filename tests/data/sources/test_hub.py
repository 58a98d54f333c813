import sys

import pytest

from tests.data.hub import serving
from tests.data.samples import flat, write, write_parquet
from tests.engine.launching import PATIENCE, started

CARD = b"""---
dataset_info:
  features:
  - {name: image, dtype: image}
  - {name: label, dtype: {class_label: {names: {'0': cat, '1': dog}}}}
  splits:
  - {name: train, num_bytes: 100, num_examples: 1}
  - {name: validation, num_bytes: 100, num_examples: 1}
  dataset_size: 1000000000000000
---
"""
# Two processes at once, and then one that is offline.
SCRIPT = """
import multiprocessing, datasets, huggingface_hub
from mte.data.sources import open_source

def check():
    assert open_source("hf:lab/scans#validation").label_names() == ["dog"]

datasets.config.USE_PARQUET_EXPORT = False  # which would ask a second host
ranks = [multiprocessing.get_context("fork").Process(target=check) for _ in range(2)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
assert [rank.exitcode for rank in ranks] == [0, 0]
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
check()
"""


@pytest.mark.slow
def test_only_the_named_split_is_fetched_once_and_then_serves_offline(tmp_path, monkeypatch):
    hub, fetched = write(tmp_path / "hub", {"README.md": CARD}), []
    for label, split in enumerate(("train", "validation")):
        write_parquet(hub / f"data/{split}-00000-of-00001.parquet", [flat(1)], label=[label])
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    with serving(hub, fetched) as endpoint:
        keys = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        with started([sys.executable, "-c", SCRIPT], log := tmp_path / "log", **keys) as process:
            assert process.wait(PATIENCE) == 0, log.read_text()
    assert [name.split("-")[0] for name in fetched if name != "README.md"] == ["validation"]
    assert len(list((tmp_path / "hf").rglob("*.arrow"))) == 1
