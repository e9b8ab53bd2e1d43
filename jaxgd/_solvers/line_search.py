"""Whether to accept a trial point, and how far to back off if not."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import limits
from jaxgd._core.backend import Array, namespace, select
from jaxgd._core.nonsmooth import Penalty
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status
from jaxgd._solvers.base import State

SUFFICIENT = 1e-4  # the share of the promised decrease that a step must deliver


class Trial(NamedTuple):
    first: Array
    accepted: Array
    step: Array
    promised: Array  # the decrease to first order
    delivered: Array
    confirmed: Array  # the values and the gradients agree on that
    shorter: Array  # the multiple of a rejected step to try next
    # The point to go on from:
    params: Array
    value: Array
    gradient: Array


def judge(state: State, gradient: Array, evaluation: Evaluation, penalty: Penalty, first: Array) -> Trial:
    """Compare the point just evaluated with the current iterate, whose gradient is given."""
    xp = namespace(evaluation.gradient)
    step = state.query.params - state.params
    penalty_change = penalty.change(state.params, state.query.params)
    promised = -xp.sum(gradient * step) - penalty_change
    by_values = state.value - evaluation.value
    # Gradients stay informative long after the change in value is lost in rounding.
    by_gradients = -xp.sum((gradient + evaluation.gradient) * step) / 2 - penalty_change
    convincing = (by_gradients >= 0.4 * promised) & (by_values < 0) & (-by_values <= 1e3 * evaluation.noise)
    unclear = xp.abs(by_values) <= evaluation.noise + evaluation.inexact
    delivered = xp.where(unclear | convincing, by_gradients, by_values)
    finite = xp.isfinite(evaluation.value) & xp.isfinite(evaluation.gradient).all()
    accepted = finite & (first | (delivered > SUFFICIENT * xp.maximum(promised, 0)))
    confirmed = xp.abs(by_values - by_gradients) < 0.1 * xp.abs(by_gradients)
    parabola = promised / (2 * (promised - delivered))
    shorter = xp.where(finite & (parabola > 0), xp.clip(parabola, 0.05, 0.5), 0.1)
    reached = (state.query.params, evaluation.value, evaluation.gradient)
    kept = select(accepted, reached, (state.params, state.value, gradient))
    return Trial(first, accepted, step, promised, delivered, confirmed, shorter, *kept)


def status_after(trial: Trial, evaluation: Evaluation, following: Array, rejections: Array) -> Array:
    """RUNNING, unless the search can go no further from here."""
    xp = namespace(following)
    largest = float(limits(following.dtype).max)
    plunging = (evaluation.value < -(largest**0.9)) | (trial.accepted & (xp.abs(trial.step).max() > largest**0.35))
    stuck = (following == trial.params).all() | (rejections > 60) | ~xp.isfinite(following).all()
    status = xp.where(plunging, Status.UNBOUNDED, xp.where(stuck, Status.STALLED, Status.RUNNING))
    return xp.where(trial.first & ~trial.accepted, Status.BAD_START, status).astype(np.int32)
