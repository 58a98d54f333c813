"""The benchmark compares like with like. Nothing here looks at a time."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from benchmarks.speed import counting, peer
from benchmarks.speed.bench import Bench
from benchmarks.speed.contest import Order, Round, interleave, ratio
from mte.core.compiling import compiled
from mte.workflows.pretrain.assembly import learner_without_data
from tests.engine.launching import write_images

BENCH = Bench(Path("cifar10"), Path("photos"), torch.device("cpu"), cores=1)

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")


def trained_size(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("objective", ["dino", "ibot", "mocov3"])
def test_the_peer_trains_as_many_parameters_as_we_do(objective):
    if objective == "ibot":
        recipe = BENCH.vits("ibot", local_views=8, batch=2, mte=False)
        backbone = recipe.backbone.model_copy(update={"dim": 24, "depth": 1})
        options = recipe.objective | {"hidden_dim": 16, "prototypes": 32}
        recipe = recipe.model_copy(update={"backbone": backbone, "objective": options})
    else:
        recipe = BENCH.small(objective)
    model, views = peer.new_model(recipe), peer.transform(recipe.views)
    picture = Image.effect_noise((48, 40), 50).convert("RGB")

    model(peer.collate(recipe, [views(picture), views(picture)])).backward()

    assert trained_size(model) == trained_size(learner_without_data(recipe)[0].student)
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_a_ratio_pairs_neighbouring_rounds():
    slow, quick = ([Round(1, s, 0, 0) for s in side] for side in ([2, 30, 8], [1, 10, 8]))
    assert ratio(slow, quick) == {"figure": 2, "spread": [1, 3]}


def test_interleaved_sides_swap_until_each_has_ended_its_round():
    turns = []

    class Side:
        def __init__(self, name, slices):
            self.name, self.slices = name, slices

        def begin(self, order):
            self.left = self.slices

        def advance(self, seconds):
            turns.append(self.name)
            self.left -= 1
            return None if self.left else Round(1, self.slices, 0, 0)

    rounds = interleave({"a": Side("a", 2), "b": Side("b", 4)}, Order(), 2)
    assert "".join(turns) == "ababbb" * 2
    assert ratio(rounds["b"], rounds["a"]) == {"figure": 2, "spread": [2, 2]}


@pytest.mark.slow
def test_the_command_writes_its_figures_and_outlives_a_failed_row(tmp_path):
    (tmp_path / "train.parquet").write_text("not a table")
    (photos := tmp_path / "photos").mkdir()
    for index in range(3):
        pixels = np.random.default_rng(index).integers(0, 256, (80, 100, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(photos / f"{index}.jpg")
    script, out = Path(__file__).parents[2] / "benchmarks/run.py", tmp_path / "figures.json"
    paths = ["--cifar10", tmp_path, "--photos", photos, "--json", out]
    options = ["--only", "scaling,loader", "--repeats", "1", "--device", "cpu"]

    done = subprocess.run([sys.executable, script, *paths, *options], capture_output=True)

    assert done.returncode == 1, done.stderr
    results = json.loads(out.read_text())
    assert "scaling" not in results
    assert "train.parquet" in results["details"]["scaling"]["error"]
    sides = [results["details"]["loader"][side] for side in ("peer", "ours")]
    assert [side["timed_steps"] for side in sides] == [3, 3]
    peers, ours = (side["cpu_ms_per_image"] for side in sides)
    assert results["loader"] == pytest.approx(peers / ours, rel=1e-2)


@pytest.mark.slow
def test_the_tiny_form_of_the_gpu_record_has_every_figure(tmp_path):
    files = sorted(write_images(tmp_path / "photos").rglob("*.png"))
    cells = [{"bytes": file.read_bytes(), "path": None} for file in files]
    pyarrow.parquet.write_table(pyarrow.table({"img": cells}), tmp_path / "train.parquet")
    paths = ["--cifar10", ".", "--photos", "photos", "--json", "gpu.json", "--tiny"]
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/gpu.py", *paths]

    done = subprocess.run(command, capture_output=True, cwd=tmp_path, text=True)

    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [(each["name"], each["passed"]) for each in results["check"]] == [("dino", True)]
    for data in ("vits", "cifar10"):
        figures, sides = results["figures"][data], results["sides"][data]
        assert len(figures) == 9
        with_mte, without = (sides[f"{name}, compiled"]["step_alone"] for name in ("mte", "ours"))
        cost = with_mte["step_ms"] / without["step_ms"]
        assert figures["mte_cost_compiled"] == pytest.approx(cost, rel=1e-2)


@pytest.mark.slow
def test_compiling_leaves_few_operator_calls_outside(tmp_path):
    """Without generated code, the calls are made within the regions, where they do not count."""
    bench = replace(BENCH, photos=write_images(tmp_path))
    keys = {"local_views": 8, "batch": 2, "mte": True, "data.workers": 1}
    keys |= {"backbone": {"dim": 24, "depth": 1}, "views": {"size": 32, "local_size": 16}}
    keys |= {"objective": {"hidden_dim": 16, "prototypes": 32}}
    calls = []
    for compile in (False, True):
        with patch("mte.engine.loop.compiled", partial(compiled, "aot_eager")):
            counts = counting.operator_calls(
                replace(bench, compile=compile).vits("dino", **keys), 1
            )
        calls.append(sum(counts["calls"].values()))
    assert calls[0] > 600
    assert 20 < calls[1] < 300
