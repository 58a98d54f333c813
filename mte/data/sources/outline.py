"""A source in a few short values, from which a later change can be told in words."""

from collections.abc import Mapping
from typing import Any

from mte.data.sources.base import Source, digest

_PRIME = 2**61 - 1


def outline(source: Source) -> dict[str, Any]:
    """For JSON. It covers what the fingerprint does, and costs as much."""
    # If one image changes, the ratio of the changes in these two sums is its index.
    total = weighted = 0
    for index, probe in source.probes():
        value = int(digest([f"{index}/".encode(), probe]), 16)
        total, weighted = total + value, weighted + value * (-1 if index is None else index)
    return {
        "images": len(source),
        "names": digest(source.name_identity()),
        "labels": digest(source.label_identity()),
        "groups": digest(source.group_identity()),
        "contents": [f"{total % _PRIME:x}", f"{weighted % _PRIME:x}"],
    }


def outline_changes(
    before: Mapping[str, Any], now: Mapping[str, Any], source: Source | None = None
) -> list[str]:
    """Clauses that say what differs. With today's `source`, a single changed file is named."""
    # Everything else is compared image by image, and so means nothing after either of these.
    if before["images"] != now["images"]:
        return [f"there were {before['images']:,} images, and there are now {now['images']:,}"]
    if before["names"] != now["names"]:
        return ["there are as many images as before, but their names or their order changed"]
    changes = [f"the {part} changed" for part in ("labels", "groups") if before[part] != now[part]]
    if before["contents"] != now["contents"]:
        total, weighted = (
            (int(new, 16) - int(old, 16)) % _PRIME
            for old, new in zip(before["contents"], now["contents"], strict=True)
        )
        index = weighted * pow(total, -1, _PRIME) % _PRIME if total else now["images"]
        what = "several files, or of a table or an archive,"
        if index < now["images"]:
            what = "one file" if source is None else source.name(index)
        changes.append(f"the contents of {what} changed")
    return changes
