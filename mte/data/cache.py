"""Keeps decoded images in one block of memory, which a process and its workers read and fill.

The block begins with the count of its used bytes, and for each image the place of its last record.
A record is never changed, and its place is told only once it is whole. So reading takes no lock,
and a worker that is killed leaves no part of an image behind.
"""

import pickle
from collections.abc import Hashable
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np

from mte.data.pixels import Pixels
from mte.data.shared_memory import SharedMemory

_WORD = 8
blocks = WeakValueDictionary[str, SharedMemory]()  # a process's sources share one budget


class PixelCache:
    def __init__(self, images: int, budget: int, name: str | None = None) -> None:
        self.images, self.budget, self._name = images, budget, name or uuid4().hex
        self._table = _WORD * (1 + images)
        self._block = blocks.get(self._name) or SharedMemory(max(budget, self._table))
        blocks[self._name] = self._block
        self._bytes = memoryview(self._block.arena.buffer)
        self._used, self._places = _used(self._block), self._bytes[_WORD : self._table].cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked is sent `blocks`, and finds this one among them."""
        return PixelCache, (self.images, self.budget, self._name)

    def get(self, index: int, way: Hashable) -> Pixels | None:
        place = self._places[index] if self._used[0] else 0
        while place:  # an image has a record for each way of decoding: values, mask and header
            earlier, kept_way, shape, kind, notes, masked, size = pickle.loads(self._bytes[place:])
            if kept_way == way:
                dtype = np.dtype(kind, metadata=notes) if notes else kind
                pixels: Pixels = np.ndarray(shape, dtype, self._bytes, place - size)
                if masked:
                    mask = np.ndarray(shape, bool, self._bytes, place - pixels.size)
                    pixels = np.ma.masked_array(pixels, mask)
                return pixels
            place = earlier
        return None

    def keep(self, index: int, way: Hashable, pixels: Pixels) -> None:
        """If there is room."""
        masked = np.ma.isMaskedArray(pixels)
        size = pixels.nbytes + masked * pixels.size
        room = self.budget - sum(_used(b)[0] for b in blocks.values() if b is not self._block)
        # Only within an equal share of the room: small data is kept whole, and large not.
        if (size + _WORD) * self.images > room:
            return
        record = np.asarray(pixels).tobytes()
        record += np.ma.getmaskarray(pixels).tobytes() if masked else b""
        kind = pixels.dtype.str, dict(pixels.dtype.metadata or {})  # where a file's range is stated
        record += pickle.dumps((self._places[index], way, pixels.shape, *kind, masked, size))
        try:
            with self._block.locked():
                start = -(-max(self._used[0], self._table) // _WORD) * _WORD
                if (end := start + len(record)) > room:
                    return
                self._bytes[start:end], self._used[0] = record, end
            self._places[index] = start + size
        except OSError:  # the lock cannot be had, so this process only reads from now on
            self.budget = 0


def _used(block: SharedMemory) -> memoryview:
    return memoryview(block.arena.buffer)[:_WORD].cast("q")
