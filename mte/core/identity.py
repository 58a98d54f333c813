"""All that decides a result, and the one comparison of it with what a folder holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mte.core.errors import UserError


@dataclass(frozen=True)
class Identity:
    values: Mapping[str, Any]  # by dotted key, with fingerprints in the place of paths
    # What each key was for a folder that does not hold it, since it was written before the key.
    implied: Mapping[str, Any] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict)  # is stored beside the values

    def record(self) -> dict[str, Any]:
        return {"identity": self.values, "origin": self.origin}

    def check(self, stored: Mapping[str, Any], complaint: str) -> None:
        """Refuse `stored` values that differ, with `complaint` above the differences."""
        now = json.loads(json.dumps(self.values))
        there = {key: self.implied[key] for key in now if key in self.implied} | dict(stored)
        changes = [
            f"  {key}: {_shown(there.get(key))} there, {_shown(now.get(key))} now"
            for key in sorted(there.keys() | now.keys())
            if there.get(key) != now.get(key)
        ]
        if changes:
            remedy = "Nothing was changed. Restore these to continue, or choose another --out."
            raise UserError("\n".join([f"{complaint}:", *changes, remedy]))


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
