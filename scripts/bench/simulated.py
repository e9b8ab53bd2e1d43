"""CPU devices that stand in for a GPU, so that the code for one runs anywhere. Call `add_devices` before using JAX."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax

from jaxgd._core import devices
from jaxgd._core import jit as compiling
from jaxgd._design import device_rows, placement
from jaxgd._fitting import cost_model

LISTENERS: list[Callable[[Any, tuple, dict], None]] = []  # each takes a compiled function and its arguments


def add_devices() -> None:
    """The last is to be the host. JAX's default device is then an accelerator, as it is beside a real one."""
    jax.config.update("jax_num_cpu_devices", 3)


def host() -> jax.Device:
    return jax.devices("cpu")[-1]


@contextmanager
def accelerator() -> Iterator[None]:
    """Treat the other CPU devices as accelerators, unless there is a real one."""
    if jax.default_backend() != "cpu":
        yield
        return
    with mock.patch.multiple(devices, host=host, is_accelerator=lambda device: device != host()):
        yield


@contextmanager
def small_thresholds() -> Iterator[None]:
    """Have data of 150,000 cells go the way of large data: to the accelerator, and there in several blocks."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(placement, RESIDENT_CELLS=150_000, UPLOADED_CELLS=150_000))
        stack.enter_context(mock.patch.object(device_rows, "MOST_CELLS", 1 << 17))
        stack.enter_context(
            mock.patch.multiple(cost_model, ACCELERATED_FUNCTION_CELLS=5000, UPLOADED_POINTS=150_000, _WORTH_SAMPLING=0)
        )
        yield


class _Watched:
    """One of jaxgd's compiled functions, which tells the listeners of each call that runs on an accelerator."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def __call__(self, *args: Any, **named: Any) -> Any:
        result = self._compiled(*args, **named)
        if LISTENERS and any(map(devices.is_resident, jax.tree.leaves(result))):
            for listener in LISTENERS:
                listener(self._compiled, args, named)
        return result


def watch_programs() -> None:
    """Report the calls of jaxgd's programs to `LISTENERS`. Call this before the first fit."""
    compiling.jax = SimpleNamespace(**vars(jax) | {"jit": lambda *args, **named: _Watched(jax.jit(*args, **named))})


def lower_for_cuda() -> set[str]:
    """From now on, lower each program for CUDA too. Return a set that gains an entry for each."""
    lowered: set[str] = set()

    def lower(compiled: Any, args: tuple, named: dict) -> None:
        key = repr((compiled, jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), (args, named))))
        if key not in lowered:
            lowered.add(key)
            compiled.trace(*args, **named).lower(lowering_platforms=("cuda",))

    LISTENERS.append(lower)
    return lowered
