"""The minimum of a sum of hinges, by Mehrotra's predictor-corrector interior-point method.

    minimise  sum_i max(left_i r_i, right_i r_i) + linear' x + x' diag(ridge) x / 2,   where r = A x - kink

With r = u - v for u, v >= 0, and a dual slope d_i between left_i and right_i, the central path is

    A' d + linear + ridge x = 0,    u (right - d) = v (d - left) = mu (right - left)

Each Newton step on it is one weighted least-squares solve. For quantile regression this is the Frisch-Newton
method (Portnoy and Koenker, 1997). See also Nocedal and Wright, Numerical Optimization, section 14.2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import plus_diagonal
from jaxgd._design.blocks import gram
from jaxgd._solvers.cholesky import cholesky, rounding_floor

_MOST_STEPS = 80  # about 15 are usual
_DIVERGENCE = 1e6  # a gap that has grown so many times shows a program with no minimum
_TO_THE_EDGE = 0.9995  # the share of the longest feasible step that is taken


class Hinges(NamedTuple):
    """A convex function of two straight pieces for each row, which is zero where they meet."""

    kink: np.ndarray
    left: np.ndarray  # the slopes
    right: np.ndarray

    def take(self, rows: np.ndarray) -> "Hinges":
        return Hinges(*(part[rows] for part in self))

    def slopes(self, residual: np.ndarray) -> np.ndarray:
        return np.where(residual > 0, self.right, self.left)


class HingeProblem(NamedTuple):
    """The data of the objective above."""

    columns: np.ndarray  # A'
    hinges: Hinges
    linear: np.ndarray
    ridge: np.ndarray


class Iterate(NamedTuple):
    """A point, with what bounds its distance from the minimum."""

    x: np.ndarray
    gap: float  # the duality gap, were the dual feasible
    infeasibility: float  # the largest entry of A' d + linear + ridge x


class _Variables(NamedTuple):
    """The rows' variables, or a step in them. Each has two rows: for the right side of the kink, and for the left."""

    primal: np.ndarray  # u and v
    slack: np.ndarray  # right - d, and d - left


def iterates(problem: HingeProblem, x: np.ndarray, mu: float) -> Iterator[Iterate]:
    """Yield the iterates from x, until a step fails. `mu` should be about the error in a residual there."""
    columns, hinges, linear, ridge = problem
    jump = hinges.right - hinges.left
    now = _centred(x @ columns - hinges.kink, jump, mu)
    first_gap = _gap(now)
    for _ in range(_MOST_STEPS):
        dual_residual = columns @ (hinges.right - now.slack[0]) + linear + ridge * x
        gap = _gap(now)
        if not (gap < _DIVERGENCE * first_gap and np.isfinite(dual_residual).all()):
            return
        yield Iterate(x, gap, float(np.abs(dual_residual).max()))

        system = _NewtonSystem(problem, now, dual_residual)
        _, affine = system.step(-now.primal)
        centring = (_gap(_moved(now, affine, _lengths(now, affine, is_coupled=ridge.any()))) / gap) ** 3
        products = centring * gap / (2 * jump.sum()) * jump - affine.primal * affine.slack
        move, step = system.step(products / now.slack - now.primal)
        lengths = _lengths(now, step, is_coupled=ridge.any())
        x = x + lengths[0] * move
        now = _moved(now, step, lengths)


def _centred(residual: np.ndarray, jump: np.ndarray, mu: float) -> _Variables:
    """Return the variables that meet every condition of the central path but dual feasibility."""
    smaller = mu + 2 * mu * (mu / (np.abs(residual) + np.hypot(residual, 2 * mu)))
    primal = smaller + np.maximum([residual, -residual], 0)
    return _Variables(primal, mu * jump / primal)


def _gap(at: _Variables) -> float:
    return float(np.einsum("ij,ij", at.primal, at.slack))


def _lengths(now: _Variables, step: _Variables, is_coupled: np.bool_) -> tuple[float, float]:
    """Return how far the primal and the dual may go. A ridge puts both in one equation, so they go equally far."""
    steepest_falls = (-(change / values).min() for values, change in zip(now, step, strict=True))
    primal, dual = (_TO_THE_EDGE / max(_TO_THE_EDGE, fall) for fall in steepest_falls)
    return (min(primal, dual),) * 2 if is_coupled else (primal, dual)


def _moved(now: _Variables, step: _Variables, lengths: tuple[float, float]) -> _Variables:
    return _Variables(now.primal + lengths[0] * step.primal, now.slack + lengths[1] * step.slack)


class _NewtonSystem:
    """Newton's equations with the rows' variables eliminated, which leaves (A' W A + ridge) dx = A' W q - residual."""

    def __init__(self, problem: HingeProblem, now: _Variables, dual_residual: np.ndarray) -> None:
        self._columns = problem.columns
        self._dual_residual = dual_residual
        self._ratios = now.primal / now.slack
        self._weights = 1 / (self._ratios[0] + self._ratios[1])
        matrix = plus_diagonal(gram(problem.columns, self._weights), problem.ridge)
        self._inv_scale = matrix.diagonal() ** -0.5
        self._factor = cholesky(matrix * self._inv_scale * self._inv_scale[:, None], rounding_floor(dual_residual))

    def step(self, primal_change: np.ndarray) -> tuple[np.ndarray, _Variables]:
        """Return the step in x and in the rows' variables, given that of u and v if the dual were to stay."""
        target = primal_change[0] - primal_change[1]
        right_side = self._columns @ (self._weights * target) - self._dual_residual
        move = np.asarray(self._inv_scale * self._factor.solve(self._inv_scale * right_side))
        dual_change = self._weights * (move @ self._columns - target)
        slack_change = np.array([-dual_change, dual_change])
        return move, _Variables(primal_change - self._ratios * slack_change, slack_change)
