"""Where work runs: on which device, and on how many of a CPU's cores."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np


def in_parallel(work: Callable[[Any], Any], items: Sequence) -> list:
    """`work` on each item, a thread to a core, in float64. XLA would run such small programs on one core."""
    if len(items) == 1 and jax.enable_x64.value:
        return [work(items[0])]
    device, lanes, errors = jax.default_device.value, min(cores(), len(items)), np.geterr()
    if threading.current_thread().name.startswith("jaxgd"):  # the pool must not wait for itself
        lanes = 1

    def run(lane: int) -> list:
        with jax.enable_x64(True), jax.default_device(device), np.errstate(**errors):  # these settings are per thread
            return [work(item) for item in items[lane::lanes]]

    pending = [_pool(os.getpid()).submit(run, lane) for lane in range(1, lanes)]
    done = [run(0), *(future.result() for future in pending)]
    return [done[index % lanes][index // lanes] for index in range(len(items))]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(cores(), thread_name_prefix="jaxgd")


def on_accelerator(array: Any) -> bool:
    """Whether work on this array belongs on a GPU or the like."""
    if isinstance(array, jax.Array):
        return next(iter(array.devices())).platform != "cpu"
    default = jax.default_device.value or jax.default_backend()
    return getattr(default, "platform", default) != "cpu"


class _OneBlasThread:
    """BLAS's idle threads spin for some 20 ms after each product, on the cores that a pass over the rows needs.

    The setting belongs to the process, so the last fit to end restores it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._limit = self._limit if self._users else _blas().limit(limits=1)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


one_blas_thread = _OneBlasThread()
