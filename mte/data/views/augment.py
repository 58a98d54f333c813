"""The device's half of making views: everything after the crop, on whole batches."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mte.core.batch import upload
from mte.core.compiling import region
from mte.core.preprocessing import Preprocessing
from mte.core.randomness import derive_seed, keyed_uniforms, uniforms
from mte.data.pixels import unit_floats
from mte.data.views import mixing, photometric, randaugment
from mte.data.views.config import ViewsConfig
from mte.data.views.crops import DRAWS_PER_BOX, Draws, between
from mte.data.views.photometric import Change, change, change_

_REFERENCE_SIDE = 224  # at which `blur_sigma` is in pixels
# The changes in their order. Each has (views × batch, …): whether it is made, and its parameters.
Plan = dict[Change, Draws]


class Augmenter:
    def __init__(
        self, views: ViewsConfig, preprocessing: Preprocessing, seed: int, device: torch.device
    ) -> None:
        self.views, self.preprocessing, self.seed, self.device = views, preprocessing, seed, device
        self.local_views = views.model_copy(update=views.local_colours)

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
        plan = self._orientations(draw("orientation", 3))
        with torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False):
            images = unit_floats(crops.to(self.device, non_blocking=True)).flatten(0, 1)
            if views.randaugment:
                images, plan = _follow(plan, images), {}
                draws = draw("randaugment", randaugment.DRAWS)
                randaugment.randaugment_(images, views.randaugment, draws, self.preprocessing.mean)
            images = _follow(plan | self._colours(draw("colour", 13), roles, local), images)
            if views.erasing:
                draws = draw("erasing", 3 + DRAWS_PER_BOX)
                change_(images, draws[:, 0] < views.erasing, self._erase, draws[:, 1:])
        return images.unflatten(0, (count, -1))

    def _orientations(self, draws: Draws) -> Plan:
        changes = photometric.flip, photometric.vertical_flip, photometric.quarter_turn
        shares = self.views.flip, self.views.vertical_flip, self.views.quarter_turn
        chosen = (draws < shares).T[..., None]
        return {how: chosen[number] for number, how in enumerate(changes) if shares[number]}

    def _colours(self, draws: Draws, roles: np.ndarray, local: bool) -> Plan:
        """Which changes it holds depends on the settings alone, and never on the draws."""
        views = self.local_views if local else self.views
        preprocessing, plan = self.preprocessing, Plan()
        jitters, greys, blurs, solarizes, sigmas = draws[:, :5].T
        if views.jitter:
            strength, neutral = np.array(views.jitter_strength), np.array([1, 1, 1, 0])
            lowest = np.maximum(neutral - strength, (0, 0, 0, -0.5))
            amounts = between(np.array([lowest, neutral + strength]), draws[:, 5:9])
            steps = photometric.jitter_plan(amounts, draws[:, 9:].argsort(1))
            # Ranked by when their hue turns, the images of each later choice are neighbours.
            ranks = (jitters < views.jitter) * (1 + steps[:, 0])
            plan[photometric.jitter] = np.column_stack([ranks, steps])
        if views.grey and preprocessing.channels > 1:
            plan[photometric.to_grey] = greys[:, None] < views.grey
        if any(views.blur[2:] if local else views.blur[:2]):
            sigmas = between(views.blur_sigma, sigmas) * min(views.image_size) / _REFERENCE_SIDE
            plan[photometric.blur] = np.column_stack([blurs < np.array(views.blur)[roles], sigmas])
        if views.solarize and not local:
            plan[photometric.solarize] = ((roles == 1) & (solarizes < views.solarize))[:, None]
        levels = np.tile([1, *preprocessing.mean, *preprocessing.std], (len(draws), 1))
        return plan | {photometric.normalise: levels}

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


def _follow(plan: Plan, images: Tensor) -> Tensor:
    if not plan:
        return images
    table = upload(np.concatenate([*plan.values()], 1, dtype=float), images.device)
    return _changed(images, table, tuple(plan), tuple(part.shape[1] for part in plan.values()))


@region
def _changed(
    images: Tensor, table: Tensor, changes: tuple[Change, ...], widths: tuple[int, ...]
) -> Tensor:
    for how, part in zip(changes, table.split(widths, 1), strict=True):
        images = change(images, part[:, 0], how, *([part[:, 1:]] if part.shape[1] > 1 else []))
    return images
