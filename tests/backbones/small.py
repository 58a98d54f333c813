"""Small backbones for the tests of backbones and positions."""

import re
from pathlib import Path

import torch

from mte.models.building import BackboneSpec, build_backbone

SWIN = "swin_tiny_patch4_window7_224"
SWIN_ARGS = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2}


def vit_spec(position="learned", options=None, size=(8, 12), channels=3, **keys):
    keys = {"patch_size": 4, "dim": 16, "depth": 2, "heads": 2, "position": position} | keys
    return BackboneSpec(backbone=keys, position=options or {}, image_size=size, channels=channels)


def vit(*arguments, **keys):
    return build_backbone(vit_spec(*arguments, **keys))


def timm_spec(name, size=(32, 32), channels=3, **keys):
    return BackboneSpec(backbone={"name": name, **keys}, image_size=size, channels=channels)


def swin_spec(position="none", size=(32, 48), **keys):
    return timm_spec(SWIN, size, position=position, **{"args": SWIN_ARGS} | keys)


def swin(*arguments, **keys):
    return build_backbone(swin_spec(*arguments, **keys))


@torch.no_grad()
def shaken(module, by=0.2):
    """As if trained: no gain is 1, no bias or table is 0, and attention is far from uniform."""
    for parameter in module.parameters():
        parameter.add_(by * torch.randn_like(parameter))
    return module


def gradients(module, *outputs):
    """Of one fixed random projection of the outputs, by parameter name."""
    generator = torch.Generator().manual_seed(0)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in outputs)
    named = {name: p for name, p in module.named_parameters() if p.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def save_example(page, file_name, folder):
    """Write the page's Python block that starts with `# file_name` into the folder."""
    text = (Path(__file__).parents[2] / "docs/reference" / page).read_text(encoding="utf-8")
    (code,) = re.findall(rf"```python\n(# {file_name}\n.*?)```", text, re.DOTALL)
    (folder / file_name).write_text(code, encoding="utf-8")
    (command,) = re.findall(rf"^mte (.*{file_name.removesuffix('.py')}:.*)$", text, re.MULTILINE)
    return command.split()
