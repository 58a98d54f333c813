"""A torch `Dataset`, given from Python."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.pixels import Unreadable
from mte.data.sources.base import Labelling, Source, spread
from mte.data.sources.columns import IMAGE_NAMES, LABEL_NAMES, named_column, usual_column

log = logging.getLogger(__name__)
_IMAGES_IN_FINGERPRINT = 16


class DatasetSource(Source):
    """Each item is an image, an (image, label) pair, or a mapping that holds them."""

    def __init__(self, dataset: Any, config: DataConfig) -> None:
        self.dataset, self.config, self.description = dataset, config, type(dataset).__name__
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise UserError(f"{self.description} cannot be indexed. Give a map-style Dataset.")

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, index: int) -> str:
        return f"{self.description}[{index}]"

    def stored(self, index: int) -> Any:
        return self._item(index)[0]

    def _item(self, index: int) -> tuple[Any, Any]:
        try:
            item = self.dataset[index]
        except OSError as error:  # any other exception is a fault in the dataset's code
            raise Unreadable(str(error)) from None
        if isinstance(item, Mapping):
            keys, config = list(item), self.config
            image = config.image_column or usual_column(keys, IMAGE_NAMES) or IMAGE_NAMES[0]
            label = usual_column(keys, LABEL_NAMES)
            if config.label_column is not None:
                label = named_column(keys, config.label_column, "label_column")
            return item[named_column(keys, image, "image_column")], item.get(label)
        if isinstance(item, tuple | list):
            return item[0], item[1] if len(item) > 1 else None
        return item, None

    def _labelling(self) -> Labelling | str:
        targets = _targets(self.dataset)
        try:
            if targets is None and self._item(0)[1] is not None:
                log.info(f"Reading every item of {self.description}, which has no `targets`.")
                targets = [self._item(index)[1] for index in range(len(self))]
        except Unreadable as error:
            return f"it has no `targets`, and an item cannot be read ({error})"
        if targets is None or any(target is None or np.ndim(target) for target in targets):
            return "its items do not each have one label"
        labels, classes = np.asarray(targets), _classes(self.dataset)
        if labels.dtype.kind in "iu" and labels.min() < 0:
            return "some of its labels are negative"
        if classes is not None and labels.dtype.kind in "iu" and labels.max() < len(classes):
            return Labelling(tuple(map(str, classes)), labels.astype(np.int64))
        return Labelling.by_name(labels.tolist())

    def _identity(self) -> Iterable[bytes]:
        for index in spread(len(self), _IMAGES_IN_FINGERPRINT):
            try:
                yield self.read(index).tobytes()
            except Unreadable:
                yield b"unreadable"


def _targets(dataset: Any) -> Any:
    if isinstance(dataset, Subset) and (targets := _targets(dataset.dataset)) is not None:
        return [targets[index] for index in dataset.indices]
    return getattr(dataset, "targets", None)


def _classes(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        return _classes(dataset.dataset)
    return getattr(dataset, "classes", None)
