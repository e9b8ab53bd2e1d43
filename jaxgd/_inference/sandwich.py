"""Covariance by formula: the inverse Hessian on each side of the variance of the gradient."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.errors import listed
from jaxgd._inference.estimation import CovarianceEstimate, Estimation, blank_out, geometric_means
from jaxgd._inference.inverse import undetermined
from jaxgd._inference.moments import cluster_scores


class _Meat(NamedTuple):
    """The middle of the sandwich."""

    variance: np.ndarray  # of the gradient of the mean loss
    freedom: float | np.ndarray  # of Student's t
    description: str


def by_formula(estimation: Estimation) -> CovarianceEstimate:
    """Return H^-1 M H^-1, where H is the Hessian and M is the "meat" that `estimation.cov` names."""
    meat = {"classical": _classical, "robust": _robust, "cluster": _clustered}[estimation.cov](estimation)
    if estimation.uses_residuals and estimation.residual_freedom <= 0:
        size = len(estimation.names)
        nothing = np.full((size, size), np.nan)
        return CovarianceEstimate("There are no more rows than parameters, so no standard errors.", nothing)
    bread = estimation.reported(estimation.problem.to_user(estimation.inverse.matrix))
    covariance = bread.T @ meat.variance @ bread
    flat = undetermined(estimation.problem, estimation.inverse.flat)
    unknown = estimation.reported_mask((estimation.unknown | flat) & ~estimation.fixed)
    if unknown.any() and not (estimation.training_data.dependent or estimation.training_data.unbounded):
        estimation.notes.append(f"The data does not determine {estimation.named(unknown)}.")
    blank_out(covariance, unknown)
    if estimation.window is None:
        return CovarianceEstimate(f"Standard errors: {meat.description}.", covariance, meat.freedom)
    freedom = np.minimum(meat.freedom, estimation.window_rows / 2)
    fewest = np.min(freedom, where=~unknown, initial=np.inf)
    note = (
        f"Standard errors: {meat.description}. The Hessian is Powell's, from the rows within {estimation.window:.3g} "
        f"of a kink, which leaves t as few as {fewest:,.0f} degrees of freedom."
    )
    return CovarianceEstimate(note, covariance, freedom)


def _clustered(estimation: Estimation) -> _Meat:
    """CR1: the outer products of the G clusters' scores, times G / (G - 1) * (n - 1) / (n - k)."""
    assert estimation.clusters is not None
    count = int(estimation.clusters.max()) + 1
    correction = count / (count - 1) * (estimation.rows - 1) / geometric_means(estimation.freedom_by_parameter)
    scores = cluster_scores(estimation.problem, estimation.x, estimation.clusters)
    description = f"cluster-robust, {count:,} clusters; t on {count - 1:,} degrees of freedom"
    return _Meat(scores * correction / estimation.totals["weight"] ** 2, count - 1, description)


def _robust(estimation: Estimation) -> _Meat:
    """HC0: the outer products of the rows' scores. For least squares HC1, which is that times n / (n - k)."""
    scores = estimation.matrix("scores") / estimation.totals["weight"]
    if estimation.spec.loss_is_quadratic():
        correction = estimation.rows / geometric_means(estimation.freedom_by_parameter)
        return _Meat(scores * correction, np.inf, "robust (sandwich, HC1)")
    return _Meat(scores, np.inf, "robust (sandwich, HC0)")


def _classical(estimation: Estimation) -> _Meat:
    """The information matrix, times Pearson's estimate of the dispersion if the loss has one."""
    information = estimation.matrix("information") / estimation.totals["weight"]
    if (known := estimation.training_data.known_errors) is not None:
        return _Meat(information * known.variance, np.inf, "from sigma as it was given, not rescaled by chi-squared")
    if not estimation.is_dispersed:
        reading = "" if estimation.loss.likelihood else ", reading the loss as a negative log-likelihood"
        return _Meat(information, np.inf, f"classical{reading}")
    dispersion = estimation.dispersion
    outputs = len(dispersion)
    if outputs == 1:
        variance = information * dispersion
    else:  # the outputs' residuals are correlated, which gives the entries of X'WX (Kronecker product) Sigma
        curvature = estimation.totals["curvature"]
        scale = np.sqrt(curvature / curvature[0])
        sigma = dispersion * np.outer(scale, scale)
        gram = estimation.information_of_first_output() / estimation.totals["weight"]
        column, output = estimation.spec.layout.places
        variance = gram[np.ix_(column, column)] * sigma[np.ix_(output, output)]
    estimates = listed(f"{each:.6g}" for each in dispersion.diagonal())
    freedom = estimation.freedom_by_parameter
    shown = listed(f"{each:,.10g}" for each in (estimation.freedom_by_output if np.ndim(freedom) else [freedom]))
    return _Meat(variance, freedom, f"classical, dispersion {estimates}; t on {shown} degrees of freedom")
