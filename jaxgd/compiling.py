"""`jax.jit`, tuned for the CPU, and with a bound on how many programs are kept: each takes megabytes."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state

MOST_PROGRAMS = 80  # of one function
SMALL_BYTES = 512
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 bits, even where the CPU has more
_ELEMENTWISE = {"xla_cpu_experimental_ynn_fusion_type": ""}  # that library is slow to sum over a row's few outputs

with jax.core.eval_context():
    _OUTSIDE = get_opaque_trace_state()


def inside_transformation() -> bool:
    return get_opaque_trace_state() != _OUTSIDE


class _FullError(Exception):
    """A new program is needed, and there is no room for it."""


def jit(function: Callable[..., Any], elementwise: bool = False, **options: Any) -> Any:
    kept, tuning = 0, _CPU_OPTIONS | (_ELEMENTWISE if elementwise else {})

    @wraps(function)
    def counted(*args: Any, **named: Any) -> Any:  # this runs only to trace a new program
        nonlocal kept
        if (kept := (kept + 1) % (MOST_PROGRAMS + 1)) == 0:
            raise _FullError
        return function(*args, **named)

    @cache
    def compiled(nested: bool) -> Any:
        tuned = not nested and jax.default_backend() == "cpu"  # only a whole program takes options
        return jax.jit(counted, compiler_options=tuning if tuned else None, **options)

    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        try:
            return compiled(inside_transformation())(*args, **named)
        except _FullError:
            for nested in (False, True):
                compiled(nested).clear_cache()
        except jax.errors.JaxRuntimeError as error:
            if not any(name in str(error) for name in tuning):  # XLA promises to keep none of its options
                raise
            tuning.clear()
            compiled.cache_clear()
        return call(*args, **named)

    return call


def on_this_thread(array: Any, never: Any) -> Any:
    """`array`, in a program that then runs on its caller's thread. `never` is a traced value that is false.

    XLA hands a program to another thread unless it may call back into Python. Waking that thread takes 40
    microseconds, which is three times as long as the loss of a few hundred rows.
    """
    if jax.default_backend() != "cpu" or jax.__version_info__ < (0, 11):  # whose disk cache refuses such programs
        return array
    zero = np.zeros((), array.dtype)
    return array + lax.cond(never, lambda: jax.pure_callback(zero.copy, zero), lambda: zero)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` in traced code, as one step of the program around it.

    On a CPU, XLA runs a sequence of over eight steps through a scheduler that takes 0.7 microseconds, unless all its
    arrays are within SMALL_BYTES. A loop over a few rows at a time must stay clear of that.
    """
    if jax.default_backend() != "cpu":
        return function(*args)

    def inner(*args: Any) -> Any:
        with set_xla_metadata(inlineable="true"):  # or the calls within would not fuse
            return function(*args)

    with set_xla_metadata(inlineable="false"):
        return jax.jit(inner)(*args)
