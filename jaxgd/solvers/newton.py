"""Newton's method, damped when a step fails and updated by BFGS when Hessians are dear."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array, is_traced, matmul, pytree, select
from jaxgd.objective.base import Evaluation
from jaxgd.result import Status
from jaxgd.solvers.base import Solver, State, Task
from jaxgd.solvers.newton_step import propose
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

    A step that fails is shortened and damped (Levenberg-Marquardt). Negative curvature is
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
        return State.first(
            params, Memory(zero, square, zero, zero, zero, zero, np.array(Gauges(), params.dtype))
        )

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        memory, goal = state.memory, task.goal
        old = memory.gauges
        trial = judge(state, memory.gradient, evaluation, goal.penalty, old.started == 0)
        x, accepted = trial.params, trial.accepted
        damping, radius = _trust(old, trial, memory)

        hessian, doubt = _next_hessian(memory, trial, evaluation)
        room = goal.room(x, evaluation, lambda vector: matmul(hessian, vector))
        noise, room, doubt = select(
            accepted, (evaluation.noise, room, doubt), (old.noise, old.room, old.doubt)
        )
        diagonal = jnp.abs(jnp.diag(hessian))
        recent = jnp.where(accepted, jnp.maximum(diagonal, memory.recent / 4), memory.recent)
        metric = _without_zeros(recent, x, trial.gradient)
        proposal = propose(x, trial.gradient, hessian, metric, damping, goal.penalty)

        # Where curvature is slight, a small gap can go with a long step. Ask for both to be small.
        gap = proposal.gap
        distance = jnp.maximum(doubt * gap, 1e-3 * jnp.sum(metric * proposal.full_step**2))
        saddle = jnp.any(proposal.escape != 0)
        optimality = jnp.where(saddle, jnp.inf, jnp.where(distance == 0, 0, distance / room))
        following = _within(x, proposal.target, proposal.escape, trial, metric, radius, noise, task)

        rejections = jnp.where(accepted, 0, old.rejections + 1)
        halved = gap < old.mark / 2
        idle = jnp.where(halved, 0, old.idle + 1)
        status = status_after(trial, evaluation, following, jnp.where(damping > 1e30, jnp.inf, rejections))
        negligible = doubt * gap <= jnp.maximum(noise, task.threshold * room)
        at_limit = negligible & (
            (status == Status.STALLED) | ((status == Status.RUNNING) & (idle >= 4) & ~saddle)
        )
        status = jnp.where(at_limit, Status.CONVERGED, status).astype(np.int32)

        rate = jnp.where(accepted, gap / old.gap, old.rate)
        steps_left = jnp.log(optimality / jnp.abs(task.threshold)) / -jnp.log(jnp.minimum(rate, 0.99))
        slow = (steps_left > goal.hessian_cost + 2) | (old.rejections > 0) | saddle
        refresh = jnp.where(accepted, slow, state.query.refresh)  # one taken at a rejected point is no use
        gauges = Gauges(
            damping, radius, rejections, noise, room, doubt, gap, rate,
            jnp.where(halved, gap, old.mark), idle, jnp.maximum(old.bent, saddle), 1,
        )  # fmt: skip
        peak = jnp.maximum(memory.peak, diagonal)
        packed = jnp.stack([jnp.asarray(gauge, x.dtype) for gauge in gauges])
        memory = Memory(trial.gradient, hessian, recent, metric, peak, proposal.pivots, packed)
        query = state.query._replace(params=following, refresh=refresh)
        return State(query, x, trial.value, optimality, status, memory)


def _without_zeros(diagonal: Array, x: Array, gradient: Array) -> Array:
    """Where no curvature has been seen, take one that would move a parameter by its own size."""
    guess = jnp.where(diagonal > 0, diagonal, jnp.abs(gradient) / jnp.maximum(jnp.abs(x), 1))
    return jnp.where(guess > 0, guess, jnp.where(guess.max() > 0, guess.max(), 1))


def _trust(old: Gauges, trial: Trial, memory: Memory) -> tuple[Array, Array]:
    """The damping and the radius for the next step, given how the last one went."""
    step = trial.step
    squared_length = jnp.sum(memory.metric * step**2)
    predicted = trial.promised - jnp.sum(step * matmul(memory.hessian, step)) / 2
    good = trial.accepted & (trial.delivered > 0.1 * predicted)
    natural = jnp.abs(trial.promised) / squared_length  # a damping of this size halves such a step
    eased = jnp.where(old.damping > 1e-2 * natural, old.damping / 4, old.damping / 100)
    eased = jnp.where(eased > 1e-7 * natural, eased, 0)
    shorter = jnp.where(trial.accepted, 0.7, trial.shorter)
    raised = jnp.maximum(2 * old.damping, 0.3 * (1 / shorter - 1) * natural)
    length = jnp.sqrt(squared_length)
    relaxed = jnp.where(eased > 0, jnp.maximum(old.radius, 3 * length), jnp.inf)
    changed = select(good, (eased, relaxed), (raised, shorter * length))
    return select(trial.first | ~(squared_length > 0), (old.damping, old.radius), changed)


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
        hessian = jnp.where(
            evaluation.fresh | trial.first, hessian, memory.hessian + jnp.where(trusted, update, 0)
        )
        # Rows add curvature, so the whole has at least `coverage` times a sample's. The rest is for age.
        doubt = jnp.where(evaluation.fresh, 1, jnp.maximum(1 / evaluation.coverage, 8))  # type: ignore
    return jnp.where(trial.accepted, hessian, memory.hessian), doubt


def _within(
    x: Array,
    target: Array,
    escape: Array,
    trial: Trial,
    metric: Array,
    radius: Array,
    noise: Array,
    task: Task,
) -> Array:
    """The next point: towards the target and off any saddle, no further than the radius."""
    penalty = task.goal.penalty
    slope = penalty.slope(x, trial.gradient)
    step = target - x
    # On a ridge the gradient gives no hint of the way down, and at a saddle none of how far.
    uphill = jnp.sum(
        escape * jnp.where(penalty.pinned(x), penalty.move(x, escape, slope) - x == 0, 0) * escape
    )
    side = jnp.where(uphill > 0, -1, jnp.where(jnp.sum(escape * slope) > 0, -1, 1))
    reach = jnp.sqrt(jnp.sum(metric * step**2))
    guess = 0.1 * jnp.sqrt(jnp.maximum(jnp.sum(metric * (x * (escape != 0)) ** 2), jnp.abs(trial.value)))
    kick = jnp.where(reach**2 > 1e3 * noise, reach / 4, jnp.where(guess > 0, guess, 1))
    kicked = (
        penalty.move(target, side * kick * escape, -side * escape)
        if penalty
        else target + side * kick * escape
    )
    target = jnp.where(jnp.any(escape != 0), kicked, target)
    length = jnp.sqrt(jnp.sum(metric * (target - x) ** 2))
    return jnp.where(length > radius, x + radius / length * (target - x), target)
