"""Several sources as one."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mte.data.sources.base import Source
from mte.data.sources.classes import AS_WRITTEN, listed_twice
from mte.data.sources.labelling import Labelling, Refusal

log = logging.getLogger(__name__)


class Joined(Source):
    """One after another, their classes and groups merged by name."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts, self.config = parts, parts[0].config
        self.is_files = all(part.is_files for part in parts)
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

    @cached_property
    def is_random(self) -> bool:
        return any(part.is_random for part in self.parts)

    @property
    def reinterpreted(self) -> bool:
        return self.passed_over or any(part.reinterpreted for part in self.parts)

    @cached_property
    def group_columns(self) -> dict[str, Labelling]:
        return {kind: self._agreed(groups) for kind, groups in self.written_groups.items()}

    @cached_property
    def written_groups(self) -> dict[str, Labelling]:
        kinds = dict.fromkeys(kind for part in self.parts for kind in part.group_columns)
        return {
            kind: Labelling.joined(
                [p.group_columns.get(kind) or Labelling.absent(len(p)) for p in self.parts]
            )
            for kind in kinds
        }

    def _agreed(self, groups: Labelling) -> Labelling:
        """A file has the group that the longest part gives it.

        A shorter list was likely made from that one, and a spreadsheet rewrites names such as 007.
        """
        if (self.first_listings == np.arange(len(self))).all():
            return groups
        names, agreed, files = groups.names(), groups.names(), self.first_listings.tolist()
        decided: dict[int, str | None] = {}
        for part in sorted(range(len(self.parts)), key=lambda part: -len(self.parts[part])):
            places = [i for i in range(*self.starts[part : part + 2]) if names[i]]
            for place in places:
                agreed[place] = decided.get(files[place], names[place])
            decided = {files[place]: agreed[place] for place in places} | decided
        if not (others := [i for i, name in enumerate(names) if name != agreed[i]]):
            return groups
        log.info(
            f"{len(others):,} images have another '{groups.column}' in a second list, such as "
            f"'{names[others[0]]}' for '{agreed[others[0]]}'. That of the longer list counts."
        )
        return Labelling.by_name(agreed, column=groups.column)

    @cached_property
    def partial_grouping(self) -> Labelling | str:
        for part in self.parts if self.config.named_groups else ():
            if isinstance(part.partial_grouping, str) and (
                part.labelled() or not self.group_columns
            ):
                return f"for {part.description}, {part.partial_grouping}"
        return super().partial_grouping

    @cached_property
    def given_labels(self) -> Labelling | str:
        found = [part.partial_labelling for part in self.parts]
        pairs = list(zip(self.parts, found, strict=True))
        for part, why in pairs:
            if isinstance(why, Refusal):
                return Refusal(f"in {part.description}, {why}")
        reasons = [f"in {part.description}, {why}" for part, why in pairs if isinstance(why, str)]
        if len(reasons) == len(pairs):
            return reasons[0]
        filled = [Labelling.absent(len(p)) if isinstance(each, str) else each for p, each in pairs]
        remarks = reasons + [each.remark for each in filled if each.remark]
        whole = replace(Labelling.joined(filled), remark=remarks[0] if remarks else "")
        if self.is_files and any(p.columns for p in self.parts) and not self.config.exact_labels:
            paths = [self.name(index) for index in self.first_listings.tolist()]
            if doubt := listed_twice(paths, whole.names()):
                return Refusal(f"{doubt}. {AS_WRITTEN}")
        return whole

    def _identity(self) -> Iterable[bytes]:
        return (part.fingerprint.encode() for part in self.parts)

    def name_identity(self) -> Iterable[bytes]:
        return (piece for part in self.parts for piece in part.name_identity())

    def label_identity(self) -> Iterable[bytes]:
        return (piece for part in self.parts for piece in part.label_identity())

    def probes(self) -> Iterable[tuple[int | None, bytes]]:
        for part, start in zip(self.parts, self.starts.tolist(), strict=False):
            for index, probe in part.probes():
                yield None if index is None else start + index, probe
