"""All the penalties of a linear model, in the user's own coordinates."""

from dataclasses import dataclass, replace

import numpy as np

from jaxgd._core.backend import Array, Flag, namespace
from jaxgd._core.constraints import Polyhedron
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import L1, Bounds, GroupLasso, Nonsmooth, NonsmoothTerm
from jaxgd._objectives.custom_penalty import CustomPenalty
from jaxgd._objectives.layout import Layout


@dataclass(frozen=True)
class Penalties:
    """Each is None if absent. Strengths and groups are per column."""

    l1: np.ndarray | None = None
    l2: np.ndarray | None = None
    groups: np.ndarray | None = None  # numbered from 0
    bounds: tuple[np.ndarray, np.ndarray] | None = None  # each in the layout's `coef_shape`
    custom: CustomPenalty | None = None
    constraints: Polyhedron | None = None  # on the coefficients, made flat

    @property
    def shrinks(self) -> bool:
        """Whether there is any but bounds and constraints."""
        return self.l1 is not None or self.l2 is not None or self.custom is not None

    @property
    def has_curvature(self) -> bool:
        """Whether any adds to the Hessian, as a ridge does."""
        return self.l2 is not None or (self.custom is not None and not self.custom.has_kinks)

    @property
    def has_kinks(self) -> bool:
        return self.l1 is not None or (self.custom is not None and self.custom.has_kinks)

    @property
    def is_smooth(self) -> bool:
        return not self.has_kinks and self.is_unconstrained

    @property
    def is_unconstrained(self) -> bool:
        return self.bounds is None and self.constraints is None

    @property
    def is_convex(self) -> Flag:
        return np.True_ if self.custom is None else self.custom.is_convex

    @property
    def is_quadratic(self) -> bool:
        """Whether the differentiable ones are."""
        return self.custom is None or self.custom.is_quadratic

    @property
    def has_full_ridge(self) -> bool:
        return self.l2 is not None and bool(self.l2.all())

    def kink_strength(self, n_features: int) -> Array:
        """Return, for each column, the gradient that its coefficients can withstand at their kinks."""
        strength: Array = np.zeros(n_features) if self.l1 is None else self.l1
        if self.custom is not None and self.custom.has_kinks:
            strength = strength + self.custom.l1_strength.min(axis=1)
        return strength

    def unbounded_columns(self, n_features: int) -> Array:
        """Mark the columns that are in no bound and no constraint."""
        unbounded = np.ones(n_features, bool)
        if self.constraints is not None:
            unbounded = ~self.constraints.matrix.any(axis=0).reshape(n_features, -1).any(axis=1)
        if self.bounds is None:
            return unbounded
        lower, upper = self.bounds
        return unbounded & ((lower == -np.inf) & (upper == np.inf)).all(axis=1)

    def untouched_by_custom(self, n_features: int) -> Array:
        if self.custom is None:
            return np.ones(n_features, bool)
        return self.custom.of_model(self.custom.is_affected).sum(axis=1) == 0

    def unshrunk_columns(self, n_features: int) -> Array:
        """Mark the columns whose coefficients nothing but the data and their bounds determine."""
        unshrunk = self.untouched_by_custom(n_features)
        for strength in (self.l1, self.l2):
            if strength is not None:
                unshrunk = unshrunk & (strength == 0)
        return unshrunk

    def standardised(self, deviation: Array) -> "Penalties":
        """Return the same penalties on the coefficients times `deviation`."""
        return replace(
            self,
            l1=None if self.l1 is None else self.l1 * deviation,
            l2=None if self.l2 is None else self.l2 * deviation**2,
            custom=self.custom and self.custom.standardised(deviation),
        )

    def restricted(self, columns: np.ndarray, n_features: int) -> "Penalties":
        """Return the penalties of the model of these columns, with the other coefficients at zero."""
        return Penalties(
            l1=None if self.l1 is None else self.l1[columns],
            l2=None if self.l2 is None else self.l2[columns],
            groups=None if self.groups is None else np.unique(self.groups[columns], return_inverse=True)[1],
            bounds=None if self.bounds is None else (self.bounds[0][columns], self.bounds[1][columns]),
            custom=self.custom and self.custom.restricted(columns),
            constraints=self.constraints and _of_columns(self.constraints, columns, n_features),
        )

    def nonsmooth(self, layout: Layout, inv_scale: Array) -> Nonsmooth:
        """Return those that are not differentiable, as functions of the flat parameters coef / `inv_scale`."""
        terms = list[NonsmoothTerm]()
        if self.custom is not None and self.custom.has_kinks:
            terms.append(_kinks_of(self.custom, layout, inv_scale))
        if self.l1 is not None and self.groups is None:
            terms.append(L1(layout.per_column(self.l1 * inv_scale)))
        if self.bounds is not None:
            lower, upper = (side / inv_scale[:, None] for side in self.bounds)
            terms.append(Bounds(layout.per_coefficient(lower, -np.inf), layout.per_coefficient(upper, np.inf)))
        if self.l1 is not None and self.groups is not None:
            sizes = np.bincount(self.groups, None if is_traced(self.l1) else self.l1 > 0)[self.groups]
            strength = layout.per_column(self.l1 * inv_scale * np.sqrt(sizes))
            terms.append(GroupLasso(strength, layout.per_column(self.groups)))
        return Nonsmooth(tuple(terms), self.constraints and _of_flat_parameters(self.constraints, layout, inv_scale))


def _of_columns(constraints: Polyhedron, columns: np.ndarray, n_features: int) -> Polyhedron:
    n_rows = len(constraints.matrix)
    return replace(
        constraints, matrix=constraints.matrix.reshape(n_rows, n_features, -1)[:, columns].reshape(n_rows, -1)
    )


def _of_flat_parameters(constraints: Polyhedron, layout: Layout, inv_scale: Array) -> Polyhedron:
    matrix = np.zeros((len(constraints.matrix), layout.n_params))
    matrix[:, layout.coef] = constraints.matrix
    return replace(constraints, matrix=matrix * np.asarray(layout.per_column(inv_scale)))


def _kinks_of(custom: CustomPenalty, layout: Layout, inv_scale: Array) -> L1:
    centre = layout.per_coefficient(custom.l1_centre / inv_scale[:, None])
    is_at_zero = namespace(centre) is np and not centre.any()
    return L1(layout.per_coefficient(custom.l1_strength * inv_scale[:, None]), None if is_at_zero else centre)
