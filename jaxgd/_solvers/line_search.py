"""Armijo's backtracking line search, one trial at a time.

A step s from x is accepted if f(x) - f(x + s) >= c1 * (-g's). A rejected one is shortened to the
minimum of the parabola through f(x), g's and f(x + s). See Nocedal and Wright, Numerical
Optimization, sections 3.1 and 3.5.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import limits
from jaxgd._core.backend import Array, Flag, Scalar, absolute, namespace, select
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status
from jaxgd._solvers.base import SolverState, norm

_ARMIJO = 1e-4  # c1, at its textbook value
# Multiples of a rejected step; the last is for a value of NaN.
_SHORTEST = 0.05
_LONGEST = 0.5
_BLIND = 0.1
# The rounding of a value is only an estimate. A rise of up to this many times it, or within its noise, is overruled
# by gradients that show nearly the decrease of a Newton step, which is half the linear prediction.
_ROUNDING_MARGIN = 1e3
_NEWTON_LIKE = 0.4
_AGREEMENT = 0.1  # between the decrease by values and that by gradients, for progress to count as real
_MOST_REJECTIONS = 60  # each at least halves the step, which is then below rounding
# Powers of the largest float. A value below minus the first, or a step beyond the second, is about to overflow.
_DIVERGENT_VALUE = 0.9
_DIVERGENT_STEP = 0.35
_FIRST_MOVE = 0.1  # of the parameters' size, for a solver that has seen no curvature yet


class Trial(NamedTuple):
    """The result of one trial step. `params`, `value` and `gradient` are of the point to go on from."""

    is_first: Flag
    accepted: Flag
    step: Array
    linear_decrease: Scalar  # -g's, with the change in the penalty
    actual_decrease: Scalar
    confirmed: Flag  # the values and the gradients agree on the decrease
    backtrack: Scalar  # the multiple of a rejected step to try next
    params: Array
    value: Scalar
    gradient: Array


def linear_decrease(x: Array, gradient: Array, point: Array, penalty: Nonsmooth) -> Scalar:
    """Return how much lower `point` is than x, by the tangent at x and the nonsmooth penalty."""
    return -(gradient * (point - x)).sum() - penalty.difference(x, point)


def armijo(state: SolverState, gradient: Array, evaluation: Evaluation, penalty: Nonsmooth, is_first: Flag) -> Trial:
    """Compare the point just evaluated with the current iterate, whose gradient is given."""
    xp = namespace(evaluation.gradient)
    step = state.query.params - state.params
    linear = linear_decrease(state.params, gradient, state.query.params, penalty)
    by_values = state.value - evaluation.value
    # The trapezoid rule on the gradients stays informative long after the change in value is lost in rounding.
    by_gradients = linear - ((evaluation.gradient - gradient) * step).sum() / 2
    is_lost = absolute(by_values) <= evaluation.rounding + evaluation.quadrature_error
    may_mislead = (by_values < 0) & (-by_values <= _ROUNDING_MARGIN * evaluation.rounding)
    if evaluation.noise is not None:
        may_mislead = may_mislead | (absolute(by_values - by_gradients) <= evaluation.noise)
    actual = xp.where(is_lost | (may_mislead & (by_gradients >= _NEWTON_LIKE * linear)), by_gradients, by_values)

    finite = xp.isfinite(evaluation.value) & xp.isfinite(evaluation.gradient).all()
    accepted = finite & (is_first | (actual > _ARMIJO * xp.maximum(linear, 0)))
    confirmed = abs(by_values - by_gradients) < _AGREEMENT * abs(by_gradients)
    vertex = linear / (2 * (linear - actual))
    backtrack = xp.where(finite & (vertex > 0), xp.minimum(xp.maximum(vertex, _SHORTEST), _LONGEST), _BLIND)
    reached = (state.query.params, evaluation.value, evaluation.gradient)
    kept = select(accepted, reached, (state.params, state.value, gradient))
    return Trial(is_first, accepted, step, linear, actual, confirmed, backtrack, *kept)


def status_after(trial: Trial, evaluation: Evaluation, following: Array, rejections: Scalar) -> Array:
    """Return RUNNING, unless the search can go no further from here."""
    xp = namespace(following)
    largest = float(limits(following.dtype).max)
    is_vast_step = trial.accepted & (absolute(trial.step).max() > largest**_DIVERGENT_STEP)
    unbounded = is_vast_step | (evaluation.value < -(largest**_DIVERGENT_VALUE))
    stalled = (following == trial.params).all() | (rejections > _MOST_REJECTIONS) | ~xp.isfinite(following).all()
    status = xp.where(unbounded, Status.UNBOUNDED, xp.where(stalled, Status.STALLED, Status.RUNNING))
    return xp.where(trial.is_first & ~trial.accepted, Status.BAD_START, status).astype(np.int32)


def first_rate(x: Array, subgradient: Array) -> Array:
    """Return the multiple of the gradient to try first."""
    rate = _FIRST_MOVE * jnp.maximum(norm(x), 1) / norm(subgradient)
    return jnp.where(jnp.isfinite(rate), rate, 1)
