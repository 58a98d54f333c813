"""What every source offers: images by index, their names, and any labels and groups."""

import hashlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mte.core.errors import UserError, suggest
from mte.data.cache import PixelCache
from mte.data.config import DataConfig
from mte.data.decoding import decode
from mte.data.pixels import Pixels
from mte.data.seeding import seeded_globals
from mte.data.sources.classes import as_classes
from mte.data.sources.columns import group_columns, group_key
from mte.data.sources.grouping import PATIENT_ID, choose_groups, patient_of
from mte.data.sources.labelling import Indices, Labelling, Refusal, is_blank
from mte.data.sources.spelling import plain_name

log = logging.getLogger(__name__)
_PROBED_FOR_PATIENTS = 256


class Source(ABC):
    """A fixed sequence of images."""

    description: str = "the data"  # as the user gave it, for messages
    config: DataConfig = DataConfig()
    given_groups: Sequence[Labelling] = ()  # the columns that `data.group_column` asks for
    columns: Sequence[str] = ()
    is_files = False  # and not rows of a table, an archive or a Dataset
    passed_over = False  # whether it holds masks, or what looks like labels and is not
    _cache: PixelCache | None = None
    _is_whole = False  # its parts and subsets would only repeat what it says

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """The image's path, or what stands for it."""

    @abstractmethod
    def stored(self, index: int) -> Any:
        """The image in any form that `decode` takes."""

    @abstractmethod
    def _identity(self) -> Iterable[bytes]:
        """What the fingerprint is made of: quick to get, and the same wherever the data lies."""

    def as_opened(self) -> Self:
        """Make this the source that the user named, which caches and speaks for its parts."""
        if megabytes := self.config.cache_mb:
            try:
                self._cache = PixelCache(self.reachable, megabytes << 20)
            except (OSError, OverflowError) as error:
                log.warning(f"No image is kept decoded ({error}). Lower data.cache_mb={megabytes}.")
        self._is_whole = True
        return self

    def read(
        self, index: int, channels: int | None = None, least_side: int | None = None
    ) -> Pixels:
        """The image's pixels, which the caller must not change. Raises `Unreadable`."""
        cache, way = None if self.is_random else self._cache, (channels, least_side)
        if cache and (pixels := cache.get(index, way)) is not None:
            return pixels
        pixels = decode(self.stored(index), channels, least_side)
        if cache:
            cache.keep(index, way, pixels)
        return pixels

    @property
    def is_random(self) -> bool:
        """Whether an image may differ from one read to the next."""
        return False

    def fixed_draws(self, index: int) -> AbstractContextManager[None]:
        """Within it, a random source always gives the same version of this image."""
        return seeded_globals(0, "fixed read", index) if self.is_random else nullcontext()

    @property
    def reachable(self) -> int:
        """How many of the first images can be read by index."""
        return len(self)

    def subset(self, indices: ArrayLike) -> "Source":
        return Subset(self, np.asarray(indices, np.int64))

    @cached_property
    def first_listings(self) -> Indices:
        """For each image, the first index at which its file is named."""
        if not self.is_files:
            return np.arange(len(self))
        first: dict[str, int] = {}
        paths = (os.path.abspath(self.name(index)) for index in range(len(self)))
        return np.array([first.setdefault(path, i) for i, path in enumerate(paths)], np.int64)

    def each_file_once(self) -> "Source":
        """A list that was filled in and handed back names its images a second time."""
        return self.subset(np.unique(self.first_listings))

    @cached_property
    def given_labels(self) -> Labelling | str:
        """As they are written, or the reason why there are none. Whatever opens it may set them."""
        return "it has no class folders"

    @cached_property
    def partial_labelling(self) -> Labelling | str:
        """The labels of at least one image, or the reason why none has one."""
        found = self.given_labels
        if isinstance(found, Labelling):
            found = as_classes(found, self.config, self.description)
        if isinstance(found, str):
            if self._is_whole and isinstance(found, Refusal):
                log.info(f"{self.description} is read without labels: {found}.")
            return found
        if not found.present.any():
            return self._gaps(found)
        if self._is_whole and not found.present.all():
            log.info(f"{self.description}: {self._gaps(found)}.")
        return found

    @property
    def reinterpreted(self) -> bool:
        """Whether its images or labels are other than a literal reading would give."""
        given, found = self.given_labels, self.partial_labelling
        written = set() if isinstance(given, str) else set(given.classes) - {""}
        read = set() if isinstance(found, str) else set(found.classes)
        has_doubt = written != read or {"-1", "0"} <= read or isinstance(found, Refusal)
        return self.passed_over or has_doubt

    @cached_property
    def labelling(self) -> Labelling | str:
        """Every image's label, or the reason why not all have one."""
        partial = self.partial_labelling
        return partial if isinstance(partial, str) or partial.present.all() else self._gaps(partial)

    def _gaps(self, labelling: Labelling) -> str:
        lacking = np.flatnonzero(~labelling.present)
        example = f", such as {self.name(int(lacking[0]))}" if len(lacking) else ""
        remark = f" ({labelling.remark})" if labelling.remark else ""
        return f"{len(lacking):,} of {len(self):,} images have no label{example}{remark}"

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.labelling.classes if isinstance(self.labelling, Labelling) else None

    @property
    def labels(self) -> Indices | None:
        return self.labelling.labels if isinstance(self.labelling, Labelling) else None

    def labelled(self) -> "Source | None":
        """The images that have a label."""
        if isinstance(partial := self.partial_labelling, str):
            return None
        return self if partial.present.all() else self.subset(np.flatnonzero(partial.present))

    def label_names(self) -> list[str | None] | None:
        """Each image's class."""
        return None if isinstance(partial := self.partial_labelling, str) else partial.names()

    @cached_property
    def group_columns(self) -> dict[str, Labelling]:
        """Every column that may hold the groups, as spelled, by what it is of, such as `site`."""
        found: dict[str, Labelling] = {}
        for each in self._group_columns() if self.config.group_column else ():
            kind = group_key(each.column)
            found[each.column if kind in found else kind] = each.without(is_blank)
        return found

    @property
    def written_groups(self) -> dict[str, Labelling]:
        """Those columns before any disagreement between lists is settled."""
        return self.group_columns

    def _group_columns(self) -> Sequence[Labelling]:
        """`given_groups`, and DICOM's PatientID if a sample of the images shows any."""
        wanted = self.config.group_column
        if (wanted != "auto" and self.given_groups) or not group_columns([PATIENT_ID], wanted, ()):
            return self.given_groups
        if not any(patient_of(self.stored(i)) for i in spread(len(self), _PROBED_FOR_PATIENTS)):
            return self.given_groups
        patients = [patient_of(self.stored(i)) for i in range(len(self))]
        return [*self.given_groups, Labelling.by_name(patients, column=f"DICOM's {PATIENT_ID}")]

    @cached_property
    def partial_grouping(self) -> Labelling | str:
        """The groups of the images that have one, or the reason why they cannot be told."""
        if (wanted := self.config.named_groups) and not self.group_columns:
            if not self.columns:
                return "only lists, tables, tar files and datasets of mappings have columns"
            return f"no such column holds one value an image. {suggest(wanted, self.columns)}"
        found = choose_groups(self.group_columns.values(), self.config)
        if self._is_whole and not wanted and isinstance(found, Labelling):
            log.info(
                f"{self.description}: {found.column} gives {len(found.classes):,} groups, which "
                "scores keep apart. data.group_column chooses another column, or null for none."
            )
        elif self._is_whole and self.group_columns and not isinstance(found, Labelling | Refusal):
            log.info(f"{self.description} has no groups: {found}.")
        return found

    @property
    def groups(self) -> Indices | None:
        """A code for each image's group. Only an unlabelled one may have -1, none."""
        return None if self._groups is None else self._groups.labels

    @property
    def grouped_by(self) -> str | None:
        return None if self._groups is None else self._groups.column

    def group_names(self) -> list[str] | None:
        """Each image's group or "", in a plain form that compares across sources."""
        if self._groups is None:
            return None
        names = [*map(plain_name, self._groups.classes), ""]
        return [names[code] for code in self._groups.labels.tolist()]

    def spelled_groups(self) -> list[str] | None:
        """Each image's group or "", as the user writes it."""
        return None if self._groups is None else [name or "" for name in self._groups.names()]

    @cached_property
    def _groups(self) -> Labelling | None:
        wanted, grouping = self.config.group_column, self.partial_grouping
        way_out = "If the images are independent, set data.group_column=null."
        if isinstance(grouping, str):
            if wanted in ("auto", None) and not isinstance(grouping, Refusal):
                return None
            raise UserError(
                f"data.group_column={wanted} cannot be read from {self.description}: "
                f"{grouping.rstrip('.')}.\n{way_out}"
            )
        labelling = self.partial_labelling
        labelled = labelling.present if isinstance(labelling, Labelling) else None
        # A labelled set may have been joined to a pool that alone has groups.
        if wanted == "auto" and not grouping.present[... if labelled is None else labelled].any():
            return None
        if labelled is not None and len(lacking := np.flatnonzero(labelled & ~grouping.present)):
            raise UserError(
                f"{len(lacking):,} labelled images of {self.description} have no "
                f"'{grouping.column}', such as {self.name(int(lacking[0]))}. Fill it in, or name "
                f"another data.group_column.\n{way_out}"
            )
        return grouping

    @cached_property
    def fingerprint(self) -> str:
        return f"{len(self)}-{digest(chain(self._identity(), self.group_identity()))}"

    @cached_property
    def warned_of(self) -> set[str]:
        """The unreadable images that the log has named."""
        return set()

    # The fingerprint's ingredients, one by one, so that a change can be told in words.

    def name_identity(self) -> Iterable[bytes]:
        return ()

    def label_identity(self) -> Iterable[bytes]:
        return self.labelling.identity() if isinstance(self.labelling, Labelling) else ()

    def group_identity(self) -> Iterable[bytes]:
        """Groups that were found and not named decide nothing in training."""
        if not self.config.named_groups or isinstance(self.partial_grouping, str):
            return ()
        return next(iter(self.written_groups.values())).identity()

    def probes(self) -> Iterable[tuple[int | None, bytes]]:
        """Samples of the contents, each with its image's index if it is of one image."""
        return [(None, self.fingerprint.encode())]


class Stream(Source):
    """A source of which only the first few images can be read by index."""

    given_labels = "it is streamed, and streams are read without labels"
    partial_grouping = "it is streamed"

    def _group_columns(self) -> Sequence[Labelling]:
        return ()

    @abstractmethod
    def endless(self, reader: int, readers: int, seed: int) -> Iterator[tuple[str, Any]]:
        """Names and stored images: one reader's share, shuffled anew lap after lap."""


class Subset(Source):
    """Some of a source's images, with all of its classes."""

    def __init__(self, whole: Source, indices: Indices) -> None:
        self.whole, self.indices = whole, indices
        self.description, self.config = whole.description, whole.config
        self.is_files = whole.is_files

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

    @property
    def is_random(self) -> bool:
        return self.whole.is_random

    @cached_property
    def given_labels(self) -> Labelling | str:
        whole = self.whole.partial_labelling
        return whole if isinstance(whole, str) else whole.subset(self.indices)

    @property
    def reinterpreted(self) -> bool:
        return self.whole.reinterpreted

    @cached_property
    def group_columns(self) -> dict[str, Labelling]:
        return {kind: each.subset(self.indices) for kind, each in self.whole.group_columns.items()}

    @cached_property
    def partial_grouping(self) -> Labelling | str:
        whole = self.whole.partial_grouping
        return whole if isinstance(whole, str) else whole.subset(self.indices)

    def _identity(self) -> Iterable[bytes]:
        yield from (self.whole.fingerprint.encode(), self.indices.tobytes())
        # The whole's fingerprint covers labels only if every image has one.
        if self.whole.labels is None:
            yield from self.label_identity()


def digest(parts: Iterable[bytes]) -> str:
    running = hashlib.blake2b(digest_size=8)
    for part in parts:
        running.update(part)
    return running.hexdigest()


def spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spaced."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()
