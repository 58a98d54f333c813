"""Small models with every tensor random, so that a swapped or dropped one shows."""

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

from mte.backbones.config import BackboneConfig
from mte.cli.main import main
from mte.core.preprocessing import Preprocessing
from mte.models.building import BackboneSpec, build_backbone, resolved_spec
from mte.models.encoder import Encoder

VIT = {"patch_size": 8, "dim": 16, "depth": 2, "heads": 2}
SWIN = {
    "name": "swin_tiny_patch4_window7_224",
    "args": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2},
}
RESNET = {"name": "resnet10t", "args": {"channels": [8, 8, 8, 16]}}


@torch.no_grad()
def scrambled(model):
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.requires_grad or name.endswith("running_mean"):
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


def small_encoder(size=(32, 32), channels=3, options=None, preprocessing=None, **keys):
    config = BackboneConfig(**(keys if "name" in keys else VIT | keys))
    spec = BackboneSpec(backbone=config, position=options or {}, image_size=size, channels=channels)
    statistics = {
        "mean": [0.4 + 0.05 * i for i in range(channels)],
        "std": [0.3 - 0.02 * i for i in range(channels)],
    }
    preprocessing = Preprocessing(image_size=size, **statistics, **preprocessing or {})
    return scrambled(Encoder(build_backbone(spec), resolved_spec(spec), preprocessing))


def timm_vit(**arguments):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return scrambled(VisionTransformer(**shape | {"num_classes": 0} | arguments))


def images_for(encoder, count=2):
    return torch.randn(count, encoder.spec.channels, *encoder.preprocessing.image_size)


def assert_close(actual, expected, atol=1e-5):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=atol, rtol=0)


def run_command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code
