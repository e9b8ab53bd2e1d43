"""The tolerances that decide what a fit reports. Those that only choose a route are in `_fitting/cost_model`.

A pivot is the curvature that a parameter does not share with the others: the square of its diagonal
entry in a Cholesky factor. It is measured against the largest curvature that the parameter has had.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, Scalar

# The default gaps, f - f*, relative to the objective's `tolerance_scale`.
LINEAR_GAP = 1e-10  # about five digits of the coefficients, which Newton's last step doubles
FUNCTION_GAP = 1e-14  # a function has no noise to be compared with, so nearly all that float64 holds
CURVE_GAP = 1e-16  # Gauss-Newton converges linearly, so its last step gains fewer digits
MANY_CURVES_GAP = 1e-12  # 1e-4 standard errors, on curves of up to 5,000 points
KINKED_CURVE_GAP = 1e-10  # the bias of smoothing falls only linearly with the bandwidth
ROUNDING_LIMIT_GAP = 1e-40  # never met, so a run goes on until its gap stops falling

ROUNDING_ULPS = 4  # the rounding of a sum or a dot product, in units in the last place of its terms' total size
# A nearly singular Hessian allows a tiny gap far from the minimiser. So the step, measured with the
# Hessian's diagonal, must be short too, to within three digits of the gap.
STEP_WEIGHT = 1e-3
FAST_RATE = 0.2  # of one gap to the last. Under separation it is 1/e, and near a true minimum it tends to 0

SUSPECT_PIVOT = 1e-4  # below it, the normal equations lose four digits, so the columns are examined
SINGULAR_PIVOT = 1e-9  # below it, they lose more digits than another step can restore
VANISHED_CURVATURE = 1e-11  # an eigenvalue of the scaled Hessian; rounding alone gives 1e-16 times the parameters
FADED_CURVATURE = 1e-9  # of what a column of that size has at a typical row; a logistic eta of 20 leaves this
# Rows of slight weight or curvature add almost nothing to the gap, so only the step shows that their
# coefficient is unsettled. These two are in units of a typical working residual, which is 1 to 2 for a log link.
SETTLED_STEP = 1e-2  # Newton's last step leaves about the square of this
HESSIAN_RANGE = 1.0  # over this distance, such a link's curvature changes by a factor of e to e^2

# Conjugate gradients stop at a residual r with r' D^-1 r / SMALLEST_EIGENVALUE below the gap allowed, where
# D scales the Hessian to a unit diagonal. A smaller eigenvalue cannot be told from 0 by products in float64.
SMALLEST_EIGENVALUE = 1e-13
NEGLIGIBLE_SHARE = 1e-5  # of a direction's largest entry; the parameters with less are not named as part of it


# An adaptive solver's value jumps as its steps change, and its gradient leaves those changes out. This is the relative
# error that is allowed for in a function that may have one: the loosest tolerance that such solvers have by default.
ADAPTIVE_NOISE = 1e-3
_NOISE_FLOOR = 1e-8  # of a value's size: a gap that such a function may be left with, if no step lowers it


class Accuracy(NamedTuple):
    """How well a user's function is computed. The defaults are for one that is as good as its arguments."""

    epsilon: float = 0.0  # of the narrowest floats in it
    noise: float = 0.0

    def rounding(self, array: Array) -> float:
        """Return the relative rounding error of a sum in the function, at arguments of the type of `array`."""
        return ROUNDING_ULPS * max(self.epsilon, epsilon(array))

    def noise_floor(self, size: Scalar) -> Scalar:
        """Return the gap that noise may leave, given the change in value that the parameters' whole size makes."""
        return _NOISE_FLOOR * size if self.noise else 0.0


def rounding(array: Array) -> float:
    """Return the relative rounding error of a sum in the precision of `array`."""
    return ROUNDING_ULPS * epsilon(array)


def attainable(tolerance: float, array: Array, ulps: float) -> float:
    """Return a tolerance that was chosen for float64, raised to so many units in the last place of `array`."""
    return max(tolerance, ulps * epsilon(array))


def smallest_gap(array: Array) -> float:
    """Return the least relative gap to ask for in the precision of `array`: 4e-11 in float32."""
    return float(np.sqrt(epsilon(array)) * epsilon(array))
