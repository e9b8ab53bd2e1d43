"""`jax.jit`, with a bound on how many programs are kept. Each takes megabytes, and JAX would keep thousands."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

MOST_PROGRAMS = 80  # of one function


class _FullError(Exception):
    """A new program is needed, and there is no room for it."""


def jit(function: Callable[..., Any], **options: Any) -> Any:
    kept = 0

    @wraps(function)
    def counted(*args: Any, **named: Any) -> Any:  # this runs only to trace a new program
        nonlocal kept
        if (kept := (kept + 1) % (MOST_PROGRAMS + 1)) == 0:
            raise _FullError
        return function(*args, **named)

    compiled: Any = jax.jit(counted, **options)

    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        try:
            return compiled(*args, **named)
        except _FullError:
            compiled.clear_cache()
        return compiled(*args, **named)

    return call
