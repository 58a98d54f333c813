import multiprocessing
import os
import signal
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mte.data.cache import PixelCache
from mte.data.config import DataConfig
from mte.data.shared_memory import SharedMemory
from mte.data.sources import open_source
from tests.data.samples import PLAIN, Images, flat, loader, photo, shades


def test_pixels_come_back_as_they_were_kept():
    deep = photo(size=(3, 5)).astype(np.int16) - 99
    images = [photo(size=(3, 3)), deep.astype("f4").transpose(1, 0, 2), np.ma.masked_less(deep, 0)]
    cache = PixelCache(len(images), 1 << 30)
    for index, image in enumerate(images):
        cache.keep(index, "way", image)
    for index, image in enumerate(images):
        kept = cache.get(index, "way")
        np.testing.assert_array_equal(np.asarray(kept), np.asarray(image), strict=True)
        np.testing.assert_array_equal(np.ma.getmaskarray(kept), np.ma.getmaskarray(image))
    assert cache.get(0, "another way") is None
    cache.keep(0, "another way", images[1])
    assert [cache.get(0, way).shape for way in ("way", "another way")] == [(3, 3, 3), (5, 3, 3)]


def test_sources_and_ways_of_decoding_share_one_budget_and_keep_no_small_objects():
    image, count, budget = photo(size=(8, 8)), 1000, 300_000
    caches = [PixelCache(count, budget) for _ in range(2)]
    reads = [(cache, index, way) for cache in caches for way in (1, 3) for index in range(count)]
    tracemalloc.start()
    try:
        for cache, index, way in reads:
            cache.keep(index, way, image)
        allocations = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    kept = sum(cache.get(index, way) is not None for cache, index, way in reads)
    assert count <= kept <= budget / image.nbytes
    assert allocations < count / 4


class Counted(Images):
    """Notes each read in a file, from whichever process."""

    def __init__(self, images, file):
        super().__init__(images)
        self.file = file

    def __getitem__(self, index):
        with self.file.open("a") as notes:
            notes.write(f"{index}\n")
        return self.images[index]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("method", "workers"), [("fork", 12), ("spawn", 1)])
def test_workers_fill_and_read_one_cache(method, workers, tmp_path, request):
    usual = multiprocessing.get_start_method()
    request.addfinalizer(lambda: multiprocessing.set_start_method(usual, force=True))
    multiprocessing.set_start_method(method, force=True)
    # Too large for the device to crop, and together they take most of the budget.
    images = Counted([flat(shade, 70) for shade in range(48)], tmp_path / "reads")
    training = loader(images, 2, views=PLAIN, data={"workers": workers, "cache_mb": 1})
    assert not training.source.is_random  # asking reads some
    images.file.write_text("")
    seen = [shade for batch in training.batches(0, 24) for shade in shades(batch)]
    seen += [shade for batch in training.batches(24, 72) for shade in shades(batch)]  # new workers
    assert [training.source.read(index, 3)[0, 0, 0] for index in range(48)] == list(range(48))
    assert Counter(seen) == dict.fromkeys(range(48), 3)
    assert sorted(map(int, images.file.read_text().split())) == list(range(48))


def in_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


@pytest.mark.slow
def test_processes_that_write_at_once_spoil_no_image():
    count = 4000
    cache, images = PixelCache(count, 1 << 20), np.arange(count * 3).reshape(count, 1, 1, 3)
    children = [
        in_fork(lambda n=n: [cache.keep(i, "way", images[i]) for i in range(n, count, 4)])
        for n in range(4)
    ]
    for child in children:
        child.join()
    assert np.array_equal([cache.get(index, "way") for index in range(count)], images)


def test_a_writer_that_is_killed_holds_nobody_up_and_leaves_no_image(monkeypatch):
    cache, locked = PixelCache(1, 1 << 20), SharedMemory.locked

    def die_with_the_lock(block):
        with locked(block):
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(SharedMemory, "locked", die_with_the_lock)
        child = in_fork(lambda: cache.keep(0, "way", flat(1)))
    child.join()
    assert (child.exitcode, cache.get(0, "way")) == (-signal.SIGKILL, None)
    cache.keep(0, "way", flat(2))
    assert np.array_equal(cache.get(0, "way"), flat(2))


@pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")
def test_the_memory_is_in_no_folder_and_is_taken_only_when_written():
    block = SharedMemory(1 << 30)
    file = Path(f"/proc/self/fd/{block.arena.fd}")
    assert str(file.readlink()).startswith("/memfd:")
    assert file.stat().st_blocks == 0
    del block
    assert not file.exists()


def test_a_budget_that_the_system_refuses_is_named_and_the_images_are_read(warnings_logged):
    assert open_source(Images([flat(7)]), DataConfig(cache_mb=1 << 40)).read(0)[0, 0, 0] == 7
    assert "Lower data.cache_mb" in warnings_logged()
