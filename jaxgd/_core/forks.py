"""JAX's threads do not survive a fork, so a child that calls on them would wait for ever."""

import os
import sys

from jaxgd._core.errors import JaxgdError

_forked_from_running_jax = False


def _note_fork() -> None:
    global _forked_from_running_jax
    if "jax" in sys.modules:
        from jaxgd._core.jax_internals import has_started

        _forked_from_running_jax = has_started()


def watch_for_forks() -> None:
    """Have each forked child note whether JAX was running in its parent."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)


def require_working_jax() -> None:
    """Raise in a process where JAX would hang."""
    if _forked_from_running_jax:
        raise JaxgdError(
            "this process was forked from one that had already used JAX, which does not work after a fork. "
            'Start workers with spawn, as in multiprocessing.get_context("spawn")'
        )
