"""Where work runs: on which device, and on how many of a CPU's cores."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxgd._core.jit import double_precision


def in_parallel(work: Callable[[Any], Any], items: Sequence) -> list:
    """`work` on each item, a thread to a core, in float64. XLA would run such small programs on one core."""
    if len(items) == 1 and jax.enable_x64.value:
        return [work(items[0])]
    # The pool must not wait for itself.
    lanes = 1 if threading.current_thread().name.startswith("jaxgd-lane") else min(cores(), len(items))
    run = _with_these_settings(lambda lane: [work(item) for item in items[lane::lanes]])
    pending = [_pool(os.getpid()).submit(run, lane) for lane in range(1, lanes)]
    done = [run(0), *(future.result() for future in pending)]
    return [done[index % lanes][index // lanes] for index in range(len(items))]


def prefetch(work: Callable[[Any], Any], items: Iterable) -> Iterator:
    """`work` on each item in turn, in another thread, while this one reads the next.

    The reading stays here because a user's source may belong to its thread, as a database connection does.
    """
    run, pending = _with_these_settings(work), deque[Future]()
    with ThreadPoolExecutor(1, thread_name_prefix="jaxgd-behind") as worker:
        for item in items:
            pending.append(worker.submit(run, item))
            if len(pending) > 1:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _with_these_settings(work: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """JAX's and NumPy's settings are per thread."""
    device, errors = jax.default_device.value, np.geterr()

    def run(item: Any) -> Any:
        with double_precision(), jax.default_device(device), np.errstate(**errors):
            return work(item)

    return run


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(cores(), thread_name_prefix="jaxgd-lane")


def on_accelerator(array: Any) -> bool:
    """Whether work on this array belongs on a GPU or the like."""
    if isinstance(array, jax.Array):
        return next(iter(array.devices())).platform != "cpu"
    default = jax.default_device.value or jax.default_backend()
    return getattr(default, "platform", default) != "cpu"


class _BlasLimit:
    """The setting belongs to the process, so the last fit to end restores it."""

    lock, users = threading.Lock(), 0
    limit: Any = None


@contextmanager
def one_blas_thread(with_scipy: bool = False) -> Iterator[None]:
    """BLAS's idle threads spin for some 20 ms after each product, on the cores that a pass over the rows needs."""
    if with_scipy:
        import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)
    with _BlasLimit.lock:
        if not _BlasLimit.users:
            _BlasLimit.limit = _blas("scipy.linalg" in sys.modules).limit(limits=1)
        _BlasLimit.users += 1
    try:
        yield
    finally:
        with _BlasLimit.lock:
            _BlasLimit.users -= 1
            if not _BlasLimit.users:
                _BlasLimit.limit.restore_original_limits()


@cache
def _blas(with_scipy: bool) -> Any:
    """The libraries that are loaded. Looking for them takes milliseconds."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
