"""Measures of fit: the log-likelihood, AIC, R^2 and the dispersion."""

from typing import NamedTuple

import numpy as np

from jaxgd._fitting.curve_points import KnownErrors
from jaxgd._inference.estimation import Estimation
from jaxgd._inference.moments import log_likelihood

# Residuals whose mean is a millionth of their size or less sum to zero by construction, not by chance.
_ZERO_MEAN_SQUARED = 1e-12


class Measures(NamedTuple):
    """Fields of a `Summary`. Each number is None where it has no meaning."""

    loglik: float | None
    aic: float | None
    r2: float | None
    r2_about_zero: bool
    dispersion: float | None
    chi2: float | None = None


def measures(estimation: Estimation) -> Measures:
    """Return the measures of fit that have a meaning for this loss and penalty."""
    converged = estimation.training_data.run.converged
    if (known := estimation.training_data.known_errors) is not None:
        return _with_known_errors(estimation, known)
    r2, about_zero = _r_squared(estimation) if _is_least_squares(estimation) else (np.nan, False)
    loglik = _log_likelihood(estimation) if converged else np.nan
    aic = np.nan if estimation.penalised else 2 * (estimation.rank - loglik)
    has_dispersion = converged and estimation.loss.likelihood is not None and estimation.kernel.pearson
    dispersion = estimation.dispersion.item() if has_dispersion and estimation.spec.layout.n_outputs == 1 else np.nan
    return Measures(_finite(loglik), _finite(aic), _finite(r2), about_zero, _finite(dispersion))


def _with_known_errors(estimation: Estimation, known: KnownErrors) -> Measures:
    """Return chi-squared, and the normal likelihood with the given covariance."""
    chi2 = 2 * estimation.totals["value"] / known.variance
    loglik = -(chi2 + known.log_determinant + estimation.rows * np.log(2 * np.pi)) / 2
    aic = np.nan if estimation.penalised else 2 * (estimation.rank - loglik)
    reduced = chi2 / estimation.residual_freedom if estimation.residual_freedom > 0 else np.nan
    return Measures(_finite(loglik), _finite(aic), None, False, _finite(reduced), _finite(chi2))


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def _is_least_squares(estimation: Estimation) -> bool:
    return estimation.loss.is_built_in and estimation.loss.name == "squared" and estimation.spec.layout.n_outputs == 1


def _r_squared(estimation: Estimation) -> tuple[float, bool]:
    """Return 1 - RSS / TSS, and whether the total is taken about zero for want of a constant in the model."""
    totals = estimation.totals
    weight = totals["weight"]
    # The residuals also sum to zero when the columns hold a constant between them.
    sums_to_zero = not estimation.is_exact and totals["slope"] ** 2 < _ZERO_MEAN_SQUARED * weight * totals["value"]
    about_zero = not (estimation.training_data.has_constant() or sums_to_zero)
    centre = -estimation.kernel.level if about_zero else totals["y"] / weight  # y is summed less `level`
    total = totals["y^2"] - 2 * centre * totals["y"] + centre**2 * weight
    if total <= weight * estimation.rounding[0] ** 2:  # y is constant
        return np.nan, False
    return 1 - 2 * totals["value"] / total, about_zero


def _log_likelihood(estimation: Estimation) -> float:
    """Return the log-likelihood with all its constants, or NaN.

    As in statsmodels, a normal variance is the maximum-likelihood one, and any other dispersion is Pearson's.
    """
    likelihood = estimation.loss.likelihood
    totals = estimation.totals
    counts = estimation.options.counts
    if likelihood is None or (likelihood.dispersed and (estimation.is_exact or estimation.residual_freedom <= 0)):
        return np.nan  # with no residual, the density has no upper bound
    if _is_least_squares(estimation):
        variance = 2 * totals["value"] / estimation.rows
        log_precisions = 0 if counts else totals["log weight"]
        return (log_precisions - estimation.rows * (np.log(2 * np.pi * variance) + 1)) / 2
    loglik = -(totals["value"] + totals.get("constant", np.nan))
    if np.isfinite(loglik) or likelihood.log_density is None:
        return loglik
    dispersion = estimation.dispersion.item() if likelihood.dispersed else 1.0
    return log_likelihood(estimation.problem, estimation.x, likelihood.log_density, dispersion, counts)
