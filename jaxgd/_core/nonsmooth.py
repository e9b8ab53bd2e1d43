"""The penalties of an objective other than its ridge: L1, group lasso, bounds, and any of the user's.

Each term is smooth on a face (the points with the same signs, zeros and active bounds). Solvers
move within a face and use these methods to meet its edge and to leave it. A `z` may be several points, as rows.
"""

from contextlib import suppress
from functools import partial, reduce

import jax
import numpy as np

from jaxgd._core.arrays import pytree as pytree
from jaxgd._core.arrays import static
from jaxgd._core.backend import Array, group_sums, namespace, put
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.tracing import cache_context, trace


class Term:
    """One convex term. The defaults are those of a term that is zero everywhere."""

    def change(self, x: Array, z: Array) -> Array:
        """The value at z less that at x, without cancellation. The value at the origin is zero."""
        return 0.0

    def gradient(self, x: Array) -> Array:
        """The gradient within the face of x."""
        return 0.0

    def hessian(self, x: Array) -> Array:
        """The Hessian within the face of x."""
        return 0.0

    def bend(self, x: Array, z: Array) -> Array:
        """How much the gradient changes from x to z, leaving out its jumps between faces."""
        return 0.0

    def pinned(self, x: Array) -> Array:
        """Which entries of x sit on a kink or a bound."""
        return np.zeros(x.shape, bool)

    def resist(self, x: Array, gradient: Array) -> Array:
        """What is left of `gradient` once the pinned entries have absorbed all that they can."""
        return gradient

    def reach(self, x: Array, step: Array) -> Array:
        """The multiple of `step` at which the face of x ends."""
        return np.inf

    def project(self, x: Array, z: Array, slope: Array) -> Array:
        """z, stopped at the edge of the face that descent from x along `-slope` enters."""
        return z

    def feasible(self, x: Array) -> Array:
        """The nearest point where the term is finite."""
        return x


@pytree
class L1(Term):
    strength: Array

    def change(self, x: Array, z: Array) -> Array:
        xp = namespace(x, z, self.strength)
        return xp.sum(self.strength * (xp.abs(z) - xp.abs(x)), -1)

    def gradient(self, x: Array) -> Array:
        xp = namespace(x)
        return self.strength * xp.sign(x)

    def pinned(self, x: Array) -> Array:
        return (x == 0) & (self.strength > 0)

    def resist(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x, gradient, self.strength)
        return xp.where(x == 0, gradient - xp.clip(gradient, -self.strength, self.strength), gradient)

    def reach(self, x: Array, step: Array) -> Array:
        xp = namespace(step)
        return xp.min(xp.where((x * step < 0) & (self.strength > 0), -x / step, xp.inf))

    def project(self, x: Array, z: Array, slope: Array) -> Array:
        xp = namespace(z, self.strength)
        side = xp.sign(xp.where(x == 0, -slope, x))
        return xp.where((z * side <= 0) & (self.strength > 0), 0, z)


@pytree
class Bounds(Term):
    lower: Array
    upper: Array

    def pinned(self, x: Array) -> Array:
        return (x <= self.lower) | (x >= self.upper)

    def resist(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x, gradient, self.lower, self.upper)
        return xp.where(xp.where(gradient > 0, x <= self.lower, x >= self.upper), 0, gradient)

    def reach(self, x: Array, step: Array) -> Array:
        xp = namespace(step)
        ahead = xp.where(step < 0, self.lower, self.upper) - x
        return xp.min(xp.where(ahead * step > 0, ahead / step, xp.inf))

    def project(self, x: Array, z: Array, slope: Array) -> Array:
        return self.feasible(z)

    def feasible(self, x: Array) -> Array:
        return namespace(x, self.lower, self.upper).clip(x, self.lower, self.upper)


@pytree
class GroupLasso(Term):
    """The sum over groups of |strength * x|. Entries of strength zero belong to no group."""

    strength: Array
    group: Array  # each entry's group, numbered below len(x)

    def _total(self, values: Array) -> Array:
        """For each entry, the sum of `values` over its group."""
        return group_sums(values, self.group)

    def _norm(self, x: Array) -> Array:
        """For each entry, its group's value; 1 in place of 0, to be safe to divide by."""
        xp = namespace(x, self.strength)
        squares = self._total((self.strength * x) ** 2)
        return xp.sqrt(xp.where(squares > 0, squares, 1))

    def change(self, x: Array, z: Array) -> Array:
        xp = namespace(x, z, self.strength)
        both = sum(xp.where(self.pinned(point), 0, self._norm(point)) for point in (x, z))
        return xp.sum(self.strength**2 * (z - x) * (z + x) / xp.where(both > 0, both, 1), -1)

    def gradient(self, x: Array) -> Array:
        return self.strength**2 * x / self._norm(x)

    def hessian(self, x: Array) -> Array:
        xp = namespace(x)
        gradient = self.gradient(x)
        within = xp.where(self.group[:, None] == self.group, xp.outer(gradient, gradient), 0)
        return (xp.diag(self.strength**2) - within) * xp.where(self.pinned(x), 0, 1 / self._norm(x))

    def bend(self, x: Array, z: Array) -> Array:
        xp = namespace(x)
        return xp.where(self.pinned(x) | self.pinned(z), 0, self.gradient(z) - self.gradient(x))

    def pinned(self, x: Array) -> Array:
        return (self._total((self.strength * x) ** 2) == 0) & (self.strength > 0)

    def _per_strength(self, values: Array) -> Array:
        xp = namespace(self.strength)
        return values / xp.where(self.strength > 0, self.strength, xp.inf)

    def resist(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x, gradient, self.strength)
        pull = xp.sqrt(self._total(self._per_strength(gradient) ** 2))
        return xp.where(self.pinned(x), gradient * (1 - 1 / xp.maximum(pull, 1)), gradient)

    def reach(self, x: Array, step: Array) -> Array:
        xp = namespace(step)
        growth = self._total(self.gradient(x) * step)
        return xp.min(xp.where((growth < 0) & (self.strength > 0), -self._norm(x) / growth, xp.inf))

    def project(self, x: Array, z: Array, slope: Array) -> Array:
        xp = namespace(z, self.strength)
        # A group leaves zero along one ray, and returns to zero when it would pass through it.
        ray = -self._per_strength(self._per_strength(slope))
        along = xp.maximum(self._total(self.gradient(ray) * z), 0) / self._norm(ray)
        crossed = (self._total(self.gradient(x) * z) <= 0) & (self.strength > 0)
        return xp.where(self.pinned(x), along * ray, xp.where(crossed, 0, z))


# How many vectors each method takes. `hessian` is left out: it may be large, and it follows from `gradient`.
_VECTORS = {"change": 2, "gradient": 1, "bend": 2, "pinned": 1, "resist": 2, "reach": 2, "project": 3, "feasible": 1}


def code_digest(term: Term, size: int) -> str:
    """Return a hash of what the term's methods compute today, with its own arrays as their inputs.

    JAX keys a compiled program on the term's class, and so would miss a change to a global that a method reads.
    """

    def call(method: str, term: Term, *vectors: Array) -> Array:
        return getattr(term, method)(*vectors)

    term = jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf).view(), term)
    digests = []
    for method, count in _VECTORS.items():
        if getattr(type(term), method) is not getattr(Term, method):
            with suppress(Exception):  # a method that cannot be traced is never compiled
                digests.append(trace(method, partial(call, method), term, *np.zeros((count, size))).digest())
    return "".join(digests)


@pytree
class OnCoefficients(Term):
    """A term of the user's coefficients, as one of the solver's parameters."""

    term: Term
    unit: Array  # a coefficient over its parameter
    first: int = static()  # the parameter that is the first coefficient
    code: str = static()  # the term's `code_digest`

    def _call(self, method: str, *vectors: Array) -> Array:
        with cache_context(self.code):  # for any helper that the method has under `jit`
            return getattr(self.term, method)(*vectors)

    @property
    def _place(self) -> tuple:
        return ..., slice(self.first, self.first + len(self.unit))

    def _point(self, x: Array) -> Array:
        return x[self._place] * self.unit

    def _slope(self, gradient: Array) -> Array:
        return gradient[self._place] / self.unit

    def change(self, x: Array, z: Array) -> Array:
        return self._call("change", self._point(x), self._point(z))

    def gradient(self, x: Array) -> Array:
        return put(0 * x, self._place, self._call("gradient", self._point(x)) * self.unit)

    def hessian(self, x: Array) -> Array:
        if not np.ndim(own := self._call("hessian", self._point(x))):
            return 0.0
        return put(np.zeros(x.shape * 2, x.dtype), self._place[1:] * 2, own * self.unit * self.unit[:, None])

    def bend(self, x: Array, z: Array) -> Array:
        return put(0 * x, self._place, self._call("bend", self._point(x), self._point(z)) * self.unit)

    def pinned(self, x: Array) -> Array:
        return put(np.zeros(x.shape, bool), self._place, self._call("pinned", self._point(x)))

    def resist(self, x: Array, gradient: Array) -> Array:
        return put(gradient, self._place, self._call("resist", self._point(x), self._slope(gradient)) * self.unit)

    def reach(self, x: Array, step: Array) -> Array:
        return self._call("reach", self._point(x), self._point(step))

    def project(self, x: Array, z: Array, slope: Array) -> Array:
        return put(
            z, self._place, self._call("project", self._point(x), self._point(z), self._slope(slope)) / self.unit
        )

    def feasible(self, x: Array) -> Array:
        return put(x, self._place, self._call("feasible", self._point(x)) / self.unit)


@pytree
class Penalty:
    """A sum of terms, in the order: any other, L1, bounds, groups. False when it has none."""

    terms: tuple[Term, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.terms)

    def change(self, x: Array, z: Array) -> Array:
        return sum(term.change(x, z) for term in self.terms)

    def value(self, x: Array) -> Array:
        return self.change(np.zeros(x.shape, x.dtype), x) if self else 0.0

    def gradient(self, x: Array) -> Array:
        return sum(term.gradient(x) for term in self.terms)

    def feasible(self, x: Array) -> Array:
        """The nearest point within the bounds."""
        for term in self.terms:
            x = term.feasible(x)
        return x

    def hessian(self, x: Array) -> Array:
        return sum(term.hessian(x) for term in self.terms)

    def bend(self, x: Array, z: Array) -> Array:
        return sum(term.bend(x, z) for term in self.terms)

    def pinned(self, x: Array) -> Array:
        pinned = np.zeros(x.shape, bool)
        for term in self.terms:
            pinned = pinned | term.pinned(x)
        return pinned

    def slope(self, x: Array, gradient: Array) -> Array:
        """The smallest subgradient of the whole objective: zero exactly at an optimum."""
        gradient = gradient + self.gradient(x) if self else gradient
        for term in self.terms:
            gradient = term.resist(x, gradient)
        return gradient

    def free(self, x: Array, slope: Array) -> Array:
        """The entries that are off their kinks and bounds, or that descent along `-slope` takes off."""
        return ~self.pinned(x) | (slope != 0)

    def reach(self, x: Array, step: Array) -> Array:
        return reduce(namespace(step).minimum, (term.reach(x, step) for term in self.terms))

    def move(self, x: Array, step: Array, slope: Array) -> Array:
        """x + step, stopped at the edge of the face. Bounds have the last word."""
        z = x + step
        for term in reversed(self.terms):
            z = term.project(x, z, slope)
        return z
