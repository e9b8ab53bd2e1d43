"""Newton's method for a loss with kinks, by continuation: solve it smoothed, then narrow the smoothing.

The loss is averaged over eta +- bandwidth, which is convolution with a uniform kernel. Each
narrowing is a predictor-corrector step along the path of smoothed optima.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array, Scalar, cond, namespace, safe_divide
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status, has_failed
from jaxgd._solvers.base import Diagnostics, Solver, SolverState, Task
from jaxgd._solvers.newton import Newton, NewtonMemory
from jaxgd._solvers.subproblem import Region, solve_subproblem

_NARROWING = 0.3  # of the bandwidth at each stage; most rows near a kink then stay near it
_STAGE_ACCURACY = 0.03  # the gap to reach at each bandwidth, as a share of the bias that it causes
_LAST_STAGE_SHARE = 0.25  # of `tol` that the smoothed gap may take, leaving the rest to the bias
# The tolerance scale is an estimate, and a penalty may allow the smoothed loss far more than the loss itself.
_SAFETY = 2
_SAFETY_WITH_PENALTY = 200
_FINEST = 16  # the least bandwidth, in rounding errors of eta


class _Memory(NamedTuple):
    newton: NewtonMemory
    tolerance_scale: Scalar
    bias: Scalar
    gradient_drift: Array


@pytree
class Smoothing(Solver):
    """Its optimality bounds the gap of the loss itself: that of the smoothed loss, plus the bias."""

    bandwidth: Scalar
    tolerance_scale: Scalar = np.float64(0)  # what an earlier, wider run has learnt of it
    uses_hessian: ClassVar[bool] = True
    runs_on_host: ClassVar[bool] = True
    chunk: ClassVar[int] = 32
    default_steps: ClassVar[int] = 10_000

    @property
    def name(self) -> str:
        return "smoothed Newton"

    def init(self, params: Array) -> SolverState:
        zero = params.dtype.type(0)
        drift = np.zeros(params.shape, params.dtype)
        memory = _Memory(Newton().init(params).memory, zero + self.tolerance_scale, zero, drift)
        return SolverState.first(params, memory, self.bandwidth)

    def diagnostics(self, state: SolverState) -> Diagnostics:
        found = Newton().diagnostics(state._replace(memory=state.memory.newton))
        return found._replace(tolerance_scale=state.memory.tolerance_scale)

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        xp = namespace(evaluation.gradient)
        assert evaluation.rows is not None
        before: _Memory = state.memory
        bandwidth = state.query.bandwidth
        inner = Newton().step(state._replace(memory=before.newton), evaluation, task)
        newton: NewtonMemory = inner.memory
        found = newton.scalars
        accepted = found.rejections == 0
        bias = xp.where(accepted, evaluation.rows.smoothing_bias, before.bias)
        drift = xp.where(accepted, evaluation.rows.gradient_drift, before.gradient_drift)

        safety = _SAFETY_WITH_PENALTY if task.traits.penalty.terms else _SAFETY
        last_gap = _LAST_STAGE_SHARE * task.threshold * before.tolerance_scale / safety
        has_stopped = (inner.status == Status.CONVERGED) | (inner.status == Status.STALLED)
        stage_is_solved = has_stopped | (found.gap <= xp.maximum(_STAGE_ACCURACY * bias, last_gap))
        # Narrow smoothing has vast curvature, which says nothing of the loss's scale; wide does.
        scale = xp.maximum(before.tolerance_scale, xp.where(stage_is_solved, found.tolerance_scale, 0))
        optimality = safe_divide(safety * (found.gap + bias), xp.where(scale > 0, scale, found.tolerance_scale))
        is_finest = bandwidth * _NARROWING < _FINEST * evaluation.rows.eta_rounding
        at_limit = is_finest & stage_is_solved & (found.gap <= xp.maximum(bias, found.rounding))
        status = xp.where(at_limit, Status.CONVERGED, inner.status).astype(np.int32)
        memory = _Memory(newton, scale, bias, drift)
        result = inner._replace(optimality=optimality, status=status, memory=memory)

        def narrowed() -> SolverState:
            # The optimum moves in a straight line while the same rows sit on their kinks.
            gradient = newton.gradient + drift * bandwidth * (_NARROWING - 1)
            region = Region(newton.metric, found.radius)
            predicted = solve_subproblem(
                inner.params, gradient, newton.hessian, newton.metric, region, task.traits.penalty, found.rounding
            )
            return result._replace(
                query=inner.query._replace(params=predicted.target, bandwidth=bandwidth * _NARROWING),
                status=np.array(Status.RUNNING, np.int32),
                memory=memory._replace(newton=newton.restarted()),
            )

        narrow = stage_is_solved & ~is_finest & (optimality > task.threshold) & ~has_failed(inner.status)
        return cond(narrow, narrowed, lambda: result)
