"""Newton's method, with a trust region, and updated by BFGS when Hessians are dear."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array, is_traced, matmul, pytree, select
from jaxgd.objective.base import Evaluation
from jaxgd.penalties import Penalty
from jaxgd.result import Status
from jaxgd.solvers.base import Solver, State, Task
from jaxgd.solvers.newton_step import Proposal, Region, propose
from jaxgd.solvers.search import Trial, judge, status_after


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
    chunk: ClassVar[int] = 8
    default_steps: ClassVar[int] = 2000

    def init(self, params: Array) -> State:
        zero = np.zeros(params.shape, params.dtype)
        square = np.zeros(params.shape * 2, params.dtype)
        return State.first(params, Memory(zero, square, zero, zero, zero, zero, np.array(Gauges(), params.dtype)))

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        memory, goal = state.memory, task.goal
        old = memory.gauges
        trial = judge(state, memory.gradient, evaluation, goal.penalty, old.started == 0)
        x, accepted = trial.params, trial.accepted

        hessian, doubt = _next_hessian(memory, trial, evaluation)
        room = goal.room(x, evaluation, lambda vector: matmul(hessian, vector))
        noise, room, doubt = select(accepted, (evaluation.noise, room, doubt), (old.noise, old.room, old.doubt))
        diagonal = jnp.abs(jnp.diag(hessian))
        recent = jnp.where(accepted, jnp.maximum(diagonal, memory.recent / 4), memory.recent)
        metric = _without_zeros(recent, x, trial.gradient)
        peak = jnp.maximum(memory.peak, diagonal)
        # A wary region remembers a parameter's past effect, so that it cannot slip off to where it has none.
        region = Region(jnp.maximum(metric, goal.wary * peak), old.radius)
        length = Region(jnp.maximum(memory.metric, goal.wary * memory.peak), 0).length(trial.step)
        opening = jnp.where(goal.wary & (region.length(x) > 0), region.length(x), jnp.inf)
        radius = _next_radius(old.radius, trial, length, memory.hessian)
        radius = jnp.where(trial.first, jnp.minimum(old.radius, opening), radius)
        region = region._replace(radius=radius)
        proposal = propose(x, trial.gradient, hessian, metric, region, goal.penalty)

        # Where curvature is slight, a small gap can go with a long step. Ask for both to be small.
        gap = proposal.gap
        distance = jnp.maximum(doubt * gap, 1e-3 * jnp.sum(metric * proposal.full_step**2))
        saddle = jnp.any(proposal.escape != 0)
        optimality = jnp.where(saddle, jnp.inf, jnp.where(distance == 0, 0, distance / room))
        following = _within(proposal, trial, region, metric, noise, goal.penalty)

        rejections = jnp.where(accepted, 0, old.rejections + 1)
        halved = gap < old.mark / 2
        # Slow progress that the values bear out is a long valley, not rounding.
        real = trial.confirmed & (doubt * gap > task.threshold * room)
        idle = jnp.where(halved | real, 0, old.idle + 1)
        status = status_after(trial, evaluation, following, jnp.where(proposal.damping > 1e30, jnp.inf, rejections))
        negligible = doubt * gap <= jnp.maximum(noise, task.threshold * room)
        at_limit = negligible & ((status == Status.STALLED) | ((status == Status.RUNNING) & (idle >= 5) & ~saddle))
        status = jnp.where(at_limit, Status.CONVERGED, status).astype(np.int32)

        rate = jnp.where(accepted, gap / old.gap, old.rate)
        steps_left = jnp.log(optimality / jnp.abs(task.threshold)) / -jnp.log(jnp.minimum(rate, 0.99))
        slow = (steps_left > goal.hessian_cost + 2) | (old.rejections > 0) | saddle
        refresh = jnp.where(accepted, slow, state.query.refresh)  # one taken at a rejected point is no use
        gauges = Gauges(
            proposal.damping, radius, rejections, noise, room, doubt, gap, rate,
            jnp.where(halved, gap, old.mark), idle, jnp.maximum(old.bent, saddle), 1,
        )  # fmt: skip
        packed = jnp.stack([jnp.asarray(gauge, x.dtype) for gauge in gauges])
        memory = Memory(trial.gradient, hessian, recent, metric, peak, proposal.pivots, packed)
        query = state.query._replace(params=following, refresh=refresh)
        return State(query, x, trial.value, optimality, status, memory)


def _without_zeros(diagonal: Array, x: Array, gradient: Array) -> Array:
    """Where no curvature has been seen, take one that would move a parameter by its own size."""
    guess = jnp.where(diagonal > 0, diagonal, jnp.abs(gradient) / jnp.maximum(jnp.abs(x), 1))
    return jnp.where(guess > 0, guess, jnp.where(guess.max() > 0, guess.max(), 1))


def _next_radius(radius: Array, trial: Trial, length: Array, hessian: Array) -> Array:
    """Given how the last step, of this length, went."""
    predicted = trial.promised - jnp.sum(trial.step * matmul(hessian, trial.step)) / 2
    after_success = jnp.where(
        trial.delivered < 0.25 * predicted,
        0.5 * length,
        jnp.where(trial.delivered > 0.7 * predicted, jnp.maximum(radius, 2.5 * length), radius),
    )
    return jnp.where(length > 0, jnp.where(trial.accepted, after_success, trial.shorter * length), radius)


def _next_hessian(memory: Memory, trial: Trial, evaluation: Evaluation) -> tuple[Array, Array]:
    """The matrix to go on with, and how far the gap that it predicts may fall short."""
    assert evaluation.hessian is not None
    hessian, doubt = jnp.where(jnp.isfinite(evaluation.hessian), evaluation.hessian, 0), 1.0
    if evaluation.fresh is not None:
        change = trial.gradient - memory.gradient
        expected = matmul(memory.hessian, trial.step)
        seen, modelled = jnp.sum(change * trial.step), jnp.sum(expected * trial.step)
        update = jnp.outer(change / seen, change) - jnp.outer(expected / modelled, expected)
        trusted = (modelled > 0) & (seen > 1e-3 * modelled) & (trial.promised > 1e-6 * evaluation.noise)
        hessian = jnp.where(evaluation.fresh | trial.first, hessian, memory.hessian + jnp.where(trusted, update, 0))
        # Rows add curvature, so the whole has at least `coverage` times a sample's. The rest is for age.
        doubt = jnp.where(evaluation.fresh, 1, jnp.maximum(1 / evaluation.coverage, 8))  # type: ignore
    return jnp.where(trial.accepted, hessian, memory.hessian), doubt


def _within(proposal: Proposal, trial: Trial, region: Region, metric: Array, noise: Array, penalty: Penalty) -> Array:
    """The next point: the target, moved off any saddle, and no further than the region allows."""
    x, target, escape = trial.params, proposal.target, proposal.escape
    slope = penalty.slope(x, trial.gradient)
    # On a ridge the gradient gives no hint of the way down, and at a saddle none of how far.
    blocked = jnp.sum(metric * jnp.where(penalty.pinned(x) & (penalty.feasible(x + escape) == x), escape**2, 0))
    side = jnp.where((blocked > 0.5) | (jnp.sum(escape * slope) > 0), -1, 1)
    reach = jnp.sqrt(jnp.sum(metric * (target - x) ** 2))
    guess = 0.1 * jnp.sqrt(jnp.maximum(jnp.sum(metric * (x * (escape != 0)) ** 2), jnp.abs(trial.value)))
    kick = side * escape * jnp.where(reach**2 > 1e3 * noise, reach / 4, jnp.where(guess > 0, guess, 1))
    target = jnp.where(jnp.any(escape != 0), penalty.move(target, kick, -kick), target)
    length = region.length(target - x)
    return jnp.where(length > 1.2 * region.radius, x + region.radius / length * (target - x), target)
