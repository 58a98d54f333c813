"""Writes scalars for TensorBoard.

torch's `SummaryWriter` reopens the file for each scalar, in a thread that a full disk kills.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class Board:
    """TensorBoard forgets what earlier files in `folder` hold from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._add(file_version="brain.Event:2")
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        if values := [Summary.Value(tag=name, simple_value=x) for name, x in figures.items()]:
            self._add(step=step, summary=Summary(value=values))

    def close(self) -> None:
        self._records.close()

    def _add(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
