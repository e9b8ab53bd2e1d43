"""The smooth terms that are added to a function or a curve: a user's penalty, and an augmented Lagrangian."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, Scalar, matmul, namespace
from jaxgd._core.constraints import RowNames
from jaxgd._core.protocols import Evaluation
from jaxgd._core.tiered import CALLS_IN_A_FIT, tiered
from jaxgd._objectives.custom_penalty import CustomPenalty
from jaxgd._objectives.flat import Flat

NO_WEIGHT = 1e-300  # it leaves the plain Lagrangian, and can be divided by


@pytree
class Lagrangian:
    """The sum of m r + w r^2 / 2 over the rows of lower <= c(x) <= upper (Rockafellar, 1974).

    m are the multipliers and w the weights. The residual r is c less the nearest point to c + m / w within the limits.
    """

    parts: tuple[Flat | Array, ...]  # functions and matrices
    lower: Array
    upper: Array
    multipliers: Array
    weights: Array
    names: RowNames = static()

    def rows(self, x: Array) -> Array:
        return jnp.concatenate([part(x).ravel() if isinstance(part, Flat) else matmul(part, x) for part in self.parts])

    def is_active(self, rows: Array) -> Array:
        shifted = rows + self.multipliers / self.weights
        return ~((self.lower < shifted) & (shifted < self.upper))

    def residuals(self, rows: Array) -> Array:
        xp = namespace(rows)
        shift = self.multipliers / self.weights
        limit = xp.where(rows + shift <= self.lower, self.lower, self.upper)
        is_active = self.is_active(rows)
        return xp.where(is_active, rows - xp.where(is_active, limit, 0), -shift)

    def value(self, x: Array) -> Array:
        residuals = self.residuals(self.rows(x))
        return jnp.sum(residuals * (self.multipliers + self.weights * residuals / 2))

    def plain(self, multipliers: Array) -> "Lagrangian":
        """Return the Lagrangian at these multipliers, with no quadratic term."""
        return replace(self, multipliers=multipliers, weights=np.full(len(multipliers), NO_WEIGHT))

    @property
    def is_nonlinear(self) -> np.ndarray:
        return np.repeat([isinstance(part, Flat) for part in self.parts], self.names.counts)

    def binding(self) -> np.ndarray:
        """Mark the equalities, and the inequalities that have a multiplier."""
        return np.asarray((self.lower == self.upper) | (self.multipliers != 0))


def _rows_and_changes(lagrangian: Lagrangian, x: Array, moves: Array) -> tuple[Array, Array]:
    """Return the constraints' rows at x, and their derivatives along each of `moves`."""
    return jax.vmap(lambda move: jax.jvp(lagrangian.rows, (x,), (move,)), out_axes=(None, 0))(moves)


rows_and_changes = tiered(_rows_and_changes, calls=CALLS_IN_A_FIT)


@pytree
class AddedTerms:
    """It is false when there are none."""

    custom: CustomPenalty | None = None  # its remainder; its L1 part is with the nonsmooth terms
    lagrangian: Lagrangian | None = None

    def __bool__(self) -> bool:
        return self.custom is not None or self.lagrangian is not None

    def value(self, x: Array) -> Scalar:
        penalty = 0.0 if self.custom is None else self.custom.remainder(x)
        return penalty if self.lagrangian is None else penalty + self.lagrangian.value(x)

    def added_to(self, evaluation: Evaluation, x: Array) -> Evaluation:
        """Return an evaluation at x with these terms too."""
        if not self:
            return evaluation
        value, gradient = jax.value_and_grad(self.value)(x)
        size = jnp.abs(value) + jnp.abs(gradient * x).sum()
        return evaluation._replace(
            value=evaluation.value + value,
            gradient=evaluation.gradient + gradient,
            rounding=evaluation.rounding + tolerances.rounding(x) * size,
            hessian=None if evaluation.hessian is None else evaluation.hessian + jax.hessian(self.value)(x),
        )
