import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch

from mte.core.batch import BatchSplit
from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.sources import open_source
from mte.data.workers import automatic_workers, run_jobs
from tests.data.samples import PLAIN, Images, encoded, flat, loader, photo, shades, write

CPU = torch.device("cpu")
MULTI_CROP = {"local_count": 3, "local_size": 4, "vertical_flip": 0.5, "blur_sigma": (3, 30)}
SUPERVISED = {"preset": "supervised", "mixup": 0.8, "erasing": 0.5}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Tiny and larger images, grey and deep ones, and a broken one, in three classes."""
    images = [photo(seed, [(12, 12), (9, 14), (70, 50)][seed % 3]) for seed in range(28)]
    images += [photo()[..., 0], photo(size=(70, 70))[..., 0].astype(np.uint16) * 257, b"broken"]
    files = {f"{index % 3}/{index}.png": image for index, image in enumerate(images)}
    return write(tmp_path_factory.mktemp("varied"), files)


def global_batches(spec, split, steps=(0, 3), **keys):
    """Everything in each step's batch, as one row for each place."""
    rows = {}
    for process in range(split.processes):
        for batch in loader(spec, split, process=process, with_labels=True, **keys).batches(*steps):
            views = [v for v in (batch.global_views, batch.local_views) if v is not None]
            parts = [v.transpose(0, 1).flatten(1) for v in views]
            joined = torch.cat([*parts, batch.labels.reshape(len(batch.places), -1)], 1)
            rows |= {(batch.step, p): row for p, row in zip(batch.places, joined, strict=True)}
    return torch.stack([rows[key] for key in sorted(rows)])


@pytest.mark.parametrize("views", [MULTI_CROP, SUPERVISED], ids=["multi-crop", "supervised"])
def test_a_place_sees_the_same_however_the_batch_is_made(varied, views):
    expected = global_batches(varied, BatchSplit(15), views=views)
    for split in (BatchSplit(5, 3), BatchSplit(1, 3, 5)):
        found = global_batches(varied, split, views=views)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    data = {"cache_mb": 0}
    assert torch.equal(global_batches(varied, BatchSplit(15), views=views, data=data), expected)
    assert torch.equal(global_batches(varied, BatchSplit(15), (1, 3), views=views), expected[15:])
    assert not torch.equal(global_batches(varied, BatchSplit(15), views=views, seed=1), expected)


def test_an_epoch_shows_each_image_once_with_its_label_in_a_new_order():
    images = Images([flat(shade) for shade in range(12)], targets=list(range(12)))
    batches = list(loader(images, 4, views=PLAIN, with_labels=True).batches(0, 6))
    assert [batch.labels.tolist() for batch in batches] == [shades(batch) for batch in batches]
    seen = [shade for batch in batches for shade in shades(batch)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]


def test_some_labels_suffice_only_where_that_is_asked_for_and_nothing_is_mixed():
    images = Images([flat(shade) for shade in range(4)], targets=[0, 1, None, None])
    batch = next(loader(images, 4, views=PLAIN, with_labels="some").batches(0, 1))
    assert batch.labels.tolist() == [shade if shade < 2 else -1 for shade in shades(batch)]
    for keys in ({"with_labels": True}, {"with_labels": "some", "views": SUPERVISED}):
        with pytest.raises(UserError, match="Every image needs a label"):
            loader(images, 4, **keys)


def test_each_place_view_and_step_draws_for_itself_and_torchs_generator_is_left_alone():
    state = torch.get_rng_state()
    views = [batch.global_views for batch in loader([photo()] * 4, 4).batches(0, 2)]
    assert len(torch.cat(views).flatten(0, 1).unique(dim=0)) == 16
    assert torch.equal(torch.get_rng_state(), state)


def test_broken_files_are_named_once_and_replaced_along_with_their_label(tmp_path, warnings_logged):
    whole = encoded(photo(size=(64, 64)), "JPEG")
    files = {f"{n % 2}/{n}.jpg": encoded(flat(n % 2 * 255), "JPEG") for n in range(20)}
    write(tmp_path, files | {"0/cut.jpg": whole[: len(whole) // 2], "1/empty.jpg": b""})
    training = loader(tmp_path, 11, views=PLAIN, with_labels=True)
    for batch in training.batches(0, 40):
        assert (batch.labels * 255).tolist() == shades(batch)
    assert training.unreadable == [str(tmp_path / "0/cut.jpg"), str(tmp_path / "1/empty.jpg")]
    assert warnings_logged().count("cut.jpg") == warnings_logged().count("empty.jpg") == 1


@pytest.mark.parametrize(
    ("good", "bad", "limit", "steps"),
    [(8, 2, 0.1, 5), (9, 1, 0, 5), (5000, 5000, 0.1, 30), (0, 4, 1, 1)],
    ids=["past the share", "none allowed", "long before an epoch ends", "nothing readable"],
)
def test_too_many_broken_files_stop_the_run(good, bad, limit, steps):
    training = loader([flat(1)] * good + [b""] * bad, 2, data={"max_unreadable": limit})
    with pytest.raises(UserError, match=r"(?s)Too many.*the file is empty.*mte inspect"):
        list(training.batches(0, steps))


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(UserError, match=r"train\.batch_size=3"):
        loader([flat(1)] * 3, BatchSplit(2, 2))


@pytest.mark.parametrize(
    ("side", "megabytes", "kept"), [(8, 1, True), (8, 0, False), (500, 1, False)]
)
def test_only_data_that_fits_is_kept_decoded(tmp_path, side, megabytes, kept):
    write(tmp_path, {"a.png": flat(1, side), "b.png": flat(1, side)})
    source = open_source(tmp_path, DataConfig(cache_mb=megabytes))
    source.read(0)
    assert np.shares_memory(source.read(0), source.read(0)) == kept


def test_reduced_decoding_changes_views_only_slightly():
    content = encoded(photo(size=(256, 256)), "JPEG")
    full, reduced = (
        next(loader([content], 1, views=PLAIN, data={"reduced_decoding": on}).batches(0, 1))
        for on in (False, True)
    )
    assert 0 < (full.global_views - reduced.global_views).abs().mean() < 0.01


@pytest.mark.parametrize("views", [MULTI_CROP, SUPERVISED], ids=["multi-crop", "supervised"])
def test_views_are_made_without_reading_from_the_device(varied, views):
    # Meta tensors have no values, and refuse to mix with tensors left on the CPU.
    batch = next(loader(varied, 30, views=views, device="meta", with_labels=True).batches(0, 1))
    assert batch.global_views.is_meta
    assert batch.labels.is_meta


@pytest.mark.parametrize("views", [MULTI_CROP, SUPERVISED], ids=["multi-crop", "supervised"])
def test_the_best_device_at_hand_gives_the_cpus_views_even_under_autocast(varied, views):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected = global_batches(varied, BatchSplit(15), views=views)
    with torch.autocast(device, torch.bfloat16):
        found = global_batches(varied, BatchSplit(15), views=views, device=device).cpu()
    # A rounding error can carry a pixel across one of RandAugment's thresholds.
    assert ((found - expected).abs() > 1e-3).float().mean() < 0.002


@pytest.mark.slow
def test_workers_change_nothing(varied):
    alone, helped = (
        global_batches(varied, BatchSplit(5, 1, 3), views=MULTI_CROP, data={"workers": workers})
        for workers in (0, 2)
    )
    assert torch.equal(alone, helped)


@pytest.mark.slow
def test_workers_outlive_signals_meant_for_the_run_and_end_with_the_batches():
    others = set(multiprocessing.active_children())
    batches = loader([photo()] * 4, 2, data={"workers": 1}).batches(0, 50)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    os.kill(worker.pid, signal.SIGINT)
    os.kill(worker.pid, signal.SIGUSR1)
    scheduler = multiprocessing.Process(target=os.kill, args=(worker.pid, signal.SIGTERM))
    scheduler.start()
    scheduler.join()
    assert [next(batches).step for _ in range(20)] == list(range(1, 21))
    batches.close()
    assert not worker.is_alive()


@pytest.mark.slow
def test_a_worker_ends_when_its_parent_asks():  # as Python does on exit
    others = set(multiprocessing.active_children())
    batches = loader([photo()] * 4, 2, data={"workers": 1}).batches(0, 50)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("cores", "processes", "device", "workers"),
    [
        (2, 1, "cpu", 0),
        (2, 1, "cuda", 0),
        (32, 1, "cpu", 4),
        (64, 8, "cuda", 7),
        (64, 1, "cuda", 12),
    ],
)
def test_workers_are_started_only_where_cores_are_free(
    cores, processes, device, workers, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert automatic_workers(torch.device(device)) == workers


def test_a_workers_death_does_not_break_into_a_step():
    earlier, later = (run_jobs(lambda _: os.getpid(), range(9), 1, CPU) for _ in range(2))
    next(earlier)
    worker = next(later)
    earlier.close()
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)  # on which torch raises for a worker that it watches
    later.close()
    assert worker not in [child.pid for child in multiprocessing.active_children()]
