"""Where a linear model's parameters lie in a flat vector, and in a matrix of second derivatives."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from jaxgd._core.backend import Array, Scalar, namespace
from jaxgd._design.blocks import Design

A = TypeVar("A", bound=Array)


@dataclass(frozen=True)
class Layout:
    """The flat parameters: the intercepts if any, the (n_features, n_outputs) coefficients, and the extras.

    The extras are the loss's own auxiliary parameters, such as a scale.
    """

    n_features: int
    n_outputs: int
    n_extras: int
    intercept: bool

    @cached_property
    def coef(self) -> slice:
        n_intercepts = self.n_outputs if self.intercept else 0
        return slice(n_intercepts, n_intercepts + self.n_features * self.n_outputs)

    @cached_property
    def is_coef(self) -> np.ndarray:
        return self.per_column(np.ones(self.n_features, bool))

    @cached_property
    def is_linear(self) -> np.ndarray:
        """Marks the intercepts and the coefficients."""
        return np.arange(self.n_params) < self.coef.stop

    @cached_property
    def n_params(self) -> int:
        return self.coef.stop + self.n_extras

    def split(self, x: A) -> tuple[A, A, A]:
        """Return the intercepts, the coefficients and the extras. Leading axes are kept."""
        lead = x.shape[:-1]
        intercept = x[..., : self.n_outputs] if self.intercept else np.zeros((*lead, self.n_outputs), x.dtype)
        coef = x[..., self.coef].reshape(*lead, self.n_features, self.n_outputs)
        return intercept, coef, x[..., self.coef.stop :]  # type: ignore[return-value]

    def join(self, intercept: Array, coef: A, extras: Array) -> A:
        """Return the flat parameters; the inverse of `split`."""
        parts = [coef.reshape(*coef.shape[:-2], self.n_features * self.n_outputs), extras]
        if self.intercept:
            parts.insert(0, intercept)
        return namespace(*parts).concatenate(parts, axis=-1)

    def columns(self, parameters: list[int]) -> list[int]:
        """Return the columns that these flat parameters belong to."""
        coef = self.coef
        return sorted(
            {(index - coef.start) // self.n_outputs for index in parameters if coef.start <= index < coef.stop}
        )

    def per_coefficient(self, values: A, elsewhere: Scalar = 0) -> A:
        """Return a flat vector with these (n_features, n_outputs) values for the coefficients."""
        other = np.array([elsewhere], values.dtype)
        return self.join(other.repeat(self.n_outputs), values, other.repeat(self.n_extras))

    def per_column(self, values: A, elsewhere: Scalar = 0) -> A:
        """Return a flat vector with one value for all the coefficients of each column."""
        repeated = values.repeat(self.n_outputs).reshape(self.n_features, self.n_outputs)
        return self.per_coefficient(repeated, elsewhere)  # type: ignore[return-value]

    def products(self, design: Design, matrices: Array, single_precision: bool = False) -> dict[str, Array]:
        """Return what a symmetric matrix per row, in the arguments of its loss, adds to `matrix`."""
        outputs = self.n_outputs
        upper_triangle = namespace(matrices).concatenate([matrices[k, k:outputs] for k in range(outputs)])
        found = {"gram": design.gram(upper_triangle, single_precision)}
        if self.intercept or self.n_extras:
            found["cross"] = design.rmatvec(matrices[:outputs].reshape(-1, matrices.shape[-1]))
        return found

    def matrix(self, products: dict[str, Array], plain_sum: Array) -> Array:
        """Return the sum over rows of J' M J, where M is a row's matrix and J the Jacobian of its loss's arguments."""
        xp = namespace(products["gram"])
        n_coef = self.n_features * self.n_outputs
        gram = products["gram"]
        if self.n_outputs > 1:
            gram = gram[_pair_numbers(self.n_outputs)].transpose(2, 0, 3, 1)
        gram = gram.reshape(n_coef, n_coef)
        if not (self.intercept or self.n_extras):
            return gram
        cross = products["cross"].T.reshape(n_coef, len(plain_sum))
        intercepts = slice(self.coef.start)
        extras = slice(self.n_outputs, None)
        bands = [
            [plain_sum[intercepts, intercepts], cross[:, intercepts].T, plain_sum[intercepts, extras]],
            [cross[:, intercepts], gram, cross[:, extras]],
            [plain_sum[intercepts, extras].T, cross[:, extras].T, plain_sum[extras, extras]],
        ]
        return xp.concatenate([xp.concatenate(band, 1) for band in bands])


@lru_cache(maxsize=8)
def _pair_numbers(outputs: int) -> np.ndarray:
    """Return where each pair of outputs comes in the upper triangle."""
    upper = np.zeros((outputs, outputs), int)
    upper[np.triu_indices(outputs)] = np.arange(outputs * (outputs + 1) // 2)
    return np.maximum(upper, upper.T)
