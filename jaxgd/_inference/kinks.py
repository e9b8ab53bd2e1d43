"""The curvature of a loss with a kink, for Powell's kernel sandwich.

At a kink the slope jumps, so the expected curvature is the jump times the density of the rows there.
Powell's estimate takes each row's curvature over a window of half-width h about its fit:

    (slope(eta + h) - slope(eta - h)) / (2 h)

That needs nothing but the loss. The window holds the share of the rows that Hall and Sheather's rule gives
for a quantile tau, where tau is taken as the share of the rows that pull in the rarer direction:

    2 n^(-1/3) z^(2/3) (1.5 phi(q)^2 / (2 q^2 + 1))^(1/3),   with q = Phi^-1(tau) and z = 1.96

A standard error that rests on m rows of the window is uncertain by a factor of 1 +- m^(-1/2). So is one with
m / 2 degrees of freedom, and intervals use Student's t with those, as in Satterthwaite's approximation.
"""

from collections.abc import Iterator
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, Flag, namespace
from jaxgd._design.blocks import Block, Sums
from jaxgd._fitting.problem import Problem
from jaxgd._inference.moments import Moments
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.row_sums import row_terms

FEWEST_ROWS = 10  # of the window, for each parameter. The rows that are fitted exactly are then a small part of them
_KINK_SHARE = 0.01  # of the change in slope near the fit; if jumps make this much of it, the loss has a kink
_CURVATURE_REACH = 3  # in bandwidths: the 2 that the slope changes over, and a margin for curvature that varies
_Z = 1.96
_WIDENINGS = (1, 2, 3)  # times the rule's share. At 4, errors with very unequal noise come out a quarter too large
_MOST_TRIALS = 12  # of a width; each changes it by at most _LARGEST_CHANGE
_LARGEST_CHANGE = 8
_NEAR_ENOUGH = 0.1  # of the number of rows that a window should hold
_CORE = 1 / 64  # of a window's width
_MOST_IN_CORE = 0.1  # of its rows, besides one for each parameter. More are tied, and so have no density
_PARAMETERS_AT_ONCE = 64  # which bounds the memory of a block


class _SlopeSums(NamedTuple):
    """Sums over the rows, of what the slope does from one bandwidth below the fit to one above."""

    change: float  # its weighted change
    jump: float  # the part of that which the curvature cannot explain
    rows: float
    at_a_kink: float  # the rows whose change is mostly a jump
    rising: float  # and those whose slope at the fit is above 0
    falling: float


def _slope_sums(problem: Problem, x: Array, bandwidth: float, counts: bool = False) -> _SlopeSums:
    kernel = Partial(_block_slope_sums, problem.model, x, np.float64(bandwidth), np.bool_(counts))
    return _SlopeSums(*problem.rows.sum_blocks(kernel, problem.scaling).by_row)


def _block_slope_sums(model: LinearModel, x: Array, bandwidth: Array, counts: Flag, block: Block) -> Sums:
    arguments = model.arguments(x, block)
    xp = namespace(arguments)
    outputs = slice(model.loss.n_outputs)
    move = bandwidth * (np.arange(len(arguments)) < outputs.stop)[:, None]  # the extras stay where they are
    weights = block.weights
    near = [row_terms(model.loss, arguments + side * move, block.y, weights, curvature=True) for side in (-1, 0, 1)]
    below, at_the_fit, above = (terms.slope[outputs] for terms in near)
    change = xp.abs(above - below).sum(0)
    curvature = xp.stack([xp.abs(terms.curvature[outputs, outputs]).sum((0, 1)) for terms in near]).max(0)
    jump = xp.maximum(change - _CURVATURE_REACH * bandwidth * curvature, 0)
    copies = xp.where(counts, weights, 1)
    marks = (2 * jump > change, at_the_fit[0] > 0, at_the_fit[0] < 0)
    shares = xp.stack([weights * change, weights * jump, copies, *(copies * mark for mark in marks)])
    return Sums((), xp.where((weights > 0) & xp.isfinite(shares), shares, 0))


def has_kink(problem: Problem, x: Array, bandwidth: float) -> bool:
    """Return whether the slope jumps near enough rows to matter. Huber's loss has branches, but no jump."""
    found = _slope_sums(problem, x, bandwidth)
    return not found.jump < _KINK_SHARE * found.change


def windows(problem: Problem, x: Array, bandwidth: float, counts: bool) -> Iterator[float]:
    """Yield half-widths to try: Hall and Sheather's, and then wider ones, up to the share tau.

    `bandwidth` is a first guess. There are none if the rows are too few, or if many lie exactly on a kink.
    """
    n_params = problem.spec.layout.n_params
    sums_at = partial(_slope_sums, problem, x, counts=counts)
    found = sums_at(bandwidth)
    most = min(found.rising, found.falling)
    if not most >= FEWEST_ROWS * n_params:
        return
    sizes = found.rows * _hall_sheather(found.rows, most / found.rows) * np.array(_WIDENINGS)
    for wanted in sizes[(sizes >= FEWEST_ROWS * n_params) & (sizes <= most)]:
        for _ in range(_MOST_TRIALS):
            ratio = wanted / max(found.at_a_kink, 1)
            if abs(ratio - 1) <= _NEAR_ENOUGH:
                break
            bandwidth *= np.clip(ratio, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
            found = sums_at(bandwidth)
        else:
            return
        if sums_at(_CORE * bandwidth).at_a_kink > n_params + _MOST_IN_CORE * wanted:
            return
        yield bandwidth


def _hall_sheather(n_rows: float, tau: float) -> float:
    """Return the share of the rows that the window should hold."""
    normal = NormalDist()
    quantile = normal.inv_cdf(tau)
    return 2 * (1.5 * _Z**2 * normal.pdf(quantile) ** 2 / (2 * quantile**2 + 1) / n_rows) ** (1 / 3)


def effective_rows(problem: Problem, moments: Moments, inverse: np.ndarray) -> np.ndarray:
    """Return how many rows of the window each of the user's parameters rests on.

    With v its column of the inverse Hessian, a row of curvature c has the part a = c (x'v)^2 in v'Hv. The number
    is Kish's effective sample size, (sum a)^2 / sum a^2.
    """
    columns = problem.to_user(inverse).T
    columns = columns / np.abs(columns).max(axis=1, keepdims=True)  # or fourth powers could overflow
    size = min(len(columns), _PARAMETERS_AT_ONCE)
    padded = np.pad(np.nan_to_num(columns), ((0, -len(columns) % size), (0, 0)))
    found = []
    for some in padded.reshape(-1, size, len(columns)):
        intercepts, coefs, _ = problem.spec.layout.split(some)
        kernel = Partial(_parts, moments, intercepts, coefs[..., 0].T)
        total, of_squares = problem.rows.sum_blocks(kernel, problem.scaling).totals
        found.append(total**2 / of_squares)
    return np.concatenate(found)[: len(columns)]


def _parts(moments: Moments, intercepts: Array, coefs: Array, block: Block) -> Sums:
    xp = namespace(block.weights)
    curvature = moments.by_row(block)["information"][0, 0]
    copies = xp.where(moments.counts & (block.weights > 0), block.weights, 1)
    parts = xp.where(curvature != 0, curvature * (block.design.matvec(coefs) + intercepts) ** 2, 0)
    return Sums((parts.sum(1), (parts**2 / copies).sum(1)), ())
