"""The two halves of making views, ours and the peer's, each as a loop on one core."""

from pathlib import Path

import torch
from torchvision.transforms import Compose

from mte.data.scaling import fit_preprocessing
from mte.data.sources import open_source
from mte.data.views.augment import Augmenter
from mte.data.views.cropper import Cropper, Job
from mte.recipe.loading import Recipe

from . import peer
from .contest import Clock


def our_loader(recipe: Recipe, clock: Clock) -> None:
    """All that a worker does: read, decode and crop."""
    cropper = _cropper(recipe)
    for step, _ in enumerate(clock.steps()):
        cropper(_job(recipe, step, len(cropper.source)))


def peer_loader(recipe: Recipe, clock: Clock) -> None:
    torch.set_num_threads(1)
    images = peer.Images(Path(recipe.data.train), peer.transform(recipe.views))
    for step, _ in enumerate(clock.steps()):
        peer.collate(recipe, [images[i] for i in _job(recipe, step, len(images)).indices])


def our_photometric(recipe: Recipe, clock: Clock) -> None:
    """From integer crops to normalised views."""
    cropper = _cropper(recipe)
    job = _job(recipe, 0, len(cropper.source))
    groups = cropper(job).crops
    augment = Augmenter(recipe.views, cropper.preprocessing, recipe.seed, torch.device("cpu"))
    for step, _ in enumerate(clock.steps()):
        for number, crops in enumerate(groups):
            augment(crops, number == 1, step, job.places)


def peer_photometric(recipe: Recipe, clock: Clock) -> None:
    torch.set_num_threads(1)
    stages = [view.transform.transforms for view in peer.transform(recipe.views).transforms]
    images = peer.Images(Path(recipe.data.train), lambda image: [s[0](image) for s in stages])
    cropped = [images[index] for index in _job(recipe, 0, len(images)).indices]
    changes = [Compose(stage[1:]) for stage in stages]
    for _ in clock.steps():
        for crops in cropped:
            for change, crop in zip(changes, crops, strict=True):
                change(crop)


def _cropper(recipe: Recipe) -> Cropper:
    torch.set_num_threads(1)
    source = open_source(recipe.data.train, recipe.data)
    preprocessing = fit_preprocessing(source, recipe.data, recipe.views.image_size)
    return Cropper(source, recipe.views, preprocessing, seed=recipe.seed)


def _job(recipe: Recipe, step: int, images: int) -> Job:
    batch = recipe.train.batch_size
    return Job(step, range(batch), [(step * batch + place) % images for place in range(batch)])
