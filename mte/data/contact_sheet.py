"""A picture of the views that the network would see."""

import numpy as np
import torch
from PIL import Image

from mte.core.batch import BatchSplit
from mte.core.preprocessing import Preprocessing
from mte.data.config import DataConfig
from mte.data.loader import TrainLoader
from mte.data.sources import Source
from mte.data.views.config import ViewsConfig

_IMAGES = 12
_GAP = 4
_LEAST_SIDE = 96  # smaller views are shown enlarged


def contact_sheet(
    source: Source, views: ViewsConfig, preprocessing: Preprocessing, config: DataConfig
) -> Image.Image:
    """One column an image, one row a view. Of more than three bands, the first three are shown."""
    loader = TrainLoader(
        source,
        views,
        preprocessing,
        config.model_copy(update={"workers": 0}),
        seed=0,
        split=BatchSplit(min(_IMAGES, len(source))),
        process=0,
        device="cpu",
        with_labels=views.mixes,
    )
    batch = next(loader.batches(0, 1))
    rows = [*batch.global_views, *(() if batch.local_views is None else batch.local_views)]
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    zoom = max(1, _LEAST_SIDE // max(views.image_size))
    pitch = zoom * max(row.shape[-1] for row in rows) + _GAP
    height = sum(zoom * row.shape[-2] + _GAP for row in rows)
    sheet = Image.new("RGB", (pitch * len(rows[0]) + _GAP, height + _GAP), "white")
    top = _GAP
    for row in rows:
        shown = (row * std + mean)[:, np.arange(3) % preprocessing.channels]
        tiles = (shown * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
        for column, tile in enumerate(tiles.repeat(zoom, 1).repeat(zoom, 2)):
            sheet.paste(Image.fromarray(tile), (_GAP + column * pitch, top))
        top += zoom * row.shape[-2] + _GAP
    return sheet
