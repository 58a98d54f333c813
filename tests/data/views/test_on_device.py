"""Cropping on the device, and the compiled form of all that happens there."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mte.core.compiling import compiled
from mte.core.preprocessing import Preprocessing
from mte.data.sources import Source
from mte.data.views.cropper import Cropper
from tests.data.samples import Images, loader, photo

ALL_CHANGES = {"local_count": 2, "local_size": 4, "vertical_flip": 0.5, "quarter_turn": 0.5}
ALL_CHANGES |= {"blur_sigma": (3, 30), "solarize": 0.5}
SUPERVISED = {"preset": "supervised", "mixup": 0.8}
PREPROCESSING = Preprocessing(image_size=(8, 8), mean=(0.4, 0.5, 0.6), std=(0.5, 0.6, 0.7))
TINY = [photo(seed, (12, 14)) for seed in range(12)]
DATA = {
    "alike": TINY,
    "deep": [image.astype(np.uint16) * 257 for image in TINY],
    "one unreadable": [b"broken", *TINY[1:]],
    "two unlike": [*TINY[:10], photo(size=(9, 9)), photo(size=(70, 70))],
}


def batches(images, views, steps=(0, 9), **keys):
    source = Images(images, targets=list(range(len(images))))
    keys = {"preprocessing": PREPROCESSING} | keys
    return [
        (batch.global_views, batch.local_views, batch.labels, batch.view_ids)
        for batch in loader(source, 4, views=views, with_labels=True, **keys).batches(*steps)
    ]


@pytest.mark.parametrize(
    ("kind", "views"),
    [(name, ALL_CHANGES | {"pool": 3}) for name in DATA] + [("one unreadable", SUPERVISED)],
)
def test_the_device_crops_as_the_workers_do(kind, views, monkeypatch):
    found = batches(DATA[kind], views)
    exactly = {"atol": 0, "rtol": 0}
    torch.testing.assert_close(batches(DATA[kind], views, (5, 9)), found[5:], **exactly)
    torch.testing.assert_close(batches(DATA[kind], views, data={"cache_mb": 0}), found, **exactly)
    monkeypatch.setattr(Cropper, "leave_to_device", lambda cropper: None)
    torch.testing.assert_close(found, batches(DATA[kind], views))


@pytest.mark.slow
def test_workers_change_nothing_in_what_the_device_crops():
    alone, helped = (batches(DATA["one unreadable"], {}, data={"workers": n}) for n in (0, 2))
    torch.testing.assert_close(alone, helped, atol=0, rtol=0)


@pytest.mark.parametrize(("count", "kept"), [(40, True), (44, False)])
def test_images_stay_on_the_device_if_they_fit_in_half_of_the_budget(count, kept, monkeypatch):
    stream = loader([photo(size=(64, 64))] * count, count, data={"cache_mb": 1}).batches(0, 2)
    next(stream)
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda *given: reads.append(given) or read(*given))
    next(stream)
    assert len(reads) == (0 if kept else count)


def test_a_dataset_that_changes_its_images_is_read_every_time():
    class Noise(Images):
        def __getitem__(self, index):
            return torch.rand(3, 1, 1).expand(3, 8, 8)

    stream = loader(Noise([None]), 1, views={"jitter": 0, "grey": 0}).batches(0, 2)
    first, second = (batch.global_views[0].mean() for batch in stream)
    assert abs(first - second) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "views", "regions"),
    [("two unlike", ALL_CHANGES, 4), ("alike", SUPERVISED | {"size": (8, 6)}, 3)],
)
def test_regions_are_compiled_once_and_give_the_plain_views(kind, views, regions):
    graphs, expected = [], batches(DATA[kind], views)
    with compiled(lambda graph, inputs: graphs.append(graph) or graph.forward) as compiler:
        found = batches(DATA[kind], views)
    assert (len(graphs), compiler.failures) == (regions, [])
    torch.testing.assert_close(found, expected)


def test_ten_crops_take_few_calls_outside_the_regions(monkeypatch):
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    # Each region gives back something of the right shape, and calls nothing.
    crops = {2: torch.zeros(2, 4, 3, 8, 8), 8: torch.zeros(8, 4, 3, 4, 4)}
    monkeypatch.setattr("mte.data.views.device_crops._cut", lambda _, b, *r: crops[b.shape[1]])
    monkeypatch.setattr("mte.data.views.augment._changed", lambda images, *rest: images)
    stream = loader(TINY[:4], 4, views=ALL_CHANGES | {"local_count": 8}).batches(0, 2)
    next(stream)
    with Counting():
        next(stream)
    assert 0 < len(calls) <= 30


def test_local_views_may_have_colours_of_their_own():
    def first(**keys):
        return batches(TINY, {"local_count": 2, "local_size": 4} | keys, (0, 1))[0][:2]

    strong = {"jitter_strength": "0.8,0.8,0.5,0.3", "grey": 0.9}
    plain, both = first(), first(**strong)
    own = first(**{f"local_{key}": value for key, value in strong.items()})
    assert torch.equal(own[0], plain[0])
    assert torch.equal(own[1], both[1])
    assert not torch.equal(own[1], plain[1])
