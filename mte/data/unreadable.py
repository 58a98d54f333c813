"""Names and counts the images that training skips, and stops when there are too many."""

import logging
import math
import shlex
from collections.abc import Iterable

from mte.core.errors import UserError
from mte.data.sources import Source

log = logging.getLogger(__name__)
_NAMED_IN_LOG = 100


class UnreadableImages:
    def __init__(self, source: Source, limit: float) -> None:
        self.source, self.limit = source, limit
        self.reasons: dict[str, str] = {}
        self.reads = self.failures = 0

    def record(self, failures: Iterable[tuple[str, str]], successes: int) -> None:
        self.reads += successes
        for name, reason in failures:
            self.reads, self.failures = self.reads + 1, self.failures + 1
            self.reasons[name] = reason
            warned = self.source.warned_of
            if name not in warned and len(warned) < _NAMED_IN_LOG:
                warned.add(name)
                last = " Further ones are only counted." if len(warned) == _NAMED_IN_LOG else ""
                log.warning(f"Skipping {name}: {reason.rstrip('.')}.{last}")
        # One process of many meets few of the files, so the rate of failure counts too, once it
        # is above the limit by more than chance explains.
        expected = self.limit * self.reads
        too_often = self.failures > expected + 5 * math.sqrt(expected) + 5
        if too_often or len(self.reasons) > self.limit * len(self.source):
            raise self.error()

    def error(self) -> UserError:
        examples = "".join(f"\n  {name}: {why}" for name, why in list(self.reasons.items())[:3])
        return UserError(
            f"Too many images in {self.source.description} are unreadable: {self.failures:,} of "
            f"{self.reads:,} reads failed, and data.max_unreadable is {self.limit:g}.{examples}\n"
            f"List them with: mte inspect --all {shlex.quote(self.source.description)}\n"
            "Then mend or remove them, or raise the limit."
        )
