"""The contract between objectives and solvers: a query goes in, an evaluation comes out."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxgd._core.backend import Array, Flag, Scalar, to_host
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.tiered import CALLS_IN_A_FIT, tiered


class Query(NamedTuple):
    """What a solver wants evaluated next."""

    params: Array
    number: Array | np.int32  # of evaluations before this one
    refresh: Flag  # the Hessian is worth computing again, even if that is expensive
    bandwidth: Scalar  # how far to smooth a loss with kinks

    @classmethod
    def first(cls, params: Array, bandwidth: Scalar = 0) -> "Query":
        return cls(params, np.int32(0), np.False_, params.dtype.type(0) + bandwidth)


class RowStatistics(NamedTuple):
    """What an objective that sums a loss over rows knows of them, once it has their curvatures."""

    dispersion: Scalar  # mean slope^2 / mean curvature: the mean squared residual, for least squares
    eta_rounding: Scalar  # the rounding error of a prediction
    curvature: Scalar  # the mean size of a row's
    smoothing_bias: Scalar = 0.0  # a duality gap, which bounds what smoothing costs
    gradient_drift: Scalar = 0.0  # the derivative of the gradient in the bandwidth


class Evaluation(NamedTuple):
    """The objective at one point."""

    value: Scalar  # with the nonsmooth penalty
    gradient: Array  # without it
    rounding: Scalar  # how much of the value may be rounding error
    hessian: Array | None = None  # if asked for: the matrix, or the diagonal alone of one that is too large
    # An objective may hand back an older Hessian, or one of some rows only. None means that it never does.
    is_fresh: Flag | None = None
    hessian_point: Array | None = None  # where such a Hessian was computed
    sample_fraction: Scalar = 1.0  # of the rows' weight that the Hessian is taken over
    quadrature_error: Scalar = 0.0  # of the value, beyond its rounding
    rows: RowStatistics | None = None
    noise: Scalar | None = None  # of the value, if an adaptive solver may have made it disagree with the gradient


class Traits(Protocol):
    """What is known of an objective without its data. A solver's compiled step takes this alone."""

    @property
    def penalty(self) -> Nonsmooth: ...

    @property
    def hessian_cost(self) -> Scalar:
        """In evaluations of the gradient."""

    @property
    def may_have_saddles(self) -> bool: ...

    @property
    def may_have_plateaus(self) -> bool:
        """Whether a long step may lower the value and still do harm, by landing where a parameter has no effect."""

    @property
    def strong_convexity(self) -> Array | None:
        """A diagonal matrix that the Hessian is known to exceed, as a ridge makes it; else None."""

    def tolerance_scale(self, params: Array, evaluation: Evaluation, hvp: Callable[[Array], Array]) -> Scalar:
        """Return the change in value that `tol` is relative to. `hvp` multiplies a vector by the Hessian."""


class Evaluable(Protocol):
    """Enough to run a solver on. Its evaluations may be estimates, as those of mini-batches are."""

    @property
    def traits(self) -> Traits: ...

    @property
    def compiled(self) -> bool:
        """Whether this is a pytree that compiled code can evaluate. If not, Python drives it."""

    def evaluate(self, query: Query, hessian: bool) -> Evaluation: ...

    @property
    def is_hot(self) -> bool:
        """Whether it is known to be evaluated often enough to repay compiling a loop."""
        return False

    @property
    def is_adaptive(self) -> bool:
        """Whether it may run a solver of its own, which can fail or take for ever at a wild point."""
        return False

    def hoisted(self) -> "Evaluable":
        """Return the same objective, with any work that its evaluations share done once, before a loop."""
        return self


class Objective(Evaluable, Protocol):
    """A function with exact values, gradients and Hessian-vector products."""

    def hvp(self, params: Array, direction: Array) -> Array:
        """Return the Hessian times a vector."""


def evaluate(objective: Evaluable, params: Array, hessian: bool = False, bandwidth: Scalar = 0) -> Evaluation:
    """Return one evaluation with a fresh Hessian, if any. Outside a JAX transformation, it holds NumPy's arrays."""
    return to_host(answer(objective, Query.first(params, bandwidth)._replace(refresh=np.True_), hessian))


def answer(objective: Evaluable, query: Query, hessian: bool) -> Evaluation:
    """Return the evaluation that a solver on the host has asked for."""
    if not objective.compiled:
        return objective.evaluate(query, hessian)
    try:
        return _of_pytree(objective, query, hessian=hessian)
    except (jax.errors.JaxRuntimeError, ValueError):  # a callback's error may come as either
        if not objective.is_adaptive or query.number == 0:
            raise
    # An ODE solver has given up at a trial point. That is a step to reject, as one to where the value is NaN is.
    shapes = _traced.eval_shape(objective, query, hessian=hessian)
    return jax.tree.map(lambda each: np.full(each.shape, np.nan, each.dtype)[()], shapes)


def _evaluation(objective: Evaluable, query: Query, hessian: bool) -> Evaluation:
    return objective.evaluate(query, hessian)


_of_pytree = tiered(_evaluation, calls=CALLS_IN_A_FIT, static=("hessian",))
_traced = jax.jit(_evaluation, static_argnames="hessian")  # for the shapes alone
