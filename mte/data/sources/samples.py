"""Tells from their names which members of a tar file are its images, and whose label is whose."""

import posixpath
from collections.abc import Container, Iterator
from typing import NamedTuple

from mte.core.errors import UserError
from mte.data.sources.files import is_image_name


class Name(NamedTuple):
    path: str
    repeat: int  # how many earlier members have the same path

    @property
    def stem(self) -> "Name":
        return self._replace(path=posixpath.splitext(self.path)[0])

    @property
    def field(self) -> str:
        """What follows the sample's name, to which numbers belong: `cat.7` has `mask.png`."""
        parts = posixpath.basename(self.path).split(".")
        numbered = [place for place, part in enumerate(parts[:-1]) if part[:1].isdigit()]
        return ".".join(parts[max(numbered, default=0) + 1 :])


def choose_images(
    file: str, names: list[Name], field: str | None, labelled: Container[Name]
) -> list[Name]:
    """One image for each sample, in their order. `labelled` are the stems that have a label."""
    if field is not None:
        return [
            n for n in names if field in (n.field, posixpath.basename(n.path).partition(".")[2])
        ]
    samples: dict[Name, dict[str, Name]] = {}
    for name in names:
        if is_image_name(name.path):
            # An image with a label of its own is a sample, whatever dots its name holds.
            own = name.path.rpartition(".")[2] if name.stem in labelled else name.field
            samples.setdefault(name._replace(path=name.path[: -len(own) - 1]), {})[own] = name
    # `mask.png` is no image where it stands beside a `jpg`, and so none where that is missing.
    beside = (fields for fields in samples.values() if any("." not in each for each in fields))
    companions = {each for fields in beside for each in fields if "." in each}
    chosen: set[Name] = set()
    for sample, fields in samples.items():
        candidates = [each for each in fields if each not in companions]
        if len(candidates) > 1:
            raise UserError(
                f"In {file}, the sample '{sample.path}' has several images "
                f"({', '.join(candidates[:5])}). If they are separate samples, unpack the file. "
                f"To use one of each sample and leave out the rest, set "
                f"data.image_column={candidates[0]}."
            )
        chosen.update(fields[each] for each in candidates)
    return [name for name in names if name in chosen]


def owners(image: Name, images: Container[Name]) -> Iterator[Name]:
    """The stems whose label may be this image's: `7.left`, and then `7` unless it is an image's."""
    stem = image.stem
    yield stem
    while stem != stem.stem and (stem := stem.stem) not in images:
        yield stem
