"""DINO in a plain PyTorch loop, on the packaged Fashion-MNIST. Lines marked "MTE" add MTE.

python examples/plain_loop.py --steps 600 [--without-mte]
"""

import argparse
import copy
from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import nn

import mte

DIM, PROTOTYPES = 48, 256


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(DIM, 96), nn.GELU(), nn.Linear(96, 32))
        self.prototypes = nn.Parameter(torch.randn(32, PROTOTYPES) / 10)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.mlp(features), dim=-1) @ F.normalize(self.prototypes, dim=0)


class Dino(nn.Module):
    def __init__(self, model: nn.Module, with_mte: bool) -> None:
        super().__init__()
        self.student = nn.Sequential(model, Head())
        self.tokens = None
        if with_mte:  # MTE
            self.tokens = mte.MultiToken(model, cls_tokens=2, pooled_tokens=4)  # MTE
            self.student = nn.Sequential(self.tokens, self.tokens.heads(Head))  # MTE
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(PROTOTYPES))

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        targets, outputs = [self.teacher(v) for v in views], [self.student(v) for v in views]
        if self.tokens is None:
            loss = self.cross_entropy(targets, outputs)
        else:  # MTE
            loss = self.tokens.loss(self.cross_entropy, targets, outputs)  # MTE
            targets = [target["fused"] for target in targets]  # MTE
        self.centre.lerp_(torch.cat(targets).mean(0), 0.1)
        return loss

    def cross_entropy(
        self, targets: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> torch.Tensor:
        probabilities = ((torch.cat(targets) - self.centre) / 0.04).softmax(-1)
        return F.cross_entropy(torch.cat(outputs[::-1]) / 0.1, probabilities)


def new_model() -> nn.Module:
    return VisionTransformer(
        28, 7, 1, num_classes=0, embed_dim=DIM, depth=2, num_heads=2, mlp_ratio=2
    )


def view_of(images: torch.Tensor) -> torch.Tensor:
    """A random crop, and a random change of contrast and brightness."""
    zoom, across, down, contrast, brightness = torch.rand(5, len(images))
    zoom, zero = 0.75 + zoom / 4, torch.zeros(len(images))
    shift = (2 * torch.stack([across, down]) - 1) * (1 - zoom)
    maps = torch.stack([zoom, zero, shift[0], zero, zoom, shift[1]], 1).view(-1, 2, 3)
    crops = F.grid_sample(
        images, F.affine_grid(maps, list(images.shape), False), align_corners=False
    )
    return (
        crops * (0.6 + 0.8 * contrast.view(-1, 1, 1, 1)) + (brightness.view(-1, 1, 1, 1) - 0.5) / 2
    )


def main(steps: int, with_mte: bool, seed: int) -> None:
    torch.manual_seed(seed)
    data = np.load(files("mte.data") / "demo/fashion-mnist.npz")
    images = (torch.from_numpy(data["train_images"]).view(-1, 1, 28, 28) / 255 - 0.29) / 0.35
    model = new_model()
    dino = Dino(model, with_mte)
    optimizer = torch.optim.AdamW(dino.student.parameters(), weight_decay=0.04)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, cycle_momentum=False)
    for step in range(steps):
        batch = images[torch.randint(len(images), (128,))]
        loss = dino([view_of(batch), view_of(batch)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        for average, own in zip(dino.teacher.parameters(), dino.student.parameters(), strict=True):
            average.lerp_(own.detach(), 0.05)
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # `model` is the plain timm model that it always was, so there is nothing to strip.
    train, test = (f"builtin:fashion-mnist#{split}" for split in ("train", "test"))
    scaling = {"data.mean": 0.29, "data.std": 0.35}
    print(f"k-NN: {mte.evaluate('knn', model, scaling, train=train, test=test)['top1']:.1f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-mte", action="store_true")
    arguments = parser.parse_args()
    main(arguments.steps, not arguments.without_mte, arguments.seed)
