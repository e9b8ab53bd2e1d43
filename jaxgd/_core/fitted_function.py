"""A user's curve or mean as it was when its parameters were fitted.

A Python function reads its globals and closed-over variables when it is called. If one has changed
since the fit, as a loop variable does, the fitted parameters belong to another function.
"""

from collections.abc import Callable

import jax

from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.jit import double_precision
from jaxgd._core.traced import Traced
from jaxgd._core.tracing import trace_any


class FittedFunction:
    """A callable that runs the fit's own trace where the shapes allow; otherwise the function, if it is unchanged."""

    def __init__(self, name: str, function: Callable[..., Array], args: tuple, traced: Traced) -> None:
        """`traced` is the trace of `function(*args)`, in float64. No values of `args` are kept."""
        self._name = name
        self._function = function
        self._shapes = _shapes(args)
        self._traced: Traced | None = traced.copied()
        self._digests: dict[str, str] = {}  # after pickling; by JAX's version, since each traces in its own way

    def __call__(self, *args: PyTree) -> Array:
        return self.traced_at(*args)(*args)

    def traced_at(self, *args: PyTree) -> Traced:
        """Return a trace for arguments of these shapes."""
        if self._traced is not None and _shapes(args) == self._shapes:
            return self._traced
        self._require_unchanged()
        return trace_any(self._name, self._function, *args)

    def _digest(self) -> str | None:
        """Return the digest of the fit's trace; None if it was pickled under another version of JAX."""
        return self._digests.get(jax.__version__) if self._traced is None else self._traced.digest()

    def _require_unchanged(self) -> None:
        with double_precision():
            now = trace_any(self._name, self._function, *self._shapes).digest()
        if self._digest() not in (None, now):
            raise InputError(
                f"{self._name} reads a value that has changed since the fit, such as a loop variable or a global. "
                "Restore the value; or bind it, as in lambda p, x, power=power: ..., and fit again"
            )

    def __getstate__(self) -> dict[str, object]:
        """Return the state with a digest in place of the trace, which cannot be pickled."""
        digests = self._digests if self._traced is None else {jax.__version__: self._traced.digest()}
        return vars(self) | {"_traced": None, "_digests": digests}


def _shapes(args: tuple) -> tuple:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), args)
