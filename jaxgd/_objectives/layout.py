"""Where a linear model's parameters lie in a flat vector, and in a matrix of second derivatives."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from jaxgd._core.backend import Array, namespace
from jaxgd._design.blocks import Design


@dataclass(frozen=True)
class Layout:
    """The flat parameters: the intercepts if any, the (width, outputs) coefficients, the extras."""

    n_features: int
    n_outputs: int
    n_extras: int
    intercept: bool

    @cached_property
    def coef(self) -> slice:
        return slice(self.intercept * self.n_outputs, (self.intercept + self.n_features) * self.n_outputs)

    @cached_property
    def is_coef(self) -> np.ndarray:
        return self.per_column(np.ones(self.n_features, bool))

    @cached_property
    def n_params(self) -> int:
        return self.coef.stop + self.n_extras

    def split(self, x: Array) -> tuple[Array, Array, Array]:
        """Intercepts, coefficients and extras. Leading axes are kept."""
        lead = x.shape[:-1]
        intercept = x[..., : self.n_outputs] if self.intercept else np.zeros((*lead, self.n_outputs), x.dtype)
        return intercept, x[..., self.coef].reshape(*lead, self.n_features, self.n_outputs), x[..., self.coef.stop :]

    def join(self, intercept: Array, coef: Array, extras: Array) -> Array:
        parts = [intercept, coef.reshape(*coef.shape[:-2], self.n_features * self.n_outputs), extras]
        return namespace(*parts).concatenate(parts[not self.intercept :], axis=-1)

    def columns(self, parameters: list[int]) -> list[int]:
        """The columns that these flat parameters belong to."""
        coef = self.coef
        return sorted({(i - coef.start) // self.n_outputs for i in parameters if coef.start <= i < coef.stop})

    def per_column(self, values: Array, elsewhere: Array = 0) -> Array:
        """A flat vector with one value for all the coefficients of each column."""
        rest = np.array([elsewhere], values.dtype)
        parts = rest.repeat(self.coef.start), values.repeat(self.n_outputs), rest.repeat(self.n_extras)
        return namespace(values).concatenate(parts)

    def products(self, design: Design, matrices: Array, single_precision: bool = False) -> dict[str, Array]:
        """What a symmetric matrix per row, in the arguments of its loss, adds to `matrix`."""
        outputs = self.n_outputs
        pairs = namespace(matrices).concatenate([matrices[k, k:outputs] for k in range(outputs)])
        found = {"gram": design.gram(pairs, single_precision)}
        if self.intercept or self.n_extras:
            found["cross"] = design.rmatvec(matrices[:outputs].reshape(-1, matrices.shape[-1]))
        return found

    def matrix(self, products: dict[str, Array], local: Array) -> Array:
        """The rows' matrices carried to the flat parameters and summed. `local` is their plain sum."""
        xp = namespace(products["gram"])
        width, outputs = self.n_features, self.n_outputs
        gram = products["gram"]
        if outputs > 1:
            gram = gram[_pair_numbers(outputs)].transpose(2, 0, 3, 1)
        gram = gram.reshape(width * outputs, width * outputs)
        if not (self.intercept or self.n_extras):
            return gram
        cross = products["cross"].T.reshape(width * outputs, len(local))
        first, last = slice(outputs * self.intercept), slice(outputs, None)
        bands = [
            [local[first, first], cross[:, first].T, local[first, last]],
            [cross[:, first], gram, cross[:, last]],
            [local[first, last].T, cross[:, last].T, local[last, last]],
        ]
        return xp.concatenate([xp.concatenate(band, 1) for band in bands])


@lru_cache(maxsize=8)
def _pair_numbers(outputs: int) -> np.ndarray:
    """Where each pair of outputs comes in the upper triangle."""
    upper = np.zeros((outputs, outputs), int)
    upper[np.triu_indices(outputs)] = np.arange(outputs * (outputs + 1) // 2)
    return np.maximum(upper, upper.T)
