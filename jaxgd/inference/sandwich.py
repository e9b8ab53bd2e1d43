"""Covariance by formula: the inverse Hessian on each side of the variance of the gradient."""

from typing import NamedTuple

import numpy as np

from jaxgd.errors import listed
from jaxgd.inference.inquiry import Errors, Inquiry
from jaxgd.inference.inverse import undetermined
from jaxgd.inference.moments import cluster_scores


class _Meat(NamedTuple):
    variance: np.ndarray  # of the gradient of the mean loss
    freedom: float  # of Student's t
    description: str


def by_formula(inquiry: Inquiry) -> Errors:
    """Return H^-1 M H^-1, where H is the Hessian and M is the "meat" that `inquiry.cov` names."""
    meat = {"classical": _classical, "robust": _robust, "cluster": _clustered}[inquiry.cov](inquiry)
    if inquiry.uses_residuals and inquiry.residual_freedom <= 0:
        nothing = np.full((len(inquiry.names),) * 2, np.nan)
        return Errors("There are no more rows than parameters, so no standard errors.", nothing)
    bread = inquiry.reported(inquiry.problem.leave(inquiry.inverse.matrix))
    covariance = bread.T @ meat.variance @ bread
    flat = undetermined(inquiry.problem, inquiry.inverse.flat)
    unknown = inquiry.reported_mask((inquiry.unknown | flat) & ~inquiry.fixed)
    if unknown.any() and not (inquiry.evidence.dependent or inquiry.evidence.unbounded):
        inquiry.notes.append(f"The data does not determine {inquiry.named(unknown)}.")
    covariance[unknown] = covariance[:, unknown] = np.nan
    return Errors(f"Standard errors: {meat.description}.", covariance, meat.freedom)


def _clustered(inquiry: Inquiry) -> _Meat:
    """CR1: the outer products of the G clusters' scores, times G / (G - 1) * (n - 1) / (n - k)."""
    assert inquiry.clusters is not None
    count = int(inquiry.clusters.max()) + 1
    correction = count / (count - 1) * (inquiry.rows - 1) / inquiry.residual_freedom
    scores = cluster_scores(inquiry.problem, inquiry.x, inquiry.clusters)
    description = f"cluster-robust, {count:,} clusters; t on {count - 1:,} degrees of freedom"
    return _Meat(scores * correction / inquiry.totals["weight"] ** 2, count - 1, description)


def _robust(inquiry: Inquiry) -> _Meat:
    """HC0: the outer products of the rows' scores. For least squares HC1, which is that times n / (n - k)."""
    scores = inquiry.matrix("scores") / inquiry.totals["weight"]
    if inquiry.spec.is_quadratic():
        return _Meat(scores * inquiry.rows / inquiry.residual_freedom, np.inf, "robust (sandwich, HC1)")
    return _Meat(scores, np.inf, "robust (sandwich, HC0)")


def _classical(inquiry: Inquiry) -> _Meat:
    """The information matrix, times Pearson's estimate of the dispersion if the loss has one."""
    information = inquiry.matrix("information") / inquiry.totals["weight"]
    if not inquiry.is_dispersed:
        reading = "" if inquiry.loss.likelihood else ", reading the loss as a negative log-likelihood"
        return _Meat(information, np.inf, f"classical{reading}")
    dispersion = inquiry.dispersion
    outputs = len(dispersion)
    if outputs == 1:
        variance = information * dispersion
    else:  # the outputs share X and their residuals are correlated, which gives X'WX (Kronecker product) Sigma
        curvature = inquiry.totals["curvature"]
        scale = np.sqrt(curvature / curvature[0])
        variance = np.kron(information[::outputs, ::outputs], dispersion * np.outer(scale, scale))
    estimates = listed(f"{each:.6g}" for each in dispersion.diagonal())
    freedom = inquiry.residual_freedom
    return _Meat(variance, freedom, f"classical, dispersion {estimates}; t on {freedom:,.10g} degrees of freedom")
