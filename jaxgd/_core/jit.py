"""`jax.jit` with options for the CPU and a bounded cache, and the JAX settings that a fit runs under."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps

import jax

from jaxgd._core import devices, xla_cpu
from jaxgd._core.backend import PyTree
from jaxgd._core.jax_internals import inside_transformation

MOST_PROGRAMS = 80  # of one function; each takes megabytes


class _CacheFullError(Exception):
    """A new program is needed, and there is no room for it."""


def jit[**P, T](function: Callable[P, T], elementwise: bool = False, **settings: PyTree) -> Callable[P, T]:
    """Compile `function`. `elementwise` says that it has no matrix product; the `settings` are JAX's."""
    traces = 0
    options = xla_cpu.OPTIONS | (xla_cpu.ELEMENTWISE_OPTIONS if elementwise else {})

    @wraps(function)
    def counted(*args: P.args, **named: P.kwargs) -> T:  # this runs only to trace a new program
        nonlocal traces
        traces = (traces + 1) % (MOST_PROGRAMS + 1)
        if traces == 0:
            raise _CacheFullError
        return function(*args, **named)

    @cache
    def compiled(tuned: bool) -> jax.stages.Wrapped:
        chosen = options if tuned else None
        return jax.jit(counted, compiler_options=chosen, **settings)

    @wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        try:
            is_whole_cpu_program = not inside_transformation() and not devices.on_accelerator()
            return compiled(is_whole_cpu_program)(*args, **named)
        except _CacheFullError:
            for tuned in (False, True):
                compiled(tuned).clear_cache()  # type: ignore[attr-defined]
        except jax.errors.JaxRuntimeError as error:
            if not any(name in str(error) for name in options):
                raise
            options.clear()  # XLA promises to keep none of its options
            compiled.cache_clear()
        return call(*args, **named)

    return call


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Broadcast and promote as NumPy does, on this thread, even if the user has made JAX strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextmanager
def double_precision() -> Iterator[None]:
    """Work in float64 with `standard_promotion`, on this thread alone."""
    with jax.enable_x64(True), standard_promotion():
        yield
