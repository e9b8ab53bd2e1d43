"""Covariance by formula: the inverse Hessian on each side of the variance of the gradient."""

from typing import NamedTuple

import numpy as np

from jaxgd.errors import listed
from jaxgd.fitting.conditioning import untangle
from jaxgd.fitting.problem import Problem
from jaxgd.inference.inquiry import Errors, Inquiry
from jaxgd.inference.moments import cluster_scores
from jaxgd.solvers.cholesky import cholesky

SINGULAR = 1e-12  # of a Hessian with a unit diagonal


def by_formula(inquiry: Inquiry, untangled: bool = False) -> Errors:
    problem, layout, weight = inquiry.problem, inquiry.spec.layout, inquiry.totals["weight"]
    matrices = {name: layout.matrix(part, inquiry.totals[name]) / weight for name, part in inquiry.products.items()}
    held, unknown = inquiry.set_aside(problem.dependent or inquiry.evidence.dependent)
    singular = 1e-9 if inquiry.evidence.unbounded else SINGULAR
    inverse = invert(problem.model.with_quadratic(matrices["information"]), ~held, singular)
    if inverse.least < 1e-7 and not untangled and not inquiry.evidence.unbounded:
        first = [column for column in range(layout.width) if column not in inquiry.evidence.dependent]
        if better := untangle(problem, 1, first):
            inquiry.problem = better
            inquiry.take_sums()
            return by_formula(inquiry, untangled=True)

    rank = float(np.sum(inverse.matrix * matrices["information"]))
    rank = rank if inquiry.penalised else round(rank)
    middle, freedom, note = _middle(inquiry, matrices, rank / layout.outputs)
    half = inquiry.reported(problem.leave(inverse.matrix))
    covariance = half.T @ middle @ half
    unknown = inquiry.reported(np.where(unknown | undetermined(problem, inverse.flat), np.nan, 0))
    if inquiry.rows <= rank / layout.outputs:
        unknown, note = unknown + np.nan, "There are no more rows than parameters, so no standard errors."
    elif np.isnan(unknown).any() and not (inquiry.evidence.dependent or inquiry.evidence.unbounded):
        named = listed(name for name, gap in zip(inquiry.names, unknown, strict=True) if gap != 0)
        inquiry.notes.append(f"The data does not determine {named}.")
    return Errors(note, covariance + unknown + unknown[:, None], freedom, rank)


def _middle(inquiry: Inquiry, matrices: dict[str, np.ndarray], rank: float) -> tuple[np.ndarray, float, str]:
    """The variance of the mean loss's gradient, the degrees of freedom, and what to call them."""
    totals, rows, layout = inquiry.totals, inquiry.rows, inquiry.spec.layout
    weight, left, likelihood = totals["weight"], np.float64(inquiry.rows - rank), inquiry.loss.likelihood
    quadratic = inquiry.spec.is_quadratic()
    if inquiry.clusters is not None:
        count = int(inquiry.clusters.max()) + 1
        scores = cluster_scores(inquiry.problem, inquiry.x, inquiry.clusters) * count / (count - 1) * (rows - 1) / left
        return (
            scores / weight**2,
            count - 1,
            f"Standard errors: cluster-robust, {count:,} clusters; t on {count - 1:,} degrees of freedom.",
        )
    if inquiry.cov == "robust":
        scores = matrices["scores"] / weight * (rows / left if quadratic else 1)
        return scores, np.inf, f"Standard errors: robust (sandwich, {'HC1' if quadratic else 'HC0'})."
    if not (likelihood.dispersed if likelihood else quadratic or inquiry.loss.is_built_in):
        reading = "" if likelihood else ", reading the loss as a negative log-likelihood"
        return matrices["information"] / weight, np.inf, f"Standard errors: classical{reading}."
    own = totals["pearson"] if likelihood else totals["slope^2"] * weight / totals["information"].diagonal()
    dispersion = own[: layout.outputs] / left
    scale = np.resize(np.sqrt(dispersion), layout.size)
    estimated = listed(f"{each:.6g}" for each in dispersion)
    note = f"Standard errors: classical, dispersion {estimated}; t on {left:,.6g} degrees of freedom."
    return matrices["information"] / weight * scale * scale[:, None], left, note


class Inverse(NamedTuple):
    matrix: np.ndarray
    flat: np.ndarray  # as rows, the directions with no curvature, which `matrix` leaves out
    least: float  # about the smallest eigenvalue, on a unit diagonal


def invert(hessian: np.ndarray, free: np.ndarray, singular: float = SINGULAR) -> Inverse:
    """Of the `free` rows and columns; zero elsewhere."""
    from scipy.linalg import lapack

    size, diagonal = len(hessian), np.abs(hessian.diagonal()[free])
    unit = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaled = np.nan_to_num(hessian[np.ix_(free, free)] * unit * unit[:, None], posinf=0, neginf=0)
    inverse, flat, least = np.zeros((size, size)), np.zeros((0, size)), 1.0
    if free.any():
        lower = np.tril(lapack.dpotri(cholesky(scaled).lower, lower=1)[0])
        found, least = lower + np.tril(lower, -1).T, 1 / lower.diagonal().max()
        if not least > singular:
            values, vectors = np.linalg.eigh(scaled)
            kept, least = values > singular, 0.0
            found, flat = vectors[:, kept] / values[kept] @ vectors[:, kept].T, np.zeros((int(np.sum(~kept)), size))
            flat[:, free] = vectors[:, ~kept].T * unit
        inverse[np.ix_(free, free)] = found * unit * unit[:, None]
    return Inverse(inverse, flat, least)


def undetermined(problem: Problem, flat: np.ndarray) -> np.ndarray:
    """Which of the user's parameters move along these directions."""
    sizes = np.abs(problem.leave(flat)) / problem.spec.layout.per_column(problem.model.frame.unit, 1)
    return (sizes > 1e-5 * np.abs(flat).max(axis=1, keepdims=True)).any(axis=0)
