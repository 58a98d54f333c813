"""The order of work on a GPU's two streams, with stand-ins that note what they are asked."""

from contextlib import contextmanager

import pytest
import torch

from mte.core.batch import Batch
from mte.core.errors import UserError
from mte.data.ahead import one_ahead


class Stream:
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    def wait_stream(self, other):
        self.notes.append(f"{self.name} waits for {other.name}")


@pytest.fixture
def run(monkeypatch):
    """Gives the notes, and batches that fail at a step if they are asked to."""
    notes = []
    streams = [Stream("main", notes)]

    @contextmanager
    def on(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream("side", notes))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, s: notes.append(f"{s.name} uses {x.item()}")
    )

    def made(count, failing):
        try:
            for step in range(count):
                if step == failing:
                    raise UserError("gone")
                notes.append(f"{streams[-1].name} makes {step}")
                yield Batch(torch.tensor(step), None, torch.tensor(step + 10), step, range(1))
        finally:
            notes.append("closed")

    def trained(count, failing=None):
        for batch in one_ahead(made(count, failing), torch.device("cuda")):
            notes.append(f"{streams[-1].name} trains {batch.step}")
            yield batch

    return notes, trained


def test_training_waits_for_its_own_batch_and_not_for_the_next(run):
    notes, trained = run
    list(trained(2))
    assert notes == [
        *("side waits for main", "side makes 0"),
        *("main waits for side", "main uses 0", "main uses 10", "side makes 1", "main trains 0"),
        *("main waits for side", "main uses 1", "main uses 11", "closed", "main trains 1"),
        "main waits for side",
    ]


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_comes_at_its_own_step(run, failing):
    batches = run[1](5, failing)
    assert [next(batches).step for _ in range(failing)] == list(range(failing))
    with pytest.raises(UserError, match="gone"):
        next(batches)


@pytest.mark.parametrize("failing", [None, 1])
def test_stopping_closes_the_batches_and_raises_nothing_for_a_step_not_taken(run, failing):
    notes, trained = run
    batches = trained(5, failing)
    next(batches)
    batches.close()
    assert "closed" in notes
    assert "main waits for side" in notes[notes.index("main trains 0") :]
