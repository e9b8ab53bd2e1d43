"""What every solver provides, and what it reports."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, Flag, PyTree, Scalar, select
from jaxgd._core.protocols import Evaluation, Query, Traits
from jaxgd._core.result import Status


class SolverState(NamedTuple):
    """Where a solver stands between two evaluations."""

    query: Query  # the next point to evaluate
    params: Array  # the current iterate
    value: Scalar
    optimality: Scalar
    status: Array  # a `Status`
    memory: PyTree  # the solver's own; nothing else reads it

    @classmethod
    def first(cls, params: Array, memory: PyTree, bandwidth: Scalar = 0) -> "SolverState":
        """Return the state that asks for `params` to be evaluated."""
        unknown = params.dtype.type(np.inf)
        running = np.array(Status.RUNNING, np.int32)
        return cls(Query.first(params, bandwidth), params, unknown, unknown, running, memory)

    def accept(self, evaluation: Evaluation, gradient: Array, following: Array, memory: PyTree) -> "SolverState":
        """Return the next state of a solver with no line search, which asks for `following` to be evaluated.

        The point just evaluated becomes the iterate, unless its value or `gradient` is not finite.
        """
        size = norm(gradient)
        finite = jnp.isfinite(evaluation.value + size)
        failure = jnp.where(self.query.number == 0, Status.BAD_START, Status.DIVERGED)
        status = jnp.where(finite, Status.RUNNING, failure).astype(np.int32)
        reached = (self.query.params, evaluation.value, size)
        params, value, optimality = select(finite, reached, (self.params, self.value, self.optimality))
        return SolverState(self.query._replace(params=following), params, value, optimality, status, memory)


class Diagnostics(NamedTuple):
    """What the quadratic model at the last iterate shows. The verdict reads this, and no solver's memory."""

    gap: Scalar  # the decrease that the model predicts: half the squared Newton decrement
    tolerance_scale: Scalar
    rounding: Scalar  # of the value
    step: Array  # to the next iterate
    diagonal: Array  # of the Hessian
    peak: Array  # the largest that each entry of the diagonal has been
    pivots: Array  # see `tolerances`; the diagonal itself, if the Hessian was not factorised
    rate: Scalar = 0.0  # the last gap over the one before
    is_damped: Flag = np.False_  # the trust region cut the step short
    saw_negative_curvature: Flag = np.False_
    hessian_distance: Scalar = 0.0  # how far each parameter has moved since the Hessian was computed
    bandwidth: Scalar = 0.0  # of the smoothing, if any

    @classmethod
    def unknown(cls, n_params: int) -> "Diagnostics":
        """Return those of a run that has measured nothing."""
        zero = np.zeros(n_params)
        return cls(np.inf, 0.0, 0.0, zero, zero, zero, zero)

    def has_pivot_above(self, share: float) -> Array:
        """Mark the parameters that have this share of their peak curvature to themselves."""
        return (self.pivots > share * self.peak) & (self.peak > 0)


class Task(NamedTuple):
    """What a step may use besides the evaluation."""

    traits: Traits
    threshold: Scalar  # the loop stops when `optimality` is at most this
    value_at: Callable[[Array], Scalar] | None = None  # only for an objective that is compiled
    hvp: Callable[[Array, Array], Array] | None = None  # of a point and a direction; only for a step on the host


class Solver:
    """The base class of optimisation methods. A subclass under `@jaxgd.pytree` gives `init` and `step`.

    `step` takes the evaluation of `state.query` and names the next point, line search included. So the
    objective appears once in a compiled loop, and Python can drive the same step when the objective is
    not compiled. Both methods are pure, and a solver's numbers are passed as data, not compiled in.
    """

    # Such a solver has `diagnostics`, and its `optimality` is the relative gap. For others it is the gradient's norm.
    uses_hessian: ClassVar[bool] = False
    last_step_is_safe: ClassVar[bool] = False  # once converged, its next point is better still
    runs_on_host: ClassVar[bool] = False  # its step is written for `backend.namespace`, so NumPy can run it
    chunk: ClassVar[int] = 64  # steps per compiled call, at most
    default_steps: ClassVar[int] = 100_000

    @property
    def name(self) -> str:
        """What `result.method` calls it."""
        return type(self).__name__

    def init(self, params: Array) -> SolverState:
        """Return the first state, from `SolverState.first`."""
        raise NotImplementedError

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        """Return the next state, given the evaluation of `state.query.params`."""
        raise NotImplementedError

    def diagnostics(self, state: SolverState) -> Diagnostics:
        raise NotImplementedError

    @property
    def rescalable(self) -> bool:
        """Whether `fit` may centre and scale the columns. A given learning rate fixes the coordinates."""
        return True

    def restart(self, state: SolverState, params: Array) -> SolverState:
        """Return a fresh start that keeps the count of steps."""
        fresh = self.init(params)
        return fresh._replace(query=fresh.query._replace(number=state.query.number))

    def repreconditioned(self, state: SolverState, estimate: Callable[[], Array]) -> SolverState:
        """Return the state to go on from after slow progress. `estimate` gives the inverse Hessian's diagonal."""
        return state

    def preconditioner(self, state: SolverState) -> Scalar:
        """Return what the solver has learnt of the inverse Hessian's diagonal."""
        return 1.0


def norm(vector: Array) -> Array:
    """Return the Euclidean norm, in compiled code."""
    return jnp.sqrt(jnp.sum(vector * vector))
