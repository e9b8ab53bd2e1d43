"""Newton's method, with a trust region, and updated by BFGS when Hessians are dear."""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array, cond, contract, matmul, namespace, select
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Penalty
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status
from jaxgd._solvers.base import Solver, State, Task
from jaxgd._solvers.line_search import Trial, judge, status_after
from jaxgd._solvers.subproblem import Proposal, Region, propose


class Gauges(NamedTuple):
    """The scalars of the memory. They travel as one array, which makes each call cheaper."""

    damping: Array = 0.0
    radius: Array = np.inf  # the longest step allowed, in the metric
    rejections: Array = 0.0
    noise: Array = 0.0
    room: Array = 0.0
    doubt: Array = 1.0  # the true gap may be this many times the model's
    gap: Array = np.inf
    rate: Array = 0.0  # the last gap over the one before
    mark: Array = np.inf  # the gap when it last halved
    idle: Array = 0.0  # steps since then
    bent: Array = 0.0  # 1 once negative curvature has been met
    started: Array = 0.0


class Memory(NamedTuple):
    gradient: Array
    hessian: Array
    recent: Array  # the Hessian's diagonal, slow to fall
    metric: Array  # the same with no zeros; it makes damping free of units
    peak: Array  # the largest that the diagonal has been
    pivots: Array
    packed: Array

    @property
    def gauges(self) -> Gauges:
        return Gauges(*(self.packed if is_traced(self.packed) else np.asarray(self.packed)))

    def owns(self, share: float) -> Array:
        """Which parameters still have this share of their greatest curvature to themselves."""
        pivots, peak = (each if is_traced(each) else np.asarray(each) for each in (self.pivots, self.peak))
        return (pivots > share * peak) & (peak > 0)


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

    def init(self, params: Array) -> State:
        zero = np.zeros(params.shape, params.dtype)
        square = np.zeros(params.shape * 2, params.dtype)
        return State.first(params, Memory(zero, square, zero, zero, zero, zero, np.array(Gauges(), params.dtype)))

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        xp = namespace(evaluation.gradient)
        memory, goal = state.memory, task.goal
        old = memory.gauges
        trial = judge(state, memory.gradient, evaluation, goal.penalty, old.started == 0)
        x, accepted = trial.params, trial.accepted

        hessian, doubt = _next_hessian(memory, trial, evaluation)
        room = goal.room(x, evaluation, lambda vector: matmul(hessian, vector))
        noise, room, doubt = select(accepted, (evaluation.noise, room, doubt), (old.noise, old.room, old.doubt))
        diagonal = xp.abs(hessian.diagonal())
        recent = xp.where(accepted, xp.maximum(diagonal, memory.recent / 4), memory.recent)
        metric = _without_zeros(recent, x, trial.gradient)
        peak = xp.maximum(memory.peak, diagonal)
        # A wary region remembers a parameter's past effect, so that it cannot slip off to where it has none.
        region = Region(xp.maximum(metric, peak) if goal.wary else metric, old.radius)
        length = Region(xp.maximum(memory.metric, memory.peak) if goal.wary else memory.metric, 0).length(trial.step)
        size = region.length(x) if goal.wary else 0
        radius = _next_radius(old.radius, trial, length, memory.hessian)
        radius = xp.where(trial.first, xp.minimum(old.radius, xp.where(size > 0, size, xp.inf)), radius)
        region = region._replace(radius=radius)
        proposal = propose(x, trial.gradient, hessian, metric, region, goal.penalty, noise)

        # Where curvature is slight, a small gap can go with a long step. Ask for both to be small.
        gap = proposal.gap
        distance = xp.maximum(doubt * gap, 1e-3 * xp.sum(metric * proposal.full_step**2))
        saddle = (proposal.escape != 0).any()
        optimality = xp.where(saddle, xp.inf, xp.where(distance == 0, 0, distance / room))
        following = _within(proposal, trial, region, metric, noise, goal.penalty)

        rejections = xp.where(accepted, 0, old.rejections + 1)
        halved = gap < old.mark / 2
        # Slow progress that the values bear out is a long valley, not rounding.
        real = trial.confirmed & (doubt * gap > task.threshold * room)
        idle = xp.where(halved | real, 0, old.idle + 1)
        status = status_after(trial, evaluation, following, xp.where(proposal.damping > 1e30, xp.inf, rejections))
        negligible = doubt * gap <= xp.maximum(noise, task.threshold * room)
        at_limit = negligible & ((status == Status.STALLED) | ((status == Status.RUNNING) & (idle >= 5) & ~saddle))
        status = xp.where(at_limit, Status.CONVERGED, status).astype(np.int32)

        rate = xp.where(accepted, gap / old.gap, old.rate)
        steps_left = xp.log(optimality / xp.abs(task.threshold)) / -xp.log(xp.minimum(rate, 0.99))
        slow = (steps_left > goal.hessian_cost + 2) | (old.rejections > 0) | saddle
        refresh = xp.where(accepted, slow, state.query.refresh)  # one taken at a rejected point is no use
        gauges = Gauges(
            proposal.damping, radius, rejections, noise, room, doubt, gap, rate,
            xp.where(halved, gap, old.mark), idle, xp.maximum(old.bent, saddle), 1,
        )  # fmt: skip
        packed = xp.array(gauges, x.dtype)
        memory = Memory(trial.gradient, hessian, recent, metric, peak, proposal.pivots, packed)
        query = state.query._replace(params=following, refresh=refresh)
        return State(query, x, trial.value, optimality, status, memory)


def _without_zeros(diagonal: Array, x: Array, gradient: Array) -> Array:
    """Where no curvature has been seen, take one that would move a parameter by its own size."""
    xp = namespace(diagonal)
    guess = xp.where(diagonal > 0, diagonal, xp.abs(gradient) / xp.maximum(xp.abs(x), 1))
    largest = guess.max()
    return xp.where(guess > 0, guess, xp.where(largest > 0, largest, 1))


def _next_radius(radius: Array, trial: Trial, length: Array, hessian: Array) -> Array:
    """Given how the last step, of this length, went."""
    xp = namespace(length)
    predicted = trial.promised - xp.sum(trial.step * matmul(hessian, trial.step)) / 2
    after_success = xp.where(
        trial.delivered < 0.25 * predicted,
        0.5 * length,
        xp.where(trial.delivered > 0.7 * predicted, xp.maximum(radius, 2.5 * length), radius),
    )
    return xp.where(length > 0, xp.where(trial.accepted, after_success, trial.shorter * length), radius)


def _next_hessian(memory: Memory, trial: Trial, evaluation: Evaluation) -> tuple[Array, Array]:
    """The matrix to go on with, and how far the gap that it predicts may fall short."""
    xp = namespace(evaluation.hessian)
    assert evaluation.hessian is not None

    def finite() -> Array:
        return xp.where(xp.isfinite(evaluation.hessian), evaluation.hessian, 0)

    def updated() -> Array:
        change = trial.gradient - memory.gradient
        expected = matmul(memory.hessian, trial.step)
        seen, modelled = xp.sum(change * trial.step), xp.sum(expected * trial.step)
        update = contract(xp.stack([change / seen, -expected / modelled]), xp.stack([change, expected]), 0, 0)
        trusted = (modelled > 0) & (seen > 1e-3 * modelled) & (trial.promised > 1e-6 * evaluation.noise)
        return xp.where(trusted, memory.hessian + update, memory.hessian)

    if evaluation.fresh is None:
        hessian, doubt = finite(), 1.0
    else:
        hessian = cond(evaluation.fresh | trial.first, finite, updated)
        # Rows add curvature, so the whole has at least `coverage` times a sample's. The rest is for age.
        doubt = xp.where(evaluation.fresh, 1, xp.maximum(1 / evaluation.coverage, 8))  # type: ignore
    return xp.where(trial.accepted, hessian, memory.hessian), doubt


def _within(proposal: Proposal, trial: Trial, region: Region, metric: Array, noise: Array, penalty: Penalty) -> Array:
    """The next point: the target, moved off any saddle, and no further than the region allows."""
    xp = namespace(metric)
    x, escape = trial.params, proposal.escape

    def off_the_saddle() -> Array:
        slope = penalty.slope(x, trial.gradient)
        # On a ridge the gradient gives no hint of the way down, and at a saddle none of how far.
        blocked = xp.sum(metric * xp.where(penalty.pinned(x) & (penalty.feasible(x + escape) == x), escape**2, 0))
        side = xp.where((blocked > 0.5) | (xp.sum(escape * slope) > 0), -1, 1)
        reach = xp.sqrt(xp.sum(metric * (proposal.target - x) ** 2))
        guess = 0.1 * xp.sqrt(xp.maximum(xp.sum(metric * (x * (escape != 0)) ** 2), xp.abs(trial.value)))
        kick = side * escape * xp.where(reach**2 > 1e3 * noise, reach / 4, xp.where(guess > 0, guess, 1))
        return penalty.move(proposal.target, kick, -kick)

    target = cond((escape != 0).any(), off_the_saddle, lambda: proposal.target)
    length = region.length(target - x)
    return xp.where(length > 1.2 * region.radius, x + region.radius / length * (target - x), target)
