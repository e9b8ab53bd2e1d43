"""Measures of fit: the log-likelihood, AIC, R^2 and the dispersion."""

from typing import NamedTuple

import numpy as np

from jaxgd.inference.inquiry import Inquiry
from jaxgd.inference.moments import log_likelihood

# Residuals whose mean is a millionth of their size or less sum to zero by construction, not by chance.
_ZERO_MEAN_SQUARED = 1e-12


class Measures(NamedTuple):
    """Fields of a `Summary`. Each number is None where it has no meaning."""

    loglik: float | None
    aic: float | None
    r2: float | None
    r2_about_zero: bool
    dispersion: float | None


def measures(inquiry: Inquiry) -> Measures:
    converged = inquiry.evidence.outcome.converged
    r2, about_zero = _r_squared(inquiry) if _is_least_squares(inquiry) else (np.nan, False)
    loglik = _log_likelihood(inquiry) if converged else np.nan
    aic = np.nan if inquiry.penalised else 2 * (inquiry.rank - loglik)
    has_dispersion = converged and inquiry.loss.likelihood is not None and inquiry.kernel.pearson
    dispersion = inquiry.dispersion.item() if has_dispersion and inquiry.spec.layout.outputs == 1 else np.nan
    return Measures(_finite(loglik), _finite(aic), _finite(r2), about_zero, _finite(dispersion))


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def _is_least_squares(inquiry: Inquiry) -> bool:
    return inquiry.loss.is_built_in and inquiry.loss.name == "squared" and inquiry.spec.layout.outputs == 1


def _r_squared(inquiry: Inquiry) -> tuple[float, bool]:
    """Return 1 - RSS / TSS, and whether the total is taken about zero for want of a constant in the model."""
    totals = inquiry.totals
    weight = totals["weight"]
    # The residuals also sum to zero when the columns hold a constant between them.
    sums_to_zero = not inquiry.is_exact and totals["slope"] ** 2 < _ZERO_MEAN_SQUARED * weight * totals["value"]
    about_zero = not (inquiry.evidence.has_constant() or sums_to_zero)
    centre = -inquiry.kernel.level if about_zero else totals["y"] / weight  # y is summed less `level`
    total = totals["y^2"] - 2 * centre * totals["y"] + centre**2 * weight
    if total <= weight * inquiry.rounding[0] ** 2:  # y is constant
        return np.nan, False
    return 1 - 2 * totals["value"] / total, about_zero


def _log_likelihood(inquiry: Inquiry) -> float:
    """Return the log-likelihood with all its constants, or NaN.

    As in statsmodels, a normal variance is the maximum-likelihood one, and any other dispersion is Pearson's.
    """
    likelihood, totals, counts = inquiry.loss.likelihood, inquiry.totals, inquiry.options.counts
    if likelihood is None or (likelihood.dispersed and (inquiry.is_exact or inquiry.residual_freedom <= 0)):
        return np.nan  # with no residual, the density has no upper bound
    if _is_least_squares(inquiry):
        variance = 2 * totals["value"] / inquiry.rows
        log_precisions = 0 if counts else totals["log weight"]
        return (log_precisions - inquiry.rows * (np.log(2 * np.pi * variance) + 1)) / 2
    loglik = -(totals["value"] + totals.get("constant", np.nan))
    if np.isfinite(loglik) or likelihood.log_density is None:
        return loglik
    dispersion = inquiry.dispersion.item() if likelihood.dispersed else 1.0
    return log_likelihood(inquiry.problem, inquiry.x, likelihood.log_density, dispersion, counts)
