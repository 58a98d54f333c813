import json

import numpy as np
import pytest
import torch
from PIL import Image

from mte.backbones.config import BackboneConfig
from mte.cli.main import main
from mte.core.preprocessing import Preprocessing
from mte.data.sources import open_source
from mte.engine.parallel.launch import start_processes
from mte.evaluation.features import ReadingConfig, extract_features
from mte.models.building import BackboneSpec, build_backbone
from mte.models.encoder import Encoder

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


@pytest.fixture(scope="session")
def device():
    return start_processes().device


@pytest.fixture(scope="session")
def fashion_pixels():
    """Training features and labels, then test ones: Fashion-MNIST, averaged down to 14×14."""
    arrays = []
    for split, count in (("train", 3000), ("test", 2000)):
        source = open_source(f"builtin:fashion-mnist#{split}")
        images = torch.tensor(np.stack([source.read(place)[..., 0] for place in range(count)]))
        arrays.append(torch.nn.functional.avg_pool2d(images / 255, 2).flatten(1))
        arrays.append(torch.tensor(source.labels[:count]))
    return arrays


@pytest.fixture(scope="session")
def fashion_backbone_features():
    """As `fashion_pixels`, but the features of a small untrained ViT."""
    vit = BackboneConfig(patch_size=14, dim=128, depth=1, heads=4)
    spec = BackboneSpec(backbone=vit, image_size=(28, 28), channels=1)
    scaling = Preprocessing(image_size=(28, 28), mean=(0.29,), std=(0.35,))
    encoder = Encoder(build_backbone(spec, 0), spec, scaling)
    arrays = []
    for split, count in (("train", 3000), ("test", 2000)):
        source = open_source(f"builtin:fashion-mnist#{split}").subset(np.arange(count))
        features = extract_features(encoder, source, ReadingConfig())
        arrays += [features.values, torch.tensor(source.labels)]
    return arrays


@pytest.fixture(params=["fashion_pixels", "fashion_backbone_features"])
def fashion(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def make_encoder():
    def make(size=16, channels=3, seed=0, **keys):
        vit = {"patch_size": 4, "dim": 16, "depth": 2, "heads": 2}
        backbone = BackboneConfig(**keys if "name" in keys else vit | keys)
        spec = BackboneSpec(backbone=backbone, image_size=(size, size), channels=channels)
        scaling = Preprocessing(
            image_size=(size, size), mean=(0.5,) * channels, std=(0.25,) * channels
        )
        return Encoder(build_backbone(spec, seed), spec, scaling)

    return make


@pytest.fixture(scope="session")
def model(make_encoder, tmp_path_factory):
    """A saved, untrained ViT for 16-pixel images."""
    folder = tmp_path_factory.mktemp("model")
    make_encoder().save(folder)
    return folder


@pytest.fixture(scope="session")
def write_colours():
    """Writes class folders of noisy plain colours, which any model can tell apart."""

    def write(root, counts, seed=0, noise=25):
        random = np.random.default_rng(seed)
        for name, count in counts.items():
            (root / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(COLOURS[name], noise, (16, 16, 3)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
        return root

    return write


@pytest.fixture(scope="session")
def colours(write_colours, tmp_path_factory):
    """The `train` and `test` arguments of `evaluate`: 36 and 9 images."""
    root = tmp_path_factory.mktemp("colours")
    return {
        "train": write_colours(root / "train", dict.fromkeys(COLOURS, 12)),
        "test": write_colours(root / "test", dict.fromkeys(COLOURS, 3), seed=1),
    }


@pytest.fixture
def mte_command(capsys):
    """Runs `mte`, checks its status, and gives its output: parsed with `--json`."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return json.loads(out) if "--json" in arguments and not status else out, err

    return run
