"""Log-densities whose normalising constant depends on a row's weight or on the dispersion.

A fit never needs that constant, but a log-likelihood does. Each function takes one row's
`eta`, `y` and `precision`, which is the row's weight divided by the dispersion.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp

from jaxgd._core.backend import Array, Scalar

# A proportion that was saved with three decimals is off by half of this.
_PROPORTION_ROUNDING = 1e-3
_MOST_SLACK = 0.25  # of a success, so that the test can fail however many trials there are
# From here the saddlepoint expansion is exact to 1e-9, while the exact formulas begin to cancel.
_SADDLEPOINT_PRECISION = 1e4
_SERIES_TERMS = 48  # with at most three to a standard deviation, they cover eight on each side of the peak
_TERMS_PER_DEVIATION = 1.5  # the fewest with which the trapezoidal rule sums a bell to rounding
# The midpoint rule for Zolotarev's integral, in u, where angle = 2 arctan(sinh(u) / _STRETCH).
_QUADRATURE_NODES = 512
_STRETCH = 100
_LAST_U = 36  # where the angle is pi to 13 digits


def binomial(loss: Callable[[Array, Array], Array], eta: Array, y: Array, trials: Array) -> Array:
    """Return log C(n, n y) - n loss(eta, y) for n `trials`; NaN unless n and n y are whole numbers."""
    successes = trials * y
    slack = jnp.minimum(_PROPORTION_ROUNDING * trials, _MOST_SLACK)
    whole = jnp.isclose(trials, jnp.round(trials)) & (jnp.abs(successes - jnp.round(successes)) <= slack)
    log_ways = gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)
    log_ways = jnp.where((y == 0) | (y == 1), 0, jnp.where(whole, log_ways, jnp.nan))
    return log_ways - trials * loss(eta, y)


def gamma(eta: Array, y: Array, precision: Array) -> Array:
    """Return the log-density of a gamma variable with mean exp(eta) and shape `precision`."""
    log_ratio = jnp.log(y) - eta
    at_mean = precision * (jnp.log(precision) - 1) - gammaln(precision)
    half_deviance = jnp.expm1(log_ratio) - log_ratio
    return _or_saddlepoint(at_mean, 2.0, precision) - precision * half_deviance - jnp.log(y)


def compound_poisson(power: Array, eta: Array, y: Array, precision: Array) -> Array:
    """Return the Tweedie log-density for 1 < power < 2, or at y = 0 the log-probability."""
    at_zero = -precision * jnp.exp((2 - power) * eta) / (2 - power)
    return jnp.where(y > 0, _tweedie(_poisson_gamma_series, power, eta, y, precision), at_zero)


def tilted_stable(power: Array, eta: Array, y: Array, precision: Array) -> Array:
    """Return the Tweedie log-density for power > 2."""
    return _tweedie(_zolotarev_integral, power, eta, y, precision)


def _tweedie(at_one: Callable[[Array, Array], Array], power: Array, eta: Array, y: Array, precision: Array) -> Array:
    """Reduce the density to that at y = mean = 1, which `at_one(power, k)` gives as a logarithm.

    A Tweedie family is closed under scaling, so with k = precision * y^(2 - power) and d the unit
    deviance, f(y; mean, precision) = f(1; 1, k) exp(-k d(1, mean / y) / 2) / y.
    """
    log_ratio = jnp.log(y) - eta
    scaled_precision = precision * y ** (2 - power)
    half_deviance = jnp.expm1((power - 1) * log_ratio) / (power - 1) - jnp.expm1((power - 2) * log_ratio) / (power - 2)
    at_mean = _or_saddlepoint(at_one(power, scaled_precision), power, scaled_precision)
    return at_mean - scaled_precision * half_deviance - jnp.log(y)


def _or_saddlepoint(exact: Array, power: Scalar, precision: Array) -> Array:
    """Return log f(1; 1, precision): `exact`, or at high precision its saddlepoint expansion to second order."""
    expansion = jnp.log(precision / (2 * np.pi)) / 2 + power * (power - 3) / (24 * precision)
    return jnp.where(precision > _SADDLEPOINT_PRECISION, expansion, exact)


def _poisson_gamma_series(power: Array, precision: Array) -> Array:
    """Sum Poisson(j) times the density at 1 of j gamma variables (the series of Dunn and Smyth, 2005).

    The terms form a bell about j = the Poisson mean. Where it is wide, the trapezoidal rule
    on every few terms gives the sum to rounding, so each row takes the same number of them.
    """
    expected_count = precision / (2 - power)
    shape = (2 - power) / (power - 1)
    rate = precision / (power - 1)
    deviation = jnp.sqrt(expected_count * (power - 1))
    stride = jnp.maximum(1, jnp.floor(deviation / _TERMS_PER_DEVIATION))
    first = jnp.maximum(1, jnp.round(expected_count) - _SERIES_TERMS // 2 * stride)
    counts = first + stride * np.arange(_SERIES_TERMS)
    log_poisson = counts * jnp.log(expected_count) - expected_count - gammaln(counts + 1)
    log_gamma = counts * shape * jnp.log(rate) - rate - gammaln(counts * shape)
    return logsumexp(log_poisson + log_gamma) + jnp.log(stride)


def _zolotarev_integral(power: Array, precision: Array) -> Array:
    """Integrate Zolotarev's formula for the positive stable law of index a = (power - 2) / (power - 1).

    With L = precision / ((power - 1) (power - 2)), and B Zolotarev's function over its value at 0,

        f(1; 1, precision) = (power - 2) / pi * integral over (0, pi) of L B exp(-L (B - 1)).

    The peak lies near 0 for a large L and near pi for a small one. The substitution
    angle = 2 arctan(sinh(u) / _STRETCH) widens both ends for the midpoint rule in u.
    """
    index = (power - 2) / (power - 1)
    tilt = precision / ((power - 1) * (power - 2))
    step = _LAST_U / _QUADRATURE_NODES
    u = step * (np.arange(_QUADRATURE_NODES) + 0.5)
    tangent = np.sinh(u) / _STRETCH
    angle = 2 * np.arctan(tangent)
    sine = 2 * tangent / (1 + tangent**2)
    node_weights = step * np.cosh(u) / (_STRETCH / 2) / (1 + tangent**2)  # step * d(angle)/du
    log_b = (power - 2) * jnp.log(jnp.sin(index * angle) / (index * sine))
    log_b += jnp.log(jnp.sin((1 - index) * angle) / ((1 - index) * sine))

    def add_node(total: Array, node: tuple[Array, Array, Array]) -> tuple[Array, None]:
        weight, log_b, b_less_one = node
        return total + weight * jnp.exp(log_b - tilt * b_less_one), None

    integral, _ = jax.lax.scan(add_node, 0 * tilt, (node_weights, log_b, jnp.expm1(log_b)))
    return jnp.log((power - 2) / np.pi * tilt * integral)
