"""Makes views with the user's own pipeline: torchvision's, albumentations', lightly's or any."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mte.core.errors import UserError
from mte.core.plugins import find_object
from mte.core.randomness import derive_seed
from mte.data.config import PYTHON_PREFIX
from mte.data.pixels import Pixels, unit_floats
from mte.data.seeding import seeded_globals
from mte.data.views.config import ViewsConfig

_DEEPEST = 8  # levels of pipelines within pipelines
_OVERSHOOT = 0.25  # beyond 0 and 1, as bicubic resampling can give


class OwnTransform:
    """A pipeline's `Normalize` is undone, so that training and evaluation normalise alike."""

    def __init__(self, views: ViewsConfig) -> None:
        self.views, self.pipeline = views, views.transform
        if isinstance(name := views.transform, str):
            if name.startswith(PYTHON_PREFIX):
                raise UserError(f"views.transform was given from Python as {name}. Give it again.")
            self.pipeline = find_object(name, "views.transform")
        if not callable(self.pipeline) or isinstance(self.pipeline, type):
            raise UserError(f"views.transform: {name} is not a pipeline. Name one that is built.")
        normalisations = set(_normalisations(self.pipeline, _DEEPEST))
        if len(normalisations) > 1:
            raise UserError("views.transform normalises in several ways. Leave out its Normalize.")
        self.normalisation = [
            torch.tensor(x).view(-1, 1, 1) for x in next(iter(normalisations), ())
        ]

    def __call__(self, pixels: Pixels, seed: int, step: int, place: int) -> list[Tensor]:
        """The global views and, if the pipeline makes any, the local ones: (views, C, H, W)."""
        views = self.views
        with seeded_globals(seed, "transform", step, place):
            if hasattr(self.pipeline, "set_random_seed"):  # albumentations has its own generator
                self.pipeline.set_random_seed(derive_seed(seed, "transform", step, place) % 2**32)
            try:
                made = self._run(pixels)
                if not isinstance(made, list | tuple):
                    made = [made, *(self._run(pixels) for _ in range(views.global_count - 1))]
            except Exception:  # as a `UserError`, it lets the run save first
                trace = traceback.format_exc().rstrip()
                raise UserError(f"views.transform failed. Mend it, and go on.\n{trace}") from None
        images = [self._as_unit_floats(view, pixels.shape[2]) for view in made]
        groups = [images[: views.global_count], images[views.global_count :]]
        sizes = [tuple(image.shape[1:]) for image in images]
        wanted = [views.image_size] * views.global_count
        if sizes not in (wanted, wanted + [views.local_image_size] * views.local_count):
            raise UserError(
                f"views.transform made views of the sizes {sizes}. Set views.size, "
                "views.global_count, views.local_size and views.local_count to match."
            )
        return [torch.stack(group) for group in groups if group]

    def _run(self, pixels: Pixels) -> Any:
        """It gets what its library expects, which is Pillow's image where that can hold it."""
        if hasattr(self.pipeline, "additional_targets") or hasattr(self.pipeline, "targets"):
            return self.pipeline(image=np.array(pixels))
        if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
            return self.pipeline(
                Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
            )
        return self.pipeline(unit_floats(torch.from_numpy(np.array(pixels)).permute(2, 0, 1)))

    def _as_unit_floats(self, view: Any, channels: int) -> Tensor:
        view = view.get("image") if isinstance(view, Mapping) else view
        if isinstance(view, Image.Image | np.ndarray):
            view = torch.from_numpy(np.atleast_3d(np.array(view))).permute(2, 0, 1)
        if not isinstance(view, Tensor) or view.ndim != 3 or len(view) not in (1, channels):
            found = tuple(view.shape) if isinstance(view, Tensor) else f"a {type(view).__name__}"
            raise UserError(
                f"views.transform made {found}, and the run takes images of {channels} channels. "
                "Return an image, an array or a tensor, or set data.channels."
            )
        image = unit_floats(view.as_subclass(Tensor)).float()
        if self.normalisation:
            image = image * self.normalisation[1] + self.normalisation[0]
        if image.min() < -_OVERSHOOT or image.max() > 1 + _OVERSHOOT:
            raise UserError(
                f"views.transform made values from {image.min():.3g} to {image.max():.3g}. Return "
                "8-bit pixels or floats from 0 to 1; the run normalises them itself."
            )
        return image.expand(channels, -1, -1)


def _normalisations(part: Any, depth: int) -> Iterator[tuple[tuple[float, ...], ...]]:
    """The mean and std of each `Normalize` within a pipeline."""
    if type(part).__name__ == "Normalize":
        yield tuple(tuple(np.ravel(values).tolist()) for values in (part.mean, part.std))
    elif depth:
        inner = part if isinstance(part, list | tuple | dict) else getattr(part, "__dict__", ())
        for each in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _normalisations(each, depth - 1)
