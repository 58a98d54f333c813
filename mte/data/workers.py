"""Runs jobs in order, here or in worker processes that stay a few jobs ahead."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from mte.core.errors import UserError
from mte.data import cache
from mte.data.spawning import packed, unguarded_script_hidden, unsendable

Job = TypeVar("Job")
Result = TypeVar("Result")
_MOST_WORKERS = 12


def automatic_workers(device: torch.device) -> int:
    """None where they would only take cores from training."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cpu":
        return min(share // 8, _MOST_WORKERS)
    return min(share - 1, _MOST_WORKERS) if share > 2 else 0


def run_jobs(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int, device: torch.device
) -> Generator[Result, None, None]:
    """`work(job)` for each job, its tensors pinned if they are bound for a GPU."""
    loader = DataLoader(
        _Work(work),
        sampler=jobs,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # or starting would draw from the model's generator
    )
    with _running_workers(loader) if workers else nullcontext(loader) as results:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result


@contextmanager
def _running_workers(loader: DataLoader[Any]) -> Iterator[Iterable[Any]]:
    with unguarded_script_hidden():
        results: Any = iter(loader)
    # torch would raise a worker's death at any point of a step. It now shows at the next batch.
    torch._C._remove_worker_pids(id(results))
    results._worker_pids_set = False
    try:
        yield results
    except (RuntimeError, ConnectionError, FileNotFoundError, EOFError) as error:
        # The last three: a batch that it had sent, whose memory only it could hand over.
        died = not isinstance(error, RuntimeError) or "exited unexpectedly" in str(error)
        if not died or "worker process" in str(error):  # which a living one raised and sent
            raise
        raise UserError(
            "A worker that reads images was killed, as happens when memory runs out. Lower "
            "data.workers or data.cache_mb."
        ) from None
    finally:
        results._shutdown_workers()


class _Work(Dataset[Any]):
    def __init__(self, work: Any, caches: Mapping[str, Any] = {}) -> None:
        self.work, self.caches = work, caches
        cache.blocks.update(caches)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is unpacked at the first job, where a failure can be reported."""
        return _Work, (packed(self.work), dict(cache.blocks))

    def __getitem__(self, job: Any) -> Any:
        try:
            self.work = pickle.loads(self.work) if isinstance(self.work, bytes) else self.work
        except Exception as error:
            return unsendable(error)
        try:
            return self.work(job)
        except UserError as error:  # raised in a worker, it would arrive with a traceback
            return error


def _unchanged(result: Any) -> Any:
    return result


def _leave_signals_to_parent(worker: int) -> None:
    """Terminals and schedulers signal every process, and a run needs data until it has saved."""
    gc.freeze()  # a forked worker must not free a GPU's tensors that it has inherited
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        for number in (signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    # The two differ where a fork server starts the workers.
    starter, parent = os.getppid(), multiprocessing.parent_process()
    while os.getppid() == starter:
        received = signal.sigtimedwait({signal.SIGTERM}, 0.2)
        if received and parent and received.si_pid == parent.pid:
            break
    os._exit(0)
