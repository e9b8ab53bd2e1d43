"""The truncated Newton method, for a Hessian that is too large to form.

Each step solves H s = -g by conjugate gradients, preconditioned by the diagonal of H, and then
backtracks along s (Nocedal and Wright, Numerical Optimization, algorithm 7.1). With a nonsmooth
penalty, the system is that of the free parameters, and the step is projected on their face.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array, Flag, Scalar, absolute
from jaxgd._core.protocols import Evaluation
from jaxgd._solvers.base import Diagnostics, Solver, SolverState, Task
from jaxgd._solvers.convergence import Progress, at_rounding_limit, relative_gap
from jaxgd._solvers.hessian import Iterate, conjugate_gradients
from jaxgd._solvers.line_search import Trial, armijo, status_after

_LOOSEST_FORCING = 1e-2  # of the squared residual; it falls with the gap, which makes convergence superlinear
_TIGHTEST_FORCING = 1e-6
_LONGEST_GROWTH = 4  # of a step over the last, if that had to be shortened
MOST_PRODUCTS = 20_000  # with the Hessian, in one run; as many as the gradients that L-BFGS may take


class _Memory(NamedTuple):
    gradient: Array
    direction: Array
    length: Scalar  # of the step being tried, as a multiple of the direction
    rejections: int
    progress: Progress
    diagnostics: Diagnostics
    products: int = 0


@pytree
class NewtonCG(Solver):
    """It runs on the host, on an objective whose evaluations hold the Hessian's diagonal."""

    most_products: int = MOST_PRODUCTS
    uses_hessian: ClassVar[bool] = True
    last_step_is_safe: ClassVar[bool] = True
    runs_on_host: ClassVar[bool] = True
    default_steps: ClassVar[int] = 2000

    @property
    def name(self) -> str:
        return "Newton-CG"

    def init(self, params: Array) -> SolverState:
        zero = np.zeros(params.shape)
        unknown = Diagnostics.unknown(len(params))
        return SolverState.first(params, _Memory(zero, zero, 1.0, 0, Progress(np.inf, 0), unknown))

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        memory: _Memory = state.memory
        penalty = task.traits.penalty
        trial = armijo(state, memory.gradient, evaluation, penalty, np.isinf(float(state.value)))
        x = trial.params
        subgradient = penalty.subgradient(x, trial.gradient)
        if trial.accepted:
            memory, optimality = _new_direction(memory, trial, evaluation, subgradient, task)
        else:
            memory = memory._replace(length=memory.length * trial.backtrack, rejections=memory.rejections + 1)
            optimality = state.optimality
        following = penalty.move(x, memory.length * memory.direction, subgradient)

        found = memory.diagnostics._replace(step=following - x, is_damped=np.bool_(memory.length < 1))
        allowed = task.threshold * found.tolerance_scale
        progress = memory.progress.after(found.gap, trial.confirmed & (found.gap > allowed))
        rejections = memory.rejections if memory.products <= self.most_products else np.inf
        status = status_after(trial, evaluation, following, rejections)
        status = at_rounding_limit(status, found.gap <= np.maximum(found.rounding, allowed), progress.is_idle)
        memory = memory._replace(progress=progress, diagnostics=found)
        return SolverState(state.query._replace(params=following), x, trial.value, optimality, status, memory)

    def diagnostics(self, state: SolverState) -> Diagnostics:
        return state.memory.diagnostics


def _new_direction(
    memory: _Memory, trial: Trial, evaluation: Evaluation, subgradient: Array, task: Task
) -> tuple[_Memory, Scalar]:
    """Return the memory with Newton's direction at the accepted point, and the relative gap there."""
    hvp = task.hvp
    assert hvp is not None and evaluation.hessian is not None
    x = trial.params
    last = memory.diagnostics
    diagonal = np.nan_to_num(absolute(evaluation.hessian), posinf=0)
    peak = np.maximum(last.peak, diagonal)
    metric = np.maximum(diagonal, tolerances.SMALLEST_EIGENVALUE**2 * np.where(peak > 0, peak, 1))
    free = task.traits.penalty.free(x, subgradient)
    scale = task.traits.tolerance_scale(x, evaluation, lambda vector: hvp(x, vector))
    allowed = np.maximum(task.threshold * scale, tolerances.rounding(x) * evaluation.rounding)
    initial_size = (subgradient**2 / metric).sum()
    forcing = np.clip(initial_size / scale, _TIGHTEST_FORCING, _LOOSEST_FORCING)

    def matvec(vector: Array) -> Array:
        return np.where(free, hvp(x, vector), 0) + tolerances.SMALLEST_EIGENVALUE * metric * vector

    def proves_gap(at: Iterate) -> Flag:
        """What is left of the gap is at most r' M r / 2 over the smallest eigenvalue of M H."""
        return np.bool_(at.residual_size <= tolerances.SMALLEST_EIGENVALUE * allowed)

    def is_enough(at: Iterate) -> Flag:
        is_far = at.decrease > allowed
        return (proves_gap(at) & (at.steps > 0)) | (is_far & (at.residual_size <= forcing * initial_size))

    solve = conjugate_gradients(matvec, -subgradient, 1 / metric, is_enough)
    is_known = proves_gap(solve) or solve.decrease > allowed
    gap = solve.decrease if is_known else solve.decrease + solve.residual_size / tolerances.SMALLEST_EIGENVALUE
    direction = solve.solution if solve.steps else solve.direction
    found = Diagnostics(gap, scale, evaluation.rounding, direction, diagonal, peak, diagonal, rate=gap / last.gap)
    was_shortened = memory.length < 1 and not trial.is_first
    longest = _LONGEST_GROWTH * absolute(trial.step).max() if was_shortened else np.inf
    length = min(1.0, longest / absolute(direction).max())
    memory = _Memory(trial.gradient, direction, length, 0, memory.progress, found, memory.products + int(solve.steps))
    return memory, relative_gap(gap, direction, metric, scale)
