"""Whether a point is optimal, by its curvature. A small gradient alone does not show it."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.progress import QUIET
from jaxgd._core.protocols import Objective, evaluate
from jaxgd._solvers.base import State
from jaxgd._solvers.loop import drive
from jaxgd._solvers.newton import Newton

DENSE_LIMIT = 2048  # the most parameters for which a Hessian is formed unasked
NEWTON_LIMIT = 4 * DENSE_LIMIT  # and when one is needed
NARROW = 256  # up to this many parameters, a Hessian costs too little to be worth avoiding
_CG_STEPS = 40


class Verdict(NamedTuple):
    value: float
    optimality: float  # the relative gap
    within_noise: bool  # the gap is below the rounding in the value
    escape: Array | None  # a point to go on from, if the curvature is negative in some direction
    newton: State | None = None


def certify(objective: Objective, params: np.ndarray, tol: float, dense: bool, scales: Array = 1.0) -> Verdict:
    """`scales` is a guess at the inverse Hessian's diagonal, used when `dense` is false."""
    if not dense:
        return _by_products(objective, params, tol, np.asarray(scales))
    state = newton_at(objective, params, tol, exact=True)
    gauges = state.memory.gauges
    optimality, escape = float(state.optimality), None
    if gauges.bent:
        optimality, escape = _ratio(gauges.gap, gauges.room), np.asarray(state.query.params)
    return Verdict(float(state.value), optimality, bool(gauges.gap <= gauges.noise), escape, state)


def newton_at(objective: Objective, params: np.ndarray, tol: float, exact: bool) -> State:
    """Newton's state after one evaluation. Unless `exact`, a Hessian that the objective holds will do."""
    start = Newton().init(params)
    start = start._replace(query=start.query._replace(refresh=np.bool_(exact)))
    return drive(Newton(), objective, start, 0, tol, QUIET)[0]


def _ratio(gap: float, room: float) -> float:
    return 0.0 if gap == 0 else float(gap / room) if room > 0 else np.inf


def _by_products(objective: Objective, params: np.ndarray, tol: float, scales: np.ndarray) -> Verdict:
    """Conjugate gradients on the Newton system. Each step raises a lower bound on the gap."""
    evaluation, penalty = evaluate(objective, params), objective.goal.penalty
    slope = np.asarray(penalty.slope(params, evaluation.gradient)) if penalty else evaluation.gradient
    free = np.asarray(penalty.free(params, slope)) if penalty else True

    def curve(vector: Array) -> np.ndarray:
        return np.asarray(objective.curve(params, vector))

    # With a ridge on all but the intercepts, the residual bounds what is left of the gap from above.
    least, most = objective.goal.least_curvature, None
    if least is not None and np.count_nonzero(least) > 0.99 * len(params):
        most = np.where(least > 0, 1 / np.maximum(least, 1e-300), 30 * scales)

    def explore(residual: np.ndarray, enough: float) -> tuple[float, np.ndarray | None]:
        gap, direction = 0.0, scales * residual
        size = initial = np.sum(residual * direction)
        for _ in range(_CG_STEPS):
            if not size > 1e-8 * initial:
                return gap, None
            if gap > enough:
                break
            if most is not None and (bound := gap + np.sum(most * residual**2) / 2) <= tol * room:
                return bound, None
            turn = curve(direction) * free
            curvature = np.sum(direction * turn)
            if curvature < -1e-8 * np.sum(np.abs(direction * turn)):
                return gap, direction
            if not curvature > 0:
                return np.inf, None
            gap += size**2 / curvature / 2
            residual = residual - size / curvature * turn
            size, previous = np.sum(scales * residual**2), size
            direction = scales * residual + size / previous * direction
        return 10 * gap, None  # unfinished, so the bound may be well short

    room = float(objective.goal.room(params, evaluation, curve))
    gap, downward = explore(slope, (1e3 if most is None else 1) * max(tol * room, evaluation.noise))
    if downward is None and gap <= max(tol * room, evaluation.noise) and not objective.goal.convex:
        # The gradient may have no part along the way off a saddle; a random vector has.
        downward = explore(np.random.default_rng(0).standard_normal(len(params)) * free / scales**0.5, np.inf)[1]
    escape = None
    if downward is not None:
        step = downward * (0.01 * max(np.abs(params).max(), 1) / np.abs(downward).max())
        step = -step if np.sum(step * slope) > 0 else step
        escape = np.asarray(penalty.move(params, step, -step))
    return Verdict(float(evaluation.value), _ratio(gap, room), bool(gap <= evaluation.noise), escape)


def equilibrate(objective: Objective, params: np.ndarray) -> np.ndarray:
    """About the inverse Hessian's diagonal: the squared scales that give all its rows one length.

    Each product with random signs halves the logarithm of the error; the last few average out the noise.
    """
    random, scales = np.random.default_rng(0), np.ones(len(params))
    for probes in (1, 1, 1, 2, 2, 2, 3, 4):
        signs = (2.0 * random.integers(0, 2, len(params)) - 1 for _ in range(probes))
        squares = sum((scales * np.asarray(objective.curve(params, scales * each))) ** 2 for each in signs)
        scales = scales * np.where((squares > 0) & (squares < np.inf), squares / probes, 1) ** -0.25
    return scales**2


def stiffest(objective: Objective, params: np.ndarray) -> tuple[float, int]:
    """The Hessian's largest eigenvalue, and the parameter that has most to do with it."""
    vector, size = np.random.default_rng(0).standard_normal(len(params)), 0.0
    for _ in range(100):
        vector = np.asarray(objective.curve(params, vector))
        size, previous = float(np.linalg.norm(vector)), size
        if not 0 < size < np.inf or abs(size - previous) <= 1e-5 * size:
            break
        vector = vector / size
    return size, int(np.abs(vector).argmax())
