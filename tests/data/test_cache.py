import pickle
import tracemalloc

import numpy as np

from mte.data.cache import PixelCache
from tests.data.samples import photo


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
    assert pickle.loads(pickle.dumps(cache)).get(0, "way") is None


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
