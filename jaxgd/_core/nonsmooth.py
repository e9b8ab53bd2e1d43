"""The penalties that are not differentiable everywhere: L1, the group lasso, and bounds.

Each is smooth on a face: the points with the same signs, zeros and active bounds, which for L1 is an
orthant. A solver moves within a face, and uses these methods to meet its edge and to leave it.
An entry is active if it sits on a kink or a bound. A `z` may be several points, as rows.
"""

from functools import reduce

import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array, Scalar, absolute, group_sums, namespace
from jaxgd._core.constraints import Polyhedron


class NonsmoothTerm:
    """One convex term. The defaults are those of a term that is zero wherever it is finite."""

    def value(self, x: Array) -> Scalar:
        return self.difference(np.zeros(x.shape, x.dtype), x)

    def difference(self, x: Array, z: Array) -> Scalar:
        """Return the value at z less that at x, without cancellation."""
        return 0.0

    def gradient(self, x: Array) -> Scalar:
        """Return the gradient within the face of x."""
        return 0.0

    def hessian(self, x: Array) -> Scalar:
        """Return the Hessian within the face of x, or 0.0 if there is none."""
        return 0.0

    def gradient_difference(self, x: Array, z: Array) -> Scalar:
        """Return how much the gradient changes from x to z, leaving out its jumps between faces."""
        return 0.0

    def active(self, x: Array) -> Array:
        """Mark the entries of x that sit on a kink or a bound."""
        raise NotImplementedError

    def min_norm_subgradient(self, x: Array, gradient: Array) -> Array:
        """Return the shortest vector in `gradient` plus the subdifferential of the active entries."""
        raise NotImplementedError

    def max_step(self, x: Array, step: Array) -> Scalar:
        """Return the multiple of `step` at which the face of x ends: the ratio test."""
        raise NotImplementedError

    def project_on_face(self, x: Array, z: Array, subgradient: Array) -> Array:
        """Return z, stopped at the edge of the face that descent from x along `-subgradient` enters."""
        raise NotImplementedError

    def project_on_domain(self, x: Array) -> Array:
        """Return the nearest point where the term is finite."""
        return x


@pytree
class L1(NonsmoothTerm):
    """sum(strength * |x - centre|)."""

    strength: Array
    centre: Array | None = None  # None for zero

    def _centred(self, x: Array) -> Array:
        return x if self.centre is None else x - self.centre

    def value(self, x: Array) -> Scalar:
        return (self.strength * absolute(self._centred(x))).sum(-1)

    def difference(self, x: Array, z: Array) -> Scalar:
        return (self.strength * (absolute(self._centred(z)) - absolute(self._centred(x)))).sum(-1)

    def gradient(self, x: Array) -> Scalar:
        distance = self._centred(x)
        return self.strength * namespace(distance).sign(distance)

    def active(self, x: Array) -> Array:
        return (self._centred(x) == 0) & (self.strength > 0)

    def min_norm_subgradient(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x, gradient, self.strength)
        soft_thresholded = gradient - xp.minimum(xp.maximum(gradient, -self.strength), self.strength)
        return xp.where(self._centred(x) == 0, soft_thresholded, gradient)

    def max_step(self, x: Array, step: Array) -> Scalar:
        xp = namespace(step)
        distance = self._centred(x)
        return xp.where((distance * step < 0) & (self.strength > 0), -distance / step, xp.inf).min()

    def project_on_face(self, x: Array, z: Array, subgradient: Array) -> Array:
        xp = namespace(z, self.strength)
        distance = self._centred(x)
        orthant = xp.sign(xp.where(distance == 0, -subgradient, distance))
        crossed = (self._centred(z) * orthant <= 0) & (self.strength > 0)
        return xp.where(crossed, 0 if self.centre is None else self.centre, z)


@pytree
class Bounds(NonsmoothTerm):
    """Zero where lower <= x <= upper, and infinite elsewhere."""

    lower: Array
    upper: Array

    def active(self, x: Array) -> Array:
        return (x <= self.lower) | (x >= self.upper)

    def min_norm_subgradient(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x, gradient, self.lower, self.upper)
        blocked = xp.where(gradient > 0, x <= self.lower, x >= self.upper)
        return xp.where(blocked, 0, gradient)

    def max_step(self, x: Array, step: Array) -> Scalar:
        xp = namespace(step)
        ahead = xp.where(step < 0, self.lower, self.upper) - x
        return xp.where(ahead * step > 0, ahead / step, xp.inf).min()

    def project_on_face(self, x: Array, z: Array, subgradient: Array) -> Array:
        return self.project_on_domain(z)

    def project_on_domain(self, x: Array) -> Array:
        xp = namespace(x, self.lower, self.upper)
        return xp.minimum(xp.maximum(x, self.lower), self.upper)


@pytree
class GroupLasso(NonsmoothTerm):
    """The sum over groups of the Euclidean norm of strength * x. Entries of strength zero belong to no group."""

    strength: Array
    group: Array  # each entry's group, numbered below len(x)

    def _total(self, values: Array) -> Array:
        """Return, for each entry, the sum of `values` over its group."""
        return group_sums(values, self.group)

    def _norm(self, x: Array) -> Array:
        """Return, for each entry, its group's value; 1 in place of 0, to be safe to divide by."""
        xp = namespace(x, self.strength)
        squares = self._total((self.strength * x) ** 2)
        return xp.sqrt(xp.where(squares > 0, squares, 1))

    def _per_strength(self, values: Array) -> Array:
        xp = namespace(self.strength)
        return values / xp.where(self.strength > 0, self.strength, xp.inf)

    def difference(self, x: Array, z: Array) -> Scalar:
        # |z| - |x| = (z - x)'(z + x) / (|z| + |x|)
        xp = namespace(x, z, self.strength)
        norms = sum(xp.where(self.active(point), 0, self._norm(point)) for point in (x, z))
        return xp.sum(self.strength**2 * (z - x) * (z + x) / xp.where(norms > 0, norms, 1), -1)

    def gradient(self, x: Array) -> Array:
        return self.strength**2 * x / self._norm(x)

    def hessian(self, x: Array) -> Scalar:
        xp = namespace(x)
        gradient = self.gradient(x)
        within_groups = xp.where(self.group[:, None] == self.group, xp.outer(gradient, gradient), 0)
        return (xp.diag(self.strength**2) - within_groups) * xp.where(self.active(x), 0, 1 / self._norm(x))

    def gradient_difference(self, x: Array, z: Array) -> Scalar:
        return namespace(x).where(self.active(x) | self.active(z), 0, self.gradient(z) - self.gradient(x))

    def active(self, x: Array) -> Array:
        return (self._total((self.strength * x) ** 2) == 0) & (self.strength > 0)

    def min_norm_subgradient(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x, gradient, self.strength)
        dual_norm = xp.sqrt(self._total(self._per_strength(gradient) ** 2))
        return xp.where(self.active(x), gradient * (1 - 1 / xp.maximum(dual_norm, 1)), gradient)

    def max_step(self, x: Array, step: Array) -> Scalar:
        xp = namespace(step)
        growth = self._total(self.gradient(x) * step)
        return xp.where((growth < 0) & (self.strength > 0), -self._norm(x) / growth, xp.inf).min()

    def project_on_face(self, x: Array, z: Array, subgradient: Array) -> Array:
        xp = namespace(z, self.strength)
        # A group leaves zero along one ray, and returns to zero when it would pass through it.
        ray = -self._per_strength(self._per_strength(subgradient))
        along = xp.maximum(self._total(self.gradient(ray) * z), 0) / self._norm(ray)
        crossed = (self._total(self.gradient(x) * z) <= 0) & (self.strength > 0)
        return xp.where(self.active(x), along * ray, xp.where(crossed, 0, z))


@pytree
class Nonsmooth:
    """A sum of terms, in the order: L1, bounds, groups. It is false when it has none, and no polyhedron.

    The faces of a polyhedron do not lie along the axes. So only `move` heeds it here, and Newton's subproblem.
    """

    terms: tuple[NonsmoothTerm, ...] = ()
    polyhedron: Polyhedron | None = None  # that x must stay in

    def __bool__(self) -> bool:
        return bool(self.terms) or self.polyhedron is not None

    def value(self, x: Array) -> Scalar:
        return sum(term.value(x) for term in self.terms)

    def difference(self, x: Array, z: Array) -> Scalar:
        return sum(term.difference(x, z) for term in self.terms)

    def gradient(self, x: Array) -> Scalar:
        return sum(term.gradient(x) for term in self.terms)

    def hessian(self, x: Array) -> Scalar:
        return sum(term.hessian(x) for term in self.terms)

    def gradient_difference(self, x: Array, z: Array) -> Scalar:
        return sum(term.gradient_difference(x, z) for term in self.terms)

    def project_on_domain(self, x: Array) -> Array:
        for term in self.terms:
            x = term.project_on_domain(x)
        return x

    def active(self, x: Array) -> Array:
        active: Array = np.zeros(x.shape, bool)
        for term in self.terms:
            active = active | term.active(x)
        return active

    def subgradient(self, x: Array, gradient: Array) -> Array:
        """Return the shortest subgradient of the whole objective, given the gradient of its smooth part.

        It is zero exactly at a stationary point, so it is the residual of the Karush-Kuhn-Tucker (KKT) conditions.
        """
        if self:
            gradient = gradient + self.gradient(x)
        for term in self.terms:
            gradient = term.min_norm_subgradient(x, gradient)
        return gradient

    def finite_where_blocked(self, x: Array, gradient: Array) -> Array:
        """Return the gradient with a finite stand-in for each entry that is not, but that a bound makes harmless.

        Such is the slope of sqrt(x) at a bound of 0, and any slope of a parameter that equal bounds fix.
        """
        xp = namespace(x, gradient)
        for term in self.terms:
            if isinstance(term, Bounds):
                side = xp.where((gradient == xp.inf) & (x <= term.lower), 1, 0)
                side = xp.where((gradient == -xp.inf) & (x >= term.upper), -1, side)
                is_harmless = (side != 0) | ((term.lower == term.upper) & ~xp.isfinite(gradient))
                steepest = xp.where(xp.isfinite(gradient), abs(gradient), 1).max()
                gradient = xp.where(is_harmless, side * steepest, gradient)
        return gradient

    def fixed(self, x: Array) -> Array:
        """Mark the entries that equal bounds fix."""
        fixed: Array = np.zeros(x.shape, bool)
        for term in self.terms:
            if isinstance(term, Bounds):
                fixed = fixed | (term.lower == term.upper)
        return fixed

    def free(self, x: Array, subgradient: Array) -> Array:
        """Mark the entries that are not active, or that descent along `-subgradient` releases."""
        return ~self.active(x) | (subgradient != 0)

    def max_step(self, x: Array, step: Array) -> Scalar:
        return reduce(namespace(step).minimum, (term.max_step(x, step) for term in self.terms))

    def move(self, x: Array, step: Array, subgradient: Array) -> Array:
        """Return x + step, stopped at the edge of the face."""
        z = x + step
        for term in reversed(self.terms):
            z = term.project_on_face(x, z, subgradient)
        if self.polyhedron is not None and (share := self.polyhedron.max_step(x, z - x)) < 1:
            return x + share * (z - x)
        return z

    def anchor(self, x: Array) -> Array:
        """Return the kink or bound that each active entry sits on, as a function of the terms' own arrays."""
        xp = namespace(x)
        anchor = xp.zeros_like(x)
        for term in self.terms:
            if isinstance(term, Bounds):
                anchor = xp.where(x <= term.lower, term.lower, xp.where(x >= term.upper, term.upper, anchor))
            elif isinstance(term, L1) and term.centre is not None:
                anchor = xp.where(term.active(x), term.centre, anchor)
        return anchor
