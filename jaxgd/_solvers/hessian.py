"""The Hessian as an operator that knows its structure: a matrix, or products with vectors alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, Flag, Scalar, absolute, matmul, namespace, select, while_loop
from jaxgd._core.protocols import Objective

# In floating point, conjugate gradients need several times the n steps of theory on an ill-conditioned matrix.
_STEPS_PER_PARAMETER = 10
_FEWEST_STEPS = 100
_MOST_STEPS = 5000
_NEGATIVE = 1e-8  # of the size of its terms, for d'Hd to be negative beyond rounding
_EIGENVALUE_ULPS = 30  # the rounding of a small matrix's eigenvalues, which matters in float32
_LEFTOVER_SHARE = 1e-7  # of a projection's largest entry; less is what conjugate gradients left unsolved
# More digits than a message prints.
_POWER_STEPS = 100
_POWER_TOLERANCE = 1e-5
_EQUILIBRATION_PROBES = (1, 1, 1, 2, 2, 2, 3, 4)  # each round halves the log of the error; the last average the noise


class Hessian(Protocol):
    """A symmetric matrix, by what can be done with it."""

    def null_projector(self, scale: Array, free: Array) -> Callable[[Array], Array]:
        """Return the projection on the directions among the `free` parameters that have no curvature.

        Curvature and orthogonality are those of the parameters times `scale`, which is about sqrt(diagonal).
        """


class DenseHessian(NamedTuple):
    """The whole matrix."""

    matrix: Array

    def null_projector(self, scale: Array, free: Array) -> Callable[[Array], Array]:
        xp = namespace(self.matrix, scale, free)
        identity = xp.eye(len(scale), dtype=scale.dtype)
        scaled = xp.where(
            free & free[:, None] & xp.isfinite(self.matrix).all(), self.matrix / scale / scale[:, None], identity
        )
        values, vectors = xp.linalg.eigh(scaled)
        is_null = abs(values) < tolerances.attainable(tolerances.VANISHED_CURVATURE, scale, _EIGENVALUE_ULPS)
        basis = xp.where(is_null & free[:, None], vectors, 0)
        return lambda vector: matmul(basis, matmul(vector * scale, basis)) / scale


class ImplicitHessian(NamedTuple):
    """A matrix that is too large to form, by its diagonal and its products."""

    diagonal: Array
    matvec: Callable[[Array], Array]

    def null_projector(self, scale: Array, free: Array) -> Callable[[Array], Array]:
        return partial(self._null_part, scale, free)

    def _null_part(self, scale: Array, free: Array, vector: Array) -> Array:
        """Return v - H^+ H v. Conjugate gradients from zero stay in the range of H, and so give the pseudo-inverse."""
        xp = namespace(vector)
        vector = xp.where(free, vector, 0)
        size = ((vector * scale) ** 2).sum()
        residual_allowed = tolerances.SMALLEST_EIGENVALUE**2 * size

        def matvec(direction: Array) -> Array:
            return xp.where(free, self.matvec(direction), 0)

        solve = conjugate_gradients(matvec, matvec(vector), scale**-2, lambda at: at.residual_size <= residual_allowed)
        null = (vector - solve.solution) * scale
        is_null = solve.residual_size <= tolerances.VANISHED_CURVATURE**2 * size
        is_clear = (null**2).sum() > _LEFTOVER_SHARE**2 * size
        return xp.where(is_null & is_clear & (abs(null) > _LEFTOVER_SHARE * abs(null).max()), null / scale, 0)


def hessian_of(objective: Objective, x: Array, evaluated: Array) -> Hessian:
    """Return the operator for what an evaluation at x holds: a matrix, or a diagonal."""
    return ImplicitHessian(evaluated, partial(objective.hvp, x)) if evaluated.ndim == 1 else DenseHessian(evaluated)


class Iterate(NamedTuple):
    """Where conjugate gradients stand on H s = b."""

    solution: Array
    residual: Array
    residual_size: Scalar  # r' M r, for the preconditioner M
    direction: Array
    decrease: Scalar  # s'b - s'Hs / 2, which rises with each step towards b' H^-1 b / 2
    steps: Array | np.int32
    curvature_sign: Scalar  # along `direction`: 1, until the iteration ends at 0 or -1


def conjugate_gradients(
    matvec: Callable[[Array], Array],
    right: Array,
    preconditioner: Scalar,
    is_enough: Callable[[Iterate], Flag | bool],
    most_steps: int | None = None,
) -> Iterate:
    """Solve H s = `right` by preconditioned conjugate gradients, or stop at a direction with no positive curvature.

    See Nocedal and Wright, Numerical Optimization, algorithms 5.3 and 7.1. `preconditioner` is a diagonal near H^-1.
    """
    xp = namespace(right)
    if most_steps is None:
        most_steps = min(max(_STEPS_PER_PARAMETER * len(right), _FEWEST_STEPS), _MOST_STEPS)

    def step(last: Iterate) -> Iterate:
        product = matvec(last.direction)
        terms = last.direction * product
        curvature = terms.sum()
        length = last.residual_size / curvature
        residual = last.residual - length * product
        size = (preconditioner * residual**2).sum()
        following = Iterate(
            solution=last.solution + length * last.direction,
            residual=residual,
            residual_size=size,
            direction=preconditioner * residual + size / last.residual_size * last.direction,
            decrease=last.decrease + length * last.residual_size / 2,
            steps=last.steps + 1,
            curvature_sign=last.curvature_sign,
        )
        sign = xp.where(curvature < -_NEGATIVE * absolute(terms).sum(), -1, 0).astype(right.dtype)
        return select(curvature > 0, following, last._replace(curvature_sign=sign))

    def unfinished(last: Iterate) -> Flag:
        can_go_on = (last.residual_size > 0) & (last.curvature_sign > 0) & (last.steps < most_steps)
        return can_go_on & xp.logical_not(is_enough(last))

    direction = preconditioner * right
    zero = right.dtype.type(0)
    start = Iterate(xp.zeros_like(right), right, (direction * right).sum(), direction, zero, np.int32(0), zero + 1)
    with np.errstate(all="ignore"):
        return while_loop(xp, unfinished, step, start)


def solve_differentiably(matvec: Callable[[Array], Array], right: Array, free: Array, is_dense: bool) -> Array:
    """Return H^-1 `right` for the `free` parameters, in compiled code that JAX can differentiate and transpose."""
    if not is_dense:

        def solve(product: Callable[[Array], Array], vector: Array) -> Array:
            allowed = tolerances.smallest_gap(vector) * (vector**2).sum()
            return conjugate_gradients(product, vector, 1.0, lambda at: at.residual_size <= allowed).solution

        return jax.lax.custom_linear_solve(
            lambda vector: matvec(jnp.where(free, vector, 0)) + jnp.where(free, 0, vector), right, solve, symmetric=True
        )
    matrix = jax.vmap(matvec)(jnp.diag(free.astype(right.dtype)))
    diagonal = jax.lax.stop_gradient(jnp.abs(jnp.diag(matrix)))
    inv_scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = matrix * inv_scale * inv_scale[:, None] + jnp.diag(jnp.where(diagonal > 0, epsilon(right), 1))
    return inv_scale * jnp.linalg.solve(scaled.T, inv_scale * right)


def equilibrate(objective: Objective, params: np.ndarray) -> np.ndarray:
    """Estimate the inverse Hessian's diagonal, as the squared scales that give all its rows one length.

    This is Ruiz's equilibration, d /= sqrt(|row of d H d|), with the rows' lengths estimated from random signs.
    """
    random = np.random.default_rng(0)
    scales = np.ones(len(params))
    for probes in _EQUILIBRATION_PROBES:
        signs = (2.0 * random.integers(0, 2, len(params)) - 1 for _ in range(probes))
        squares = sum((scales * np.asarray(objective.hvp(params, scales * each))) ** 2 for each in signs)
        lengths = np.sqrt(np.where((squares > 0) & (squares < np.inf), squares / probes, 1))
        scales = scales / np.sqrt(lengths)
    return scales**2


def largest_eigenvalue(objective: Objective, params: np.ndarray) -> tuple[float, int]:
    """Return the Hessian's largest eigenvalue, by power iteration, and the parameter that has most to do with it."""
    vector = np.random.default_rng(0).standard_normal(len(params))
    size = 0.0
    for _ in range(_POWER_STEPS):
        vector = np.asarray(objective.hvp(params, vector))
        previous = size
        size = float(np.linalg.norm(vector))
        if not 0 < size < np.inf or abs(size - previous) <= _POWER_TOLERANCE * size:
            break
        vector = vector / size
    return size, int(np.abs(vector).argmax())
