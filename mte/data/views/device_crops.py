"""Crops tiny images of one shape on the device, and keeps them there if they are few enough."""

import numpy as np
import torch
from torch import Tensor

from mte.core.batch import upload
from mte.core.compiling import region
from mte.data.views.cropper import Cropped, Cropper
from mte.data.views.crops import cut

_MOST_BYTES = 512 << 20  # however large the host's cache is made


class DeviceCrops:
    def __init__(self, cropper: Cropper, cache_mb: int, device: torch.device) -> None:
        self._groups, self._device, count = cropper.groups, device, len(cropper.source)
        self._images: Tensor | None = None
        example = cropper.leave_to_device()
        # Half, since on a CPU they lie beside the cache.
        room = 0 if cropper.source.is_random else min(_MOST_BYTES, (cache_mb << 20) // 2)
        if example is not None and count * example.nbytes <= room:
            dtype = torch.uint8 if example.dtype == np.uint8 else torch.float32
            self._images = torch.empty(count, *example.shape, dtype=dtype, device=device)
            self._held = np.zeros(count, bool)

    def holds(self, indices: np.ndarray) -> bool:
        return self._images is not None and bool(self._held[indices].all())

    def __call__(self, cropped: Cropped) -> list[Tensor]:
        images = cropped.images
        if images is not None:
            images = images.to(self._device, non_blocking=True)
        if self._images is not None:
            indices = upload(cropped.indices, self._device)
            if images is None:
                images = self._images.index_select(0, indices)
            else:
                self._images.index_copy_(0, indices, images)
                self._held[cropped.indices] = True
        assert images is not None
        pairs = zip(self._groups, cropped.boxes, strict=True)
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            return [_cut(images, *group.cutting(images, boxes)) for group, boxes in pairs]


@region
def _cut(images: Tensor, *cutting: Tensor) -> Tensor:
    return cut(images, *cutting).contiguous()
