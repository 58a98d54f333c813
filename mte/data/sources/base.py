"""What every source offers: images by index, their names, and labels if there are any."""

import hashlib
import logging
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import get_worker_info

from mte.data.decoding import decode
from mte.data.pixels import Pixels

log = logging.getLogger(__name__)
Indices = NDArray[np.int64]
_CACHE_ENTRY_BYTES = 400  # Python's own cost of keeping an array


@dataclass(frozen=True)
class Labelling:
    classes: tuple[str, ...]
    labels: Indices

    @staticmethod
    def by_name(names: Sequence[object], codes: ArrayLike | None = None) -> "Labelling":
        """Image i has the class `names[codes[i]]`, or `names[i]`. Classes come out sorted."""
        texts = {name: unicodedata.normalize("NFC", str(name)) for name in set(names)}
        classes = sorted(set(texts.values()), key=_numbers_by_value)
        place = {name: index for index, name in enumerate(classes)}
        labels = np.array([place[texts[name]] for name in names], np.int64)
        return Labelling(tuple(classes), labels if codes is None else labels[np.asarray(codes)])


class Source(ABC):
    """A fixed sequence of images."""

    description: str = "the data"  # as the user gave it, for messages
    cache_bytes: int = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """The image's path, or what stands for it."""

    @abstractmethod
    def stored(self, index: int) -> Any:
        """The image in any form that `decode` takes."""

    @abstractmethod
    def _labelling(self) -> Labelling | str:
        """Every image's label, or the reason why not all have one."""

    @abstractmethod
    def _identity(self) -> Iterable[bytes]:
        """What the fingerprint is made of: quick to get, and the same wherever the data lies."""

    def read(
        self, index: int, channels: int | None = None, least_side: int | None = None
    ) -> Pixels:
        """The image's pixels, which the caller must not change. Raises `Unreadable`."""
        key = (index, channels, least_side)
        pixels = self._cache.get(key)
        if pixels is None:
            pixels = decode(self.stored(index), channels, least_side)
            worker = get_worker_info()
            share = self.cache_bytes / len(self) / (worker.num_workers if worker else 1)
            # Only within an equal share of the budget: small data is kept whole, and large not.
            if pixels.nbytes + _CACHE_ENTRY_BYTES <= share:
                self._cache[key] = pixels
        return pixels

    @property
    def reachable(self) -> int:
        """How many of the first images can be read by index."""
        return len(self)

    def subset(self, indices: ArrayLike) -> "Source":
        return Subset(self, np.asarray(indices, np.int64))

    @cached_property
    def labelling(self) -> Labelling | str:
        labelling = self._labelling()
        if isinstance(labelling, Labelling):
            spellings = {name.casefold(): name for name in labelling.classes}
            if name := next((n for n in labelling.classes if spellings[n.casefold()] != n), None):
                log.warning(
                    f"{self.description}: '{name}' and '{spellings[name.casefold()]}' "
                    "are separate classes. Spell them alike if they are one."
                )
        return labelling

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.labelling.classes if isinstance(self.labelling, Labelling) else None

    @property
    def labels(self) -> Indices | None:
        return self.labelling.labels if isinstance(self.labelling, Labelling) else None

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for part in self._identity():
            digest.update(part)
        return f"{len(self)}-{digest.hexdigest()}"

    @cached_property
    def warned_of(self) -> set[str]:
        """The unreadable images that the log has named."""
        return set()

    @cached_property
    def _cache(self) -> dict[tuple[int, int | None, int | None], Pixels]:
        return {}

    def _label_identity(self) -> Iterable[bytes]:
        if isinstance(self.labelling, Labelling):
            yield ascii(self.labelling.classes).encode()
            yield self.labelling.labels.tobytes()


class Stream(Source):
    """A source of which only the first few images can be read by index."""

    @abstractmethod
    def endless(self, reader: int, readers: int, seed: int) -> Iterator[tuple[str, Any]]:
        """Names and stored images: one reader's share, shuffled anew lap after lap."""


class Subset(Source):
    """Some of a source's images, with all of its classes."""

    def __init__(self, whole: Source, indices: Indices) -> None:
        self.whole, self.indices, self.description = whole, indices, whole.description

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))

    def stored(self, index: int) -> Any:
        return self.whole.stored(int(self.indices[index]))

    def read(
        self, index: int, channels: int | None = None, least_side: int | None = None
    ) -> Pixels:
        return self.whole.read(int(self.indices[index]), channels, least_side)

    def _labelling(self) -> Labelling | str:
        whole = self.whole.labelling
        if isinstance(whole, str):
            return whole
        return Labelling(whole.classes, whole.labels[self.indices])

    def _identity(self) -> Iterable[bytes]:
        return self.whole.fingerprint.encode(), self.indices.tobytes()


class Joined(Source):
    """Several sources one after another, their classes merged by name."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])
        self.description = ", ".join(part.description for part in parts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def name(self, index: int) -> str:
        part, inner = self._locate(index)
        return part.name(inner)

    def stored(self, index: int) -> Any:
        part, inner = self._locate(index)
        return part.stored(inner)

    def _locate(self, index: int) -> tuple[Source, int]:
        part = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[part], index - int(self.starts[part])

    def _labelling(self) -> Labelling | str:
        names: list[str] = []
        codes = []
        for part in self.parts:
            if isinstance(part.labelling, str):
                return f"in {part.description}, {part.labelling}"
            codes.append(part.labelling.labels + len(names))
            names += part.labelling.classes
        return Labelling.by_name(names, np.concatenate(codes))

    def _identity(self) -> Iterable[bytes]:
        return (part.fingerprint.encode() for part in self.parts)


def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spaced."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def _numbers_by_value(name: str) -> tuple[int, int, str]:
    return (0, int(name), name) if re.fullmatch(r"-?\d{1,18}", name) else (1, 0, name)
