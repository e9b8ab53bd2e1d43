"""Where work runs: on which device, and on how many of a CPU's cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax


def in_parallel(work: Callable[[Any], Any], items: Sequence) -> list:
    """`work` on each item, a thread to a core, in float64. XLA would run such small programs on one core."""
    device, lanes = jax.default_device.value, min(cores(), len(items))

    def run(lane: int) -> list:
        with jax.enable_x64(True), jax.default_device(device):  # these settings are per thread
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
