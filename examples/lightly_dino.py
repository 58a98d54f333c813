"""DINO from lightly's parts, on a folder of images. Lines marked "MTE" are changed for MTE.

python examples/lightly_dino.py FOLDER --steps 1000
"""

import argparse
import copy
from itertools import chain, islice, repeat

import timm
import torch
from lightly.data import LightlyDataset
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms import DINOTransform
from lightly.utils.scheduler import cosine_schedule
from torch import nn

import mte  # MTE

PROTOTYPES = 1024


def main(folder: str, steps: int, size: int, batch_size: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(
        "vit_tiny_patch16_224", num_classes=0, img_size=size, dynamic_img_size=True
    )
    tokens = mte.MultiToken(model)  # MTE

    def new_head() -> nn.Module:
        return DINOProjectionHead(model.num_features, 512, 64, PROTOTYPES)

    # lightly's head cannot be deep-copied, so the teacher gets new ones with the same weights.
    student = nn.Sequential(tokens, tokens.heads(new_head)).to(device)  # MTE
    teacher = nn.Sequential(copy.deepcopy(tokens), tokens.heads(new_head)).to(device)  # MTE
    teacher.load_state_dict(student.state_dict())
    deactivate_requires_grad(teacher)

    # The loss moves its centre at each call, and is now called twice in a step.
    criterion = DINOLoss(PROTOTYPES, center_momentum=0.9**0.5).to(device)  # MTE
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-4)
    transform = DINOTransform(global_crop_size=size, local_crop_size=size // 2, n_local_views=2)
    images = LightlyDataset(folder, transform=transform)
    loader = torch.utils.data.DataLoader(images, batch_size, shuffle=True, drop_last=True)

    for step, (views, _, _) in enumerate(islice(chain.from_iterable(repeat(loader, steps)), steps)):
        views = [view.to(device) for view in views]
        targets, outputs = [teacher(view) for view in views[:2]], [student(view) for view in views]
        loss = tokens.loss(criterion, targets, outputs)  # MTE
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        update_momentum(student, teacher, cosine_schedule(step, steps, 0.996, 1))
        print(f"step {step}: loss {loss.item():.3f}")
    torch.save(model.state_dict(), "backbone.pth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    main(**vars(parser.parse_args()))
