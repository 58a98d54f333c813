import json
import math
import sys

import pytest

from tests.data.every_source import KINDS, make_sources
from tests.data.hub import serving
from tests.engine.launching import PATIENCE, figures, free_port, started

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`one/KIND` and `two/KIND`. The two processes come first, and so meet an empty cache."""
    root = tmp_path_factory.mktemp("sources")
    make_sources(root)
    before = set(root.rglob("*"))
    out = tmp_path_factory.mktemp("runs")
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    launchers = {"two": ["-m", "torch.distributed.run", "--nproc_per_node=2", *address], "one": []}
    with serving(root / "hub") as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
            patch.delenv(name, raising=False)
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(out / "cache"), "NO_PROXY": "127.0.0.1"}
        for name, launcher in launchers.items():
            command = [sys.executable, *launcher, "-m", "tests.data.every_source", out / name]
            log = out / f"{name}.log"
            with started(command, log, **hub) as process:
                assert process.wait(PATIENCE) == 0, log.read_text()
    assert set(root.rglob("*")) == before, "something was written beside the data"
    return out


def stored(run, name):
    return json.loads((run / name).read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_source_trains_on_one_process_and_on_two(runs, kind):
    one, two = (figures(runs / processes / kind, "loss") for processes in ("one", "two"))
    assert len(one) == len(two) == 3
    assert all(map(math.isfinite, one + two))
    assert stored(runs / "two" / kind, "summary.json")["skipped_steps"] == 0
    if not kind.startswith("streamed"):
        assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.parametrize("kind", ["roots", "list", "parquet", "tar", "hub", "python"])
def test_the_same_images_give_the_same_run_wherever_they_are_kept(runs, kind):
    assert figures(runs / "one" / kind, "loss") == figures(runs / "one" / "folder", "loss")


@pytest.mark.parametrize("processes", ["one", "two"])
def test_a_run_finishes_and_names_its_broken_files(runs, processes):
    names = ["broken/cut.jpg", "broken/empty.jpg"]
    assert stored(runs / processes / "broken", "summary.json")["unreadable"] == names
    assert all(name in (runs / f"{processes}.log").read_text() for name in names)


def test_the_bands_and_their_scaling_travel_with_the_backbone(runs):
    preprocessing = stored(runs / "two" / "bands", "backbone/config.json")["preprocessing"]
    assert preprocessing["high"] == [255 * 16] * 5
