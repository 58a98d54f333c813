"""The device's half of making views: everything after the crop, on whole batches."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mte.core.batch import upload
from mte.core.preprocessing import Preprocessing
from mte.core.randomness import derive_seed, keyed_uniforms, uniforms
from mte.data.pixels import normalise_, unit_floats
from mte.data.views import mixing, photometric, randaugment
from mte.data.views.config import ViewsConfig
from mte.data.views.crops import DRAWS_PER_BOX, Draws, between
from mte.data.views.photometric import change_

_REFERENCE_SIDE = 224  # at which `blur_sigma` is in pixels


class Augmenter:
    def __init__(
        self, views: ViewsConfig, preprocessing: Preprocessing, seed: int, device: torch.device
    ) -> None:
        self.views, self.preprocessing, self.seed, self.device = views, preprocessing, seed, device

    def __call__(
        self,
        crops: Tensor,
        local: bool,
        step: int,
        places: range,
        view_ids: np.ndarray | None = None,
    ) -> Tensor:
        """Normalised views from (views, batch, channels, height, width) crops, which may change."""
        count, views = len(crops), self.views

        def draw(purpose: str, width: int) -> Draws:
            """(views × batch, width). By purpose, so switching one off moves no other."""
            purpose = f"{'local' if local else 'global'} {purpose}"
            if view_ids is not None:
                return keyed_uniforms(self.seed, purpose, view_ids.ravel(), width)
            draws = uniforms(self.seed, purpose, step, places, count * width)
            return draws.reshape(-1, count, width).swapaxes(0, 1).reshape(-1, width)

        # 0 and 1 for the first and second global view, and so on in turn; 2 for local views.
        roles = np.repeat(np.full(count, 2) if local else np.arange(count) % 2, len(places))
        roles = roles if view_ids is None else view_ids.ravel() % 2
        with torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False):
            images = unit_floats(crops.to(self.device, non_blocking=True)).flatten(0, 1)
            self._orient_(images, draw("orientation", 3))
            if views.randaugment:
                draws = draw("randaugment", randaugment.DRAWS)
                randaugment.randaugment_(images, views.randaugment, draws, self.preprocessing.mean)
            self._recolour_(images, draw("colour", 13), roles)
            normalise_(images, self.preprocessing)
            if views.erasing:
                draws = draw("erasing", 3 + DRAWS_PER_BOX)
                change_(images, draws[:, 0] < views.erasing, self._erase, draws[:, 1:])
        return images.unflatten(0, (count, -1))

    def _orient_(self, images: Tensor, draws: Draws) -> None:
        views = self.views
        change_(images, draws[:, 0] < views.flip, lambda chosen: chosen.flip(3))
        change_(images, draws[:, 1] < views.vertical_flip, lambda chosen: chosen.flip(2))
        change_(images, draws[:, 2] < views.quarter_turn, lambda chosen: chosen.rot90(1, (2, 3)))

    def _recolour_(self, images: Tensor, draws: Draws, roles: np.ndarray) -> None:
        views = self.views
        jitters, greys, blurs, solarizes, sigmas = draws[:, :5].T
        strength, neutral = np.array(views.jitter_strength), np.array([1, 1, 1, 0])
        lowest = np.maximum(neutral - strength, (0, 0, 0, -0.5))
        amounts = between(np.array([lowest, neutral + strength]), draws[:, 5:9])
        order = draws[:, 9:].argsort(1)
        change_(images, jitters < views.jitter, photometric.jitter, amounts, order)
        if images.shape[1] > 1:
            change_(images, greys < views.grey, photometric.to_grey)
        sigmas = between(views.blur_sigma, sigmas) * min(views.image_size) / _REFERENCE_SIDE
        change_(images, blurs < np.array(views.blur)[roles], photometric.blur, sigmas)
        change_(images, (roles == 1) & (solarizes < views.solarize), photometric.solarize)

    def _erase(self, images: Tensor, draws: Draws) -> Tensor:
        height, width = images.shape[2:]
        return mixing.erase(images, draws, self._noise[:, : 2 * height, : 2 * width])

    @cached_property
    def _noise(self) -> Tensor:
        side = 2 * max(*self.views.image_size, *self.views.local_image_size)
        random = np.random.default_rng(derive_seed(self.seed, "noise"))
        return upload(
            random.standard_normal((self.preprocessing.channels, side, side)), self.device
        )
