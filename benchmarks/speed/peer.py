"""The peer: a timm ViT trained on lightly's transforms, heads and losses.

It reads its sizes and views from our recipe, so that the two sides cannot differ in them.
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch
import torch.nn.functional as F
from lightly.loss import DINOLoss, IBOTPatchLoss
from lightly.models.modules import DINOProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.modules.heads import ProjectionHead
from lightly.models.utils import random_block_mask
from lightly.transforms import DINOTransform
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from mte.data.views.config import ViewsConfig
from mte.recipe.loading import Recipe

from .contest import Clock

Inputs = dict[str, Tensor]  # `global` and `local` views, view after view; `mask` and `masked`


def transform(views: ViewsConfig) -> DINOTransform:
    return DINOTransform(
        global_crop_size=views.size[0],
        global_crop_scale=views.global_scale,
        local_crop_size=views.local_size[0],
        local_crop_scale=views.local_scale,
        n_local_views=views.local_count,
        gaussian_blur=views.blur,
        solarization_prob=views.solarize,
    )


class Images(Dataset[Any]):
    """The files in a folder, or those in a parquet file's column `img`."""

    def __init__(self, path: Path, change: Callable[[Image.Image], Any]) -> None:
        self.change = change
        self.files: list[Path] | list[bytes]
        if path.is_dir():
            self.files = sorted(file for file in path.rglob("*") if file.is_file())
        else:
            column = pyarrow.parquet.read_table(path, columns=["img"])["img"]
            self.files = [cell["bytes"] for cell in column.to_pylist()]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        file = self.files[index]
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            return self.change(image.convert("RGB"))


def collate(recipe: Recipe, samples: Sequence[Sequence[Tensor]]) -> Inputs:
    """Joins views of one size and draws masks here, in the workers."""
    views = list(zip(*samples, strict=True))
    stack = torch.utils.data.default_collate  # stacks straight into shared memory
    inputs = {"global": stack([image for view in views[:2] for image in view])}
    if views[2:]:
        inputs["local"] = stack([image for view in views[2:] for image in view])
    if recipe.objective["name"] == "ibot":
        side = recipe.views.size[0] // recipe.backbone.patch_size
        inputs["mask"] = random_block_mask((len(inputs["global"]), side, side))
        inputs["masked"] = F.pad(inputs["mask"].flatten(1), (1, 0)).flatten().nonzero()[:, 0]
    return inputs


def new_vit(recipe: Recipe, drop_path: float) -> VisionTransformer:
    config = recipe.backbone
    return VisionTransformer(
        img_size=recipe.views.size[0],
        patch_size=config.patch_size,
        embed_dim=config.dim,
        depth=config.depth,
        num_heads=config.heads,
        mlp_ratio=config.mlp_ratio,
        drop_path_rate=drop_path,
        num_classes=0,
        dynamic_img_size=recipe.views.local_count > 0,
    )


class Dino(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.student = self.network(recipe, recipe.backbone.drop_path)
        self.teacher = self.network(recipe, 0.0).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.image_loss = DINOLoss(recipe.objective["prototypes"])

    def network(self, recipe: Recipe, drop_path: float) -> nn.ModuleDict:
        options = recipe.objective
        head = DINOProjectionHead(
            recipe.backbone.dim,
            options["hidden_dim"],
            options["bottleneck_dim"],
            options["prototypes"],
            norm_last_layer=not options["learn_gain"],
        )
        return nn.ModuleDict({"backbone": new_vit(recipe, drop_path), "head": head})

    def forward(self, inputs: Inputs) -> Tensor:
        with torch.no_grad():
            target = self.teacher.head(self.teacher.backbone(inputs["global"]))
        features = [self.student.backbone(inputs[k]) for k in ("global", "local") if k in inputs]
        return self.compare(target, self.student.head(torch.cat(features)))

    def compare(self, target: Tensor, output: Tensor) -> Tensor:
        batch = len(target) // 2
        with torch.autocast(target.device.type, enabled=False):
            return self.image_loss(target.float().split(batch), output.float().split(batch))


class Ibot(Dino):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.patch_loss = IBOTPatchLoss(recipe.objective["prototypes"])

    def network(self, recipe: Recipe, drop_path: float) -> nn.ModuleDict:
        network = super().network(recipe, drop_path)
        network["backbone"] = MaskedVisionTransformerTIMM(
            network["backbone"],
            weight_initialization="skip",
            pos_embed_initialization="skip",
            antialias=False,
        )
        return network

    def forward(self, inputs: Inputs) -> Tensor:
        student, teacher, mask = self.student, self.teacher, inputs["mask"]
        with torch.no_grad():
            tokens = teacher.backbone.encode(inputs["global"])
            target = teacher.head(tokens[:, 0])
            patch_target = teacher.head(tokens.flatten(0, 1).index_select(0, inputs["masked"]))
        tokens = student.backbone.encode(inputs["global"], mask=F.pad(mask.flatten(1), (1, 0)))
        features = [tokens[:, 0]]
        if "local" in inputs:
            features.append(student.backbone(inputs["local"]))
        patches = student.head(tokens.flatten(0, 1).index_select(0, inputs["masked"]))
        loss = self.compare(target, student.head(torch.cat(features)))
        with torch.autocast(mask.device.type, enabled=False):
            return loss + self.patch_loss(patch_target.float(), patches.float(), mask)


class MocoV3(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        options = recipe.objective
        hidden, out = options["hidden_dim"], options["output_dim"]
        widths = [recipe.backbone.dim, *[hidden] * (options["layers"] - 1), out]
        self.student, self.teacher = (
            nn.ModuleDict({"backbone": new_vit(recipe, rate), "head": self.head(widths)})
            for rate in (recipe.backbone.drop_path, 0.0)
        )
        self.teacher.requires_grad_(False).load_state_dict(self.student.state_dict())
        self.predictor, self.temperature = self.head([out, hidden, out]), options["temperature"]

    @staticmethod
    def head(widths: Sequence[int]) -> ProjectionHead:
        pairs = pairwise(widths[:-1])
        hidden = [(inputs, width, nn.BatchNorm1d(width), nn.ReLU()) for inputs, width in pairs]
        last = (*widths[-2:], nn.BatchNorm1d(widths[-1], affine=False), None)
        return ProjectionHead([*hidden, last])

    def forward(self, inputs: Inputs) -> Tensor:
        student, teacher, views = self.student, self.teacher, inputs["global"]
        with torch.no_grad():
            keys = [teacher.head(view) for view in teacher.backbone(views).chunk(2)]
        queries = [self.predictor(student.head(view)) for view in student.backbone(views).chunk(2)]
        with torch.autocast(views.device.type, enabled=False):
            return self.contrast(queries[0], keys[1]) + self.contrast(queries[1], keys[0])

    def contrast(self, queries: Tensor, keys: Tensor) -> Tensor:
        # lightly's NTXentLoss is SimCLR's, which is another loss and a dearer one.
        logits = F.normalize(queries.float()) @ F.normalize(keys.float()).T / self.temperature
        own_keys = torch.arange(len(keys), device=keys.device)
        return 2 * self.temperature * F.cross_entropy(logits, own_keys)


def new_model(recipe: Recipe) -> Any:
    return {"dino": Dino, "ibot": Ibot, "mocov3": MocoV3}[recipe.objective["name"]](recipe)


def train(recipe: Recipe, device: torch.device, workers: int, threads: int, clock: Clock) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    on_gpu = device.type == "cuda"
    model = new_model(recipe).to(device)
    if recipe.train.compile:
        torch._dynamo.config.recompile_limit = 64
        for module in model.modules():
            for block in module.blocks if isinstance(module, VisionTransformer) else ():
                block.compile(dynamic=False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    settings = recipe.optimizer
    optimizer = torch.optim.AdamW(
        groups, settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    student, teacher = list(model.student.parameters()), list(model.teacher.parameters())

    images = Images(Path(recipe.data.train), transform(recipe.views))
    loader = DataLoader(
        images,
        recipe.train.batch_size,
        sampler=RandomSampler(images, num_samples=10**9),  # one epoch, so workers never restart
        num_workers=workers,
        collate_fn=partial(collate, recipe),
        pin_memory=on_gpu,
    )
    batches = iter(loader)
    for step, loads in enumerate(clock.steps(workers)):
        if loads:
            inputs = {name: x.to(device, non_blocking=True) for name, x in next(batches).items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=recipe.train.precision == "bf16"):
            loss = model(inputs)
        loss.backward()
        if settings.clip is not None:
            nn.utils.clip_grad_norm_(trained, settings.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(teacher, student, 1 - recipe.teacher.momentum)
        if step % recipe.train.log_every == 0 and not loss.isfinite():
            raise FloatingPointError(f"The peer's loss is {loss.item()} at step {step}.")
