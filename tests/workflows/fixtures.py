import json

import numpy as np
import pytest
from PIL import Image

from tests.workflows.pictures import HOSTILE_CLASSES, write_classes


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """24 smooth pictures in three class folders, each class with a tint of its own."""
    root, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for index in range(24):
        coarse = random.integers(0, 160, (4, 4, 3), dtype=np.uint8)
        coarse[..., index % 3] += 90
        folder = root / "rgb"[index % 3]
        folder.mkdir(exist_ok=True)
        Image.fromarray(coarse).resize((40, 36)).save(folder / f"{index}.png")
    return root


@pytest.fixture
def quick(pictures):
    return [f"data.train={pictures}", "data.workers=0", "train.steps=3"]


@pytest.fixture
def records():
    return lambda run: list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


@pytest.fixture(scope="session")
def hostile_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    name = '"><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac$ 猫'
    return [write_classes(root / s, HOSTILE_CLASSES, 8, seed, name) for seed, s in enumerate("ab")]
