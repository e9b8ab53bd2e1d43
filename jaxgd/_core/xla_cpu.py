"""Tuning for habits of XLA on a CPU. None is a promise of XLA's, and each affects speed alone.

Time them again with a new JAX. If one is gone, the code here falls back to the plain form.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np
from jax import lax

from jaxgd._core.backend import Array, Flag
from jaxgd._core.devices import on_accelerator

# XLA runs a sequence of over eight steps through a scheduler, at 0.7 microseconds a turn, unless all its arrays
# are within this size. A loop over a few rows at a time, the "tight loop", stays clear of that.
SMALL_BYTES = 512
TIGHT_ROWS = SMALL_BYTES // np.dtype(np.float64).itemsize
TIGHT_WIDTH = 200  # the widest X that gains from a tight loop: 1.1x at 50 columns and 1.2x at 7
OPTIONS: dict[str, object] = {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 bits, even where the CPU has more
# That fusion library is slow to sum over a row's few outputs.
ELEMENTWISE_OPTIONS: dict[str, object] = {"xla_cpu_experimental_ynn_fusion_type": ""}


def on_this_thread(array: Array, never: Flag) -> Array:
    """Return `array`, in a program that then runs on its caller's thread. `never` is a traced value that is false.

    XLA hands a program to another thread unless it may call back into Python. Waking that thread takes 40
    microseconds, which is three times as long as the loss of a few hundred rows.
    """
    if on_accelerator():
        return array
    zero = np.zeros((), array.dtype)
    return array + lax.cond(never, lambda: jax.pure_callback(zero.copy, zero), lambda: zero)


def no_inline[**P, T](function: Callable[P, T], *args: P.args, **named: P.kwargs) -> T:
    """Call `function` in traced code as one step of the program around it, so that a tight loop has few steps."""
    if on_accelerator():
        return function(*args, **named)

    def fused(*args: P.args, **named: P.kwargs) -> T:
        with _inlining("true"):  # or the calls within would not fuse
            return function(*args, **named)

    with _inlining("false"):
        return jax.jit(fused)(*args, **named)


def _inlining(allowed: str) -> AbstractContextManager:
    try:
        from jax.experimental.xla_metadata import set_xla_metadata
    except ImportError:
        return nullcontext()
    return set_xla_metadata(inlineable=allowed)
