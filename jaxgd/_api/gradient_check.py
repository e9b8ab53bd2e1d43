"""`check_gradient`: autodiff against an independent answer."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.backend import Array, PyTree, Scalar
from jaxgd._core.errors import InputError
from jaxgd._core.jit import double_precision, jit
from jaxgd._objectives.flat import Flat

# The largest relative error that passes.
_DIFFERENCES_TOLERANCE = 1e-6
_REFERENCE_TOLERANCE = 1e-9  # a hand-derived gradient differs by rounding alone

_GRADIENT_ROUNDING = 1e-13  # relative to the terms that a gradient sums: some hundreds of float64's epsilon
_VALUE_ROUNDING = 1e-15  # relative to the function's value: a few of float64's epsilon
_NUDGE = 1e-3  # the relative move in the parameters that stops those terms from cancelling

# The steps of the finite differences, longest first, relative to the parameter. Powers of two are added exactly.
_STEP_RATIO = 4.0
_RELATIVE_STEPS = _STEP_RATIO ** np.arange(6, -22, -1)
_ERROR_SAFETY = 10  # an estimate of an error is multiplied by this, to serve as a bound
_AGREEMENT = 1e-4  # two estimates of a slope agree within this relative difference, beyond their errors
_AGREEING_STEPS = 12  # an estimate is trusted if it agrees with so many, from its own step down


@dataclass(frozen=True)
class GradientReport:
    """What `check_gradient` found. The two gradients have the structure of the parameters."""

    ok: bool
    max_error: float  # relative, for the worst parameter
    worst: str  # that parameter
    autodiff: PyTree
    reference: PyTree

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "WRONG"
        return f"gradient {verdict}: largest relative error {self.max_error:.1e}, at {self.worst}"


def check_gradient(
    fun: Callable[..., Scalar], params: PyTree, *, args: tuple = (), reference: PyTree | Callable[..., PyTree] = None
) -> GradientReport:
    """Compare `jax.grad(fun)` at `params` with `reference`, or else with finite differences.

    `reference` is a hand-derived gradient: its value, or a function of `(params, *args)`.

    >>> import jaxgd
    >>> jaxgd.check_gradient(lambda x: x**3, 2.0, reference=lambda x: 3 * x**2).ok
    True
    >>> jaxgd.check_gradient(lambda x: x**3, 2.0, reference=lambda x: 2 * x**2).ok
    False
    """
    with double_precision():
        function, flat = Flat.of("fun", fun, params, args)
        function.require_scalar()
        packing = function.packing
        autodiff = np.asarray(_gradient(function, flat))
        if reference is None:
            expected, uncertainty = _finite_differences(function, np.asarray(flat))
            tolerance = _DIFFERENCES_TOLERANCE
        else:
            given = reference(packing.unpack(flat.copy()), *args) if callable(reference) else reference
            expected = _flat_reference(given, function, flat.size)
            # At a minimum both gradients are the rounding left when large terms cancel.
            uncertainty = _GRADIENT_ROUNDING * np.nan_to_num(np.asarray(_term_size(function, flat)), posinf=0)
            tolerance = _REFERENCE_TOLERANCE
    errors = _relative_errors(autodiff, expected, uncertainty, tolerance)
    worst = int(errors.argmax())
    max_error = float(errors[worst])
    return GradientReport(
        ok=max_error <= tolerance,
        max_error=max_error,
        worst=packing.name(worst),
        autodiff=packing.unpack(autodiff),
        reference=packing.unpack(expected),
    )


def _flat_reference(gradient: PyTree, function: Flat, n_params: int) -> np.ndarray:
    """Return the user's gradient as one vector."""
    leaves = function.packing.structure.flatten_up_to(gradient)
    flat = np.asarray(function.packing.join([real_array("reference", leaf).ravel() for leaf in leaves]), np.float64)
    if flat.size != n_params:
        raise InputError(f"reference has {flat.size} numbers for {n_params} parameters")
    return flat


def _relative_errors(
    autodiff: np.ndarray, expected: np.ndarray, uncertainty: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return each entry's relative error, on a scale such that a difference within `uncertainty` passes."""
    with np.errstate(invalid="ignore"):
        scale = np.maximum(np.maximum(np.abs(autodiff), np.abs(expected)), uncertainty / tolerance)
        errors = np.where(autodiff == expected, 0, np.abs(autodiff - expected) / scale)
    return np.where(np.isfinite(autodiff) & np.isfinite(errors), errors, np.inf)


@jit
def _gradient(function: Flat, flat: Array) -> jax.Array:
    return jax.grad(lambda flat: function(flat).sum())(flat)


@jit
def _term_size(function: Flat, flat: Array) -> jax.Array:
    """Estimate the size of the terms that the gradient sums, as its change per relative change in the parameters."""
    irregular_direction = np.cos(np.arange(len(flat)))
    nearby = _gradient(function, flat * (1 + _NUDGE * irregular_direction))
    return (1 / _NUDGE) * jnp.abs(nearby - _gradient(function, flat))


@jit
def _values(function: Flat, flat: Array, index: int, moves: Array) -> jax.Array:
    """Return the function's value with each of `moves` added to one parameter."""
    return jax.lax.map(lambda move: function(jnp.asarray(flat).at[index].add(move)).sum(), moves)


def _finite_differences(function: Flat, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient by finite differences, and a bound on each entry's error.

    No one step suits all scales, so each entry is the steadiest of the estimates from many.
    """
    gradient = np.empty_like(flat)
    error_bounds = np.empty_like(flat)
    for index, value in enumerate(flat):
        nearest_power_of_two = 2.0 ** np.round(np.log2(abs(value) or 1))
        steps = nearest_power_of_two * _RELATIVE_STEPS
        ahead, behind = np.asarray(_values(function, flat, index, np.r_[steps, -steps])).reshape(2, -1)
        with np.errstate(invalid="ignore", over="ignore"):
            slopes, errors = _richardson(ahead, behind, steps)
            best = _steadiest(slopes, errors)
        gradient[index] = slopes[best]
        error_bounds[index] = _ERROR_SAFETY * errors[best]
    return gradient, error_bounds


def _richardson(ahead: np.ndarray, behind: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a slope by Richardson extrapolation, and an estimate of its error, for each step but the first two.

    The central difference D(h) = (f(x + h) - f(x - h)) / 2h has an error of order h^2. With r the ratio of the steps,

        R(h) = (r^2 D(h) - D(r h)) / (r^2 - 1)

    has one of order h^4. It is estimated as |R(h) - R(r h)|, plus the rounding of f divided by h.
    """
    central = (ahead - behind) / (2 * steps)
    extrapolated = (_STEP_RATIO**2 * central[1:] - central[:-1]) / (_STEP_RATIO**2 - 1)
    truncation = np.abs(np.diff(extrapolated))
    rounding = _VALUE_ROUNDING * (np.abs(ahead) + np.abs(behind))[2:] / steps[2:]
    return extrapolated[1:], np.nan_to_num(truncation + rounding, nan=np.inf, posinf=np.inf)


def _steadiest(slopes: np.ndarray, errors: np.ndarray) -> int:
    """Return the index of the slope with the least error, among those that shorter steps bear out.

    Steps so long that they miss the local shape can agree with each other, but not with short ones.
    """
    differences = np.abs(slopes[:, None] - slopes)
    allowed = _ERROR_SAFETY * (errors[:, None] + errors) + _AGREEMENT * np.abs(slopes)
    agrees = (differences <= allowed) | ~np.isfinite(errors)
    trusted = np.array([agrees[k, k : k + _AGREEING_STEPS].all() for k in range(len(errors))])
    return int(np.where(trusted, errors, np.inf).argmin())
