"""Has a GPU upload and augment the next batch while it trains on this one."""

from collections.abc import Generator
from contextlib import closing

import torch

from mte.core.batch import Batch

Batches = Generator[Batch, None, None]


def one_ahead(batches: Batches, device: torch.device) -> Batches:
    """Made on a stream of their own. The streams wait for each other, and the host for neither."""
    side = torch.cuda.Stream(device)

    def prepare() -> Batch | Exception | None:
        try:
            with torch.cuda.stream(side):
                return next(batches, None)
        except Exception as error:  # it belongs to a step that has not begun
            return error

    side.wait_stream(torch.cuda.current_stream(device))
    with closing(batches):
        try:
            upcoming = prepare()
            while isinstance(batch := upcoming, Batch):
                training = torch.cuda.current_stream(device)
                training.wait_stream(side)  # for what is queued by now, so not for the next batch
                for tensor in (batch.global_views, batch.local_views, batch.labels):
                    if tensor is not None:  # or its memory could go to a later batch too soon
                        tensor.record_stream(training)
                upcoming = prepare()
                yield batch
        finally:
            torch.cuda.current_stream(device).wait_stream(side)
    if isinstance(upcoming, Exception):
        raise upcoming
