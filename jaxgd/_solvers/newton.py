"""Newton's method with a trust region.

Each step minimises the quadratic model g's + s'Hs / 2, plus any nonsmooth penalty, over |D s| <= radius.
With a penalty this is the proximal Newton method. The radius follows the ratio of the actual decrease
to the predicted one (Nocedal and Wright, Numerical Optimization, algorithm 4.1). While an expensive
Hessian still gives fast progress, it is updated by the BFGS formula and not computed again.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._core.backend import (
    Array,
    Flag,
    Scalar,
    absolute,
    all_finite,
    cond,
    contract,
    matmul,
    namespace,
    plus_diagonal,
    select,
    to_host,
)
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.protocols import Evaluation, Traits
from jaxgd._solvers.base import Diagnostics, Solver, SolverState, Task
from jaxgd._solvers.cholesky import cholesky, rounding_floor
from jaxgd._solvers.convergence import Progress, at_rounding_limit, relative_gap
from jaxgd._solvers.line_search import Trial, armijo, linear_decrease, status_after
from jaxgd._solvers.quadratic_program import solve_quadratic_program
from jaxgd._solvers.subproblem import Proposal, Region, solve_subproblem

# The trust region shrinks after a step that gave under _POOR of its predicted decrease, and grows above _GOOD.
_POOR = 0.25
_GOOD = 0.7
# Multiples of the last step's length.
_SHRINK = 0.5
_GROW = 2.5
_SCALING_DECAY = 4  # the most that an entry of D^2 falls in one step, so that fading curvature cannot free a parameter
_HOPELESS_DAMPING = 1e30  # on a unit diagonal; it leaves no step that rounding would not swallow
# A BFGS update needs this share of the curvature that the model expected along the step, and a step
# whose decrease is at least this share of the value's rounding, below which the gradients are noise too.
_LEAST_SECANT = 1e-3
_LEAST_DECREASE = 1e-6
_LAG_SAFETY = 8  # how far the gap that an older Hessian predicts may fall short; the iterate has hardly moved since
_SLOWEST_RATE = 0.99  # keeps the estimate of the steps left finite
# A move off a saddle is a quarter of the step, if that is well above rounding; else a tenth of the parameters' size.
_ESCAPE_OF_STEP = 0.25
_ESCAPE_OF_SIZE = 0.1
_KEPT_DECREASE = 0.9  # the share of the step's linear decrease that such a move must leave
_CLEAR_OF_ROUNDING = 1e3
_ROUNDING_GROWTH = 1e3  # in one step, at most


class _Scalars(NamedTuple):
    """The numbers in the memory. They travel as one array, since each array costs a compiled loop a step."""

    damping: Scalar = 0.0
    radius: Scalar = np.inf
    rejections: Scalar = 0.0  # in a row
    rounding: Scalar = 0.0
    tolerance_scale: Scalar = 0.0
    safety: Scalar = 1.0  # the true gap may be this many times the model's
    gap: Scalar = np.inf
    rate: Scalar = 0.0
    marked_gap: Scalar = np.inf  # this and the next are a `Progress`
    idle_steps: Scalar = 0.0
    saw_negative_curvature: Scalar = 0.0
    has_started: Scalar = 0.0


class NewtonMemory(NamedTuple):
    """The quadratic model at the iterate, and what the trust region has learnt."""

    gradient: Array
    hessian: Array
    hessian_point: Array  # where it was last computed
    recent_diagonal: Array  # the Hessian's, slow to fall
    metric: Array  # D^2: the same with no zeros. It makes damping free of units
    peak: Array
    pivots: Array
    packed: Array

    @property
    def scalars(self) -> _Scalars:
        return _Scalars(*self.packed)

    def restarted(self) -> "NewtonMemory":
        """Return the memory for a changed objective, with the same scaling and radius."""
        old = self.scalars
        scalars = _Scalars(radius=old.radius, saw_negative_curvature=old.saw_negative_curvature)
        return self._replace(packed=namespace(self.packed).array(scalars, self.packed.dtype))


@pytree
class Newton(Solver):
    """Newton's method: x -= H^-1 g, safe on any start and with any penalty.

    After a step fails, steps keep to a trust region. Negative curvature is
    flipped, and followed away from a saddle. The method stops on the gap that its quadratic
    model predicts, which does not depend on the units of the parameters.

    >>> import jaxgd
    >>> float(jaxgd.minimize(lambda x: x**2 + 6 * x + 8, 0.0, solver=jaxgd.Newton()).params)
    -3.0
    """

    uses_hessian: ClassVar[bool] = True
    last_step_is_safe: ClassVar[bool] = True
    runs_on_host: ClassVar[bool] = True
    chunk: ClassVar[int] = 8
    default_steps: ClassVar[int] = 2000

    @property
    def name(self) -> str:
        return "trust-region Newton"

    def init(self, params: Array) -> SolverState:
        zero = np.zeros(params.shape, params.dtype)
        square = np.zeros(params.shape * 2, params.dtype)
        scalars = np.array(_Scalars(), params.dtype)
        return SolverState.first(params, NewtonMemory(zero, square, zero, zero, zero, zero, zero, scalars))

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        xp = namespace(evaluation.gradient)
        before: NewtonMemory = state.memory
        old = before.scalars
        penalty = task.traits.penalty
        # A wild step can land where rounding is so large that any value would pass.
        believed = evaluation._replace(rounding=xp.minimum(evaluation.rounding, _ROUNDING_GROWTH * old.rounding))
        trial = armijo(state, before.gradient, believed, penalty, xp.equal(old.has_started, 0))
        x = trial.params

        # The quadratic model at the new iterate, or the old one again after a rejection.
        memory, safety = _updated_model(before, trial, evaluation)
        scale = task.traits.tolerance_scale(x, evaluation, lambda vector: matmul(memory.hessian, vector))
        rounding, scale, safety = select(
            trial.accepted, (evaluation.rounding, scale, safety), (old.rounding, old.tolerance_scale, old.safety)
        )

        # Its minimum within the trust region.
        region = _next_region(before, memory, trial, task.traits)
        proposal = solve_subproblem(x, trial.gradient, memory.hessian, memory.metric, region, penalty, rounding)
        following = _next_point(proposal, trial, region, memory.metric, rounding, penalty)

        # How near the optimum that shows the iterate to be.
        gap_bound = safety * proposal.gap
        at_saddle = (proposal.negative_curvature != 0).any()
        optimality = xp.where(at_saddle, xp.inf, relative_gap(gap_bound, proposal.full_step, memory.metric, scale))
        allowed = task.threshold * scale
        # Slow progress that the values bear out is a long valley, not rounding.
        progress = Progress(old.marked_gap, old.idle_steps).after(proposal.gap, trial.confirmed & (gap_bound > allowed))
        rejections = xp.where(trial.accepted, 0, old.rejections + 1)
        is_hopeless = proposal.damping > _HOPELESS_DAMPING
        status = status_after(trial, evaluation, following, xp.where(is_hopeless, xp.inf, rejections))
        status = at_rounding_limit(status, gap_bound <= xp.maximum(rounding, allowed), progress.is_idle & ~at_saddle)

        # A new Hessian pays if the old one would need more further steps than it costs.
        rate = xp.where(trial.accepted, proposal.gap / old.gap, old.rate)
        steps_left = xp.log(optimality / abs(task.threshold)) / -xp.log(xp.minimum(rate, _SLOWEST_RATE))
        is_slow = (steps_left > task.traits.hessian_cost + 2) | (old.rejections > 0) | at_saddle
        refresh = xp.where(trial.accepted, is_slow, state.query.refresh)  # one taken at a rejected point is no use

        scalars = _Scalars(
            damping=proposal.damping,
            radius=region.radius,
            rejections=rejections,
            rounding=rounding,
            tolerance_scale=scale,
            safety=safety,
            gap=proposal.gap,
            rate=rate,
            marked_gap=progress.marked_gap,
            idle_steps=progress.idle_steps,
            saw_negative_curvature=xp.maximum(old.saw_negative_curvature, at_saddle),
            has_started=1,
        )
        memory = memory._replace(pivots=proposal.pivots, packed=xp.array(scalars, x.dtype))
        query = state.query._replace(params=following, refresh=refresh)
        return SolverState(query, x, trial.value, optimality, status, memory)

    def diagnostics(self, state: SolverState) -> Diagnostics:
        state = to_host(state)
        memory: NewtonMemory = state.memory
        xp = namespace(memory.packed)
        scalars = memory.scalars
        return Diagnostics(
            gap=scalars.gap,
            tolerance_scale=scalars.tolerance_scale,
            rounding=scalars.rounding,
            step=state.query.params - state.params,
            diagonal=absolute(memory.hessian.diagonal()),
            peak=memory.peak,
            pivots=memory.pivots,
            rate=scalars.rate,
            is_damped=xp.greater(scalars.damping, 0),
            saw_negative_curvature=xp.greater(scalars.saw_negative_curvature, 0),
            hessian_distance=absolute(state.params - memory.hessian_point),
            bandwidth=state.query.bandwidth,
        )


def multipliers_of(state: SolverState, penalty: Nonsmooth) -> np.ndarray:
    """Return the multipliers of the polyhedron's rows, by the quadratic model at the iterate."""
    memory: NewtonMemory = state.memory
    inv_scale = memory.metric**-0.5
    scaled = plus_diagonal(memory.hessian * inv_scale * inv_scale[:, None], rounding_floor(inv_scale))
    if not all_finite(cholesky(scaled).lower):  # so near a solution, any convex model gives the same ones
        scaled = np.eye(len(scaled))
    return solve_quadratic_program(state.params, memory.gradient, scaled, inv_scale, penalty).multipliers


def _updated_model(memory: NewtonMemory, trial: Trial, evaluation: Evaluation) -> tuple[NewtonMemory, Scalar]:
    """Return the memory with the model to go on with, and how far the gap that it predicts may fall short."""
    xp = namespace(evaluation.hessian)

    def computed() -> Array:
        return xp.where(xp.isfinite(evaluation.hessian), evaluation.hessian, 0)

    is_computed: Flag = np.True_
    safety: Scalar = 1.0
    if evaluation.is_fresh is None:
        hessian = computed()
    else:
        is_computed = evaluation.is_fresh | trial.is_first
        hessian = cond(is_computed, computed, lambda: _bfgs_update(memory, trial, evaluation.rounding))
        # Each row of a convex loss adds curvature, so H >= s H_s for the Hessian H_s of a fraction s of the rows.
        safety = xp.where(evaluation.is_fresh, 1, xp.maximum(1 / evaluation.sample_fraction, _LAG_SAFETY))
    hessian = select(trial.accepted, hessian, memory.hessian)
    diagonal = abs(hessian.diagonal())
    recent = xp.maximum(diagonal, memory.recent_diagonal / _SCALING_DECAY)
    recent = select(trial.accepted, recent, memory.recent_diagonal)
    is_new = trial.accepted & is_computed
    point = trial.params if evaluation.hessian_point is None else evaluation.hessian_point
    updated = memory._replace(
        gradient=trial.gradient,
        hessian=hessian,
        hessian_point=select(is_new, point, memory.hessian_point),
        recent_diagonal=recent,
        metric=_without_zeros(recent, trial.params, trial.gradient),
        peak=xp.maximum(memory.peak, diagonal),
    )
    return updated, safety


def _bfgs_update(memory: NewtonMemory, trial: Trial, rounding: Scalar) -> Array:
    """Return H + y y' / y's - H s s' H / s'Hs for the step s and the change y in the gradient, if that is safe."""
    xp = namespace(trial.gradient)
    change = trial.gradient - memory.gradient
    expected = matmul(memory.hessian, trial.step)
    seen = (change * trial.step).sum()
    modelled = (expected * trial.step).sum()
    update = contract(xp.stack([change / seen, -expected / modelled]), xp.stack([change, expected]), 0, 0)
    is_safe = (modelled > 0) & (seen > _LEAST_SECANT * modelled) & (trial.linear_decrease > _LEAST_DECREASE * rounding)
    return select(is_safe, memory.hessian + update, memory.hessian)


def _without_zeros(diagonal: Array, x: Array, gradient: Array) -> Array:
    """Where no curvature has been seen, take one that would move a parameter by its own size."""
    xp = namespace(diagonal)
    guess = xp.where(diagonal > 0, diagonal, abs(gradient) / xp.maximum(abs(x), 1))
    largest = guess.max()
    return xp.where(guess > 0, guess, xp.where(largest > 0, largest, 1))


def _next_region(before: NewtonMemory, after: NewtonMemory, trial: Trial, traits: Traits) -> Region:
    """Return the trust region, given how the last step went."""
    xp = namespace(trial.gradient)

    def metric_of(memory: NewtonMemory) -> Array:
        # As in MINPACK, a scale that never falls keeps a parameter from slipping off to where it has no effect.
        return xp.maximum(memory.metric, memory.peak) if traits.may_have_plateaus else memory.metric

    last = Region(metric_of(before), before.scalars.radius)
    length = last.length(trial.step)
    predicted = trial.linear_decrease - (trial.step * matmul(before.hessian, trial.step)).sum() / 2
    radius = xp.where(trial.actual_decrease > _GOOD * predicted, xp.maximum(last.radius, _GROW * length), last.radius)
    radius = xp.where(trial.actual_decrease < _POOR * predicted, _SHRINK * length, radius)
    radius = xp.where(trial.accepted, radius, trial.backtrack * length)
    region = Region(metric_of(after), xp.where((length > 0) & ~trial.is_first, radius, last.radius))
    if not traits.may_have_plateaus:
        return region
    size = region.length(trial.params)  # the first step is no longer than the parameters themselves
    return region._replace(radius=xp.where(trial.is_first & (size > 0), xp.minimum(last.radius, size), region.radius))


def _next_point(
    proposal: Proposal, trial: Trial, region: Region, metric: Array, rounding: Scalar, penalty: Nonsmooth
) -> Array:
    """Return the proposal's target, moved off any saddle, and no further than the region allows."""
    xp = namespace(metric)
    x = trial.params
    direction = proposal.negative_curvature

    decrease_at = partial(linear_decrease, x, trial.gradient, penalty=penalty)

    def off_the_saddle() -> Array:
        # On a ridge the gradient gives no hint of the way down, and at a saddle none of how far.
        is_blocked = penalty.active(x) & (penalty.project_on_domain(x + direction) == x)
        blocked_share = (metric * xp.where(is_blocked, direction**2, 0)).sum()
        is_uphill = (direction * penalty.subgradient(x, trial.gradient)).sum() > 0
        side = xp.where((2 * blocked_share > 1) | is_uphill, -1, 1)
        step_squared = (metric * (proposal.target - x) ** 2).sum()
        size_squared = xp.maximum((metric * xp.where(direction != 0, x, 0) ** 2).sum(), abs(trial.value))
        by_size = xp.where(size_squared > 0, _ESCAPE_OF_SIZE * xp.sqrt(size_squared), 1)
        by_step = _ESCAPE_OF_STEP * xp.sqrt(step_squared)
        has_step = step_squared > _CLEAR_OF_ROUNDING * rounding
        move = side * direction * xp.where(has_step, by_step, by_size)
        moved = penalty.move(proposal.target, move, -move)
        # A kink or a bound can turn the move uphill, and then no shorter step would be accepted either.
        is_spoilt = decrease_at(moved) < _KEPT_DECREASE * decrease_at(proposal.target)
        return xp.where(is_spoilt & has_step, proposal.target, moved)

    target = cond((direction != 0).any(), off_the_saddle, lambda: proposal.target)
    length = region.length(target - x)
    return xp.where(region.is_exceeded_by(length), x + region.radius / length * (target - x), target)
