"""Work on several of a CPU's cores."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, ClassVar, Protocol

import jax
import numpy as np

from jaxgd._core.devices import on_accelerator
from jaxgd._core.jit import double_precision

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController


_WORKER_NAME = "jaxgd-worker"


def in_parallel[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `work` of each item, run in float64 with a thread to a core.

    Left to itself, XLA would run such small programs on one core.
    """
    if len(items) == 1 and jax.enable_x64.value:
        return [work(items[0])]
    # The pool must not wait for itself.
    inside_pool = threading.current_thread().name.startswith(_WORKER_NAME)
    n_workers = 1 if inside_pool else min(cores(), len(items))

    def take_turns(worker: int) -> list[R]:
        return [work(item) for item in items[worker::n_workers]]

    run = _with_these_settings(take_turns)
    pending = [_pool(os.getpid()).submit(run, worker) for worker in range(1, n_workers)]
    by_worker = [run(0), *(future.result() for future in pending)]  # this thread is worker 0
    return [by_worker[index % n_workers][index // n_workers] for index in range(len(items))]


def map_batches[T, R](work: Callable[[T], R], batches: Sequence[T]) -> list[R]:
    """Return `work` of each batch: side by side on a CPU, and in turn on an accelerator, which has room for one."""
    return list(map(work, batches)) if on_accelerator() else in_parallel(work, batches)


def worker_share(n_items: int, worker: int, n_workers: int) -> slice:
    """Return one worker's run of consecutive items, when all have nearly as many."""
    return slice(worker * n_items // n_workers, (worker + 1) * n_items // n_workers)


def prefetch[T, R](work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `work` of each item in turn, run in another thread while this one reads the next.

    The reading stays here because a user's source may belong to its thread, as a database connection does.
    """
    run = _with_these_settings(work)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(1, thread_name_prefix="jaxgd-prefetch") as worker:
        for item in items:
            pending.append(worker.submit(run, item))
            if len(pending) > 1:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _with_these_settings[T, R](work: Callable[[T], R]) -> Callable[[T], R]:
    """Return `work` with float64 and this thread's device and NumPy error handling, all of which are per thread."""
    device = jax.default_device.value
    errors = np.geterr()

    def run(item: T) -> R:
        with double_precision(), jax.default_device(device), np.errstate(**errors):
            return work(item)

    return run


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of the process with this id. A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(cores(), thread_name_prefix=_WORKER_NAME)


class _Restorable(Protocol):
    def restore_original_limits(self) -> None: ...


class _BlasLimit:
    """The limit on BLAS's threads, with a count of its users. It belongs to the process, so the last one lifts it."""

    lock = threading.Lock()
    users = 0
    limit: ClassVar[_Restorable]  # set by the first user


@contextmanager
def one_blas_thread(with_scipy: bool = False) -> Iterator[None]:
    """Keep BLAS to one thread. `with_scipy` says that SciPy's, which is another library, will be used too.

    Its idle threads spin for some 20 ms after each product, on the cores that a pass over the rows needs.
    """
    if with_scipy:
        import scipy.linalg  # noqa: F401  (it must be loaded to be limited)
    with _BlasLimit.lock:
        if _BlasLimit.users == 0:
            _BlasLimit.limit = _blas("scipy.linalg" in sys.modules).limit(limits=1)
        _BlasLimit.users += 1
    try:
        yield
    finally:
        with _BlasLimit.lock:
            _BlasLimit.users -= 1
            if _BlasLimit.users == 0:
                _BlasLimit.limit.restore_original_limits()


@cache
def _blas(with_scipy: bool) -> "ThreadpoolController":
    """Return the BLAS libraries that are loaded. Looking takes milliseconds, so it is done again only for SciPy's."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
