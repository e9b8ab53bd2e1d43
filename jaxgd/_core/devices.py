"""The host's CPU, and the accelerators beside it: GPUs and the like.

A public call makes the CPU its default device, so that its many small programs never wait for an accelerator.
Only the work on large data is sent there, by name.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import islice
from typing import TypeGuard

import jax
import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._core.jax_internals import is_traced


def is_accelerator(device: jax.Device) -> bool:
    """Say whether this device has a memory of its own. Tests replace this, to have a CPU device stand in for one."""
    return device.platform != "cpu"


def default() -> jax.Device:
    """Return the device that this thread's programs run on, unless their arguments are committed to another."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else _first_of(chosen)


@cache
def _first_of(platform: str | None) -> jax.Device:
    return jax.local_devices(backend=platform)[0]


@cache
def host() -> jax.Device:
    """Return the CPU; or the first device there is, if JAX_PLATFORMS has left the CPU out."""
    try:
        return _first_of("cpu")
    except RuntimeError:
        return _first_of(None)


def on_accelerator() -> bool:
    """Say whether the default device is an accelerator, and so whether a program is being traced for one."""
    return is_accelerator(default())


@contextmanager
def on_host() -> Iterator[jax.Device | None]:
    """Make the CPU this thread's default device. Yield the accelerator that was, if any."""
    accelerator = default() if on_accelerator() else None
    no_mesh = nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    with no_mesh, nullcontext() if accelerator is None else jax.default_device(host()):
        yield accelerator


def keeping_defaults[T](source: Callable[[], Iterable[T]]) -> Callable[[], Iterator[T]]:
    """Return a user's source of items, which runs on the present default device and mesh even within `on_host`."""
    device = jax.default_device.value
    mesh = jax.sharding.get_mesh()

    def run[R](function: Callable[[], R]) -> R:
        with jax.default_device(device), nullcontext() if mesh.empty else jax.set_mesh(mesh):
            return function()

    def items() -> Iterator[T]:
        iterator = run(lambda: iter(source()))
        while following := run(lambda: list(islice(iterator, 1))):
            yield following.pop()

    return items


def is_resident(array: object) -> TypeGuard[jax.Array]:
    """Say whether this is an array that NumPy could read only by a copy: on an accelerator, or on several devices."""
    if not isinstance(array, jax.Array) or is_traced(array):
        return False
    first, *others = array.devices()
    return bool(others) or is_accelerator(first)


def upload(tree: PyTree, device: jax.Device) -> PyTree:
    """Return the pytree with its arrays on the device."""
    # JAX ties each NumPy array to the precision that it first saw it in, so it is given views.
    views = jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)
    return jax.device_put(views, device)


def fetched[T](tree: T) -> T:
    """Return the pytree with each resident array on the host. Keys for random numbers stay JAX's arrays."""

    def fetch(leaf: object) -> object:
        if not is_resident(leaf):
            return leaf
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.device_put(leaf, host()) if is_key else np.asarray(leaf)

    return jax.tree.map(fetch, tree)


def free_bytes(device: jax.Device) -> float:
    """Return the memory that JAX may still take on a device; infinity if it reports none."""
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit", math.inf) - statistics.get("bytes_in_use", 0)
