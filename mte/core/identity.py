"""All that decides a result, and the one comparison of it with what a folder holds."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from mte.core.errors import UserError


@dataclass(frozen=True)
class Identity:
    values: Mapping[str, Any]  # by dotted key, with fingerprints in the place of paths
    # What each key was for a folder that does not hold it, since it was written before the key.
    implied: Mapping[str, Any] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict)  # is stored beside the values
    advice: Mapping[str, str] = field(default_factory=dict)  # by key, for when it differs
    accepted: Container[str] = ()  # keys that may differ this once

    def record(self) -> dict[str, Any]:
        return {"identity": self.values, "origin": self.origin}

    def check(self, stored: Mapping[str, Any], complaint: str) -> None:
        """Refuse `stored` values that differ, with `complaint` above the differences."""
        now = json.loads(json.dumps(self.values))
        there = {key: self.implied[key] for key in now if key in self.implied} | dict(stored)
        differing = sorted(k for k in there.keys() | now.keys() if there.get(k) != now.get(k))
        if keys := [key for key in differing if key not in self.accepted]:
            changes = [
                f"  {k}: {_shown(there.get(k))} there, {_shown(now.get(k))} now" for k in keys
            ]
            advice = dict.fromkeys(self.advice[key] for key in keys if key in self.advice)
            remedy = "Nothing was changed. Restore these to continue, or choose another --out."
            raise UserError("\n".join([f"{complaint}:", *changes, remedy, *advice]))


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
