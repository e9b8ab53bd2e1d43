"""The test of optimality, which every solver and route shares.

A point is optimal if the gap f - f* is at most `tol` times a scale that does not depend on units. The
quadratic model predicts a gap of g' H^-1 g / 2, half the squared Newton decrement (Boyd and Vandenberghe,
Convex Optimization, section 9.5). A small gradient alone shows nothing, since H may be small too.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, Flag, Scalar, namespace, safe_divide
from jaxgd._core.result import Status, has_failed

_VALUE_ROUNDING = 1e-13
_IDLE_STEPS = 5  # in which the gap has not halved; then rounding is all that moves the iterate


def relative_gap(gap_bound: Scalar, step: Array, diagonal: Array, tolerance_scale: Scalar) -> Array:
    """Return the number that is compared with `tol`, given Newton's step and the Hessian's diagonal."""
    step_bound = tolerances.STEP_WEIGHT * (diagonal * step**2).sum()
    return safe_divide(namespace(step).maximum(gap_bound, step_bound), tolerance_scale)


def is_optimal(optimality: Scalar, status: Status | Array, tol: Scalar) -> Flag:
    """Return whether the relative gap is within `tol`, or the solver has gone as far as rounding allows."""
    return (~has_failed(status) & (optimality <= tol)) | (status == Status.CONVERGED)


def has_risen(value: float, last_value: float, dispersion: float) -> bool:
    """Return whether a step has raised the value by more than rounding, or made it NaN, and so should be halved."""
    return not value < last_value + _VALUE_ROUNDING * (abs(last_value) + dispersion)


def explained_or_dispersion(
    hessian: Array, x: Array, coef: slice | np.ndarray, intercepts: slice | np.ndarray, dispersion: float
) -> float:
    """Return what the columns explain by a quadratic model, f(intercepts alone) - f; or the dispersion, if smaller."""
    effects = np.zeros(len(x))
    effects[coef] = x[coef]
    product = hessian @ effects
    by_intercepts = product[intercepts] ** 2 @ (1 / hessian.diagonal()[intercepts])
    explained = float(effects @ product - by_intercepts) / 2
    return min(dispersion, max(explained, epsilon(hessian) ** 0.5 * dispersion))


class Progress(NamedTuple):
    """How long ago the gap last halved."""

    marked_gap: Scalar  # what it was then
    idle_steps: Scalar

    def after(self, gap: Scalar, is_real: Flag) -> "Progress":
        """Count one more step. `is_real` says that it made progress, however slow."""
        xp = namespace(gap)
        halved = gap < self.marked_gap / 2
        return Progress(xp.where(halved, gap, self.marked_gap), xp.where(halved | is_real, 0, self.idle_steps + 1))

    @property
    def is_idle(self) -> Flag:
        return namespace(self.idle_steps).greater_equal(self.idle_steps, _IDLE_STEPS)


def at_rounding_limit(status: Array, gap_is_negligible: Flag, is_idle: Flag) -> Array:
    """Return CONVERGED in place of `status` if a negligible gap has stopped falling."""
    has_stopped = (status == Status.STALLED) | ((status == Status.RUNNING) & is_idle)
    return namespace(status).where(gap_is_negligible & has_stopped, Status.CONVERGED, status).astype(np.int32)
