"""A linear model's parameters as named blocks, and where each lies in a flat vector and in a Hessian.

Each block has its own design, which is a range of the columns of X, and enters some of the loss's outputs:

    eta[k] = intercept[k] + sum of X[:, block.columns] @ coef[block] over the blocks that enter output k

Usually there is one block, which enters every output. With a formula for each output, each has a block.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import Array, Scalar, namespace
from jaxgd._design.blocks import Design


class ParameterBlock(NamedTuple):
    """A coefficient for each of these columns of X in each of these outputs."""

    name: str
    columns: range
    outputs: range


@dataclass(frozen=True)
class Layout:
    """The flat parameters: the intercepts if any, the coefficients column by column, and the extras.

    The extras are the loss's own auxiliary parameters, such as a scale. The blocks cover the columns in
    order, and each enters equally many outputs. So the coefficients have two forms:

    - those that exist, of `coef_shape`, which penalties and results use;
    - an (n_features, n_outputs) matrix with zeros outside the blocks, which X multiplies.
    """

    blocks: tuple[ParameterBlock, ...]
    n_outputs: int
    n_extras: int
    intercept: bool

    @classmethod
    def shared(cls, n_features: int, n_outputs: int, n_extras: int, intercept: bool) -> "Layout":
        """Return the layout in which every column enters every output."""
        return cls((ParameterBlock("coef", range(n_features), range(n_outputs)),), n_outputs, n_extras, intercept)

    @classmethod
    def separate(cls, widths: Mapping[str, int], n_extras: int, intercept: bool) -> "Layout":
        """Return the layout in which each output, by its name, has so many columns of its own."""
        edges = [0, *itertools.accumulate(widths.values())]
        blocks = tuple(
            ParameterBlock(name, range(edges[output], edges[output + 1]), range(output, output + 1))
            for output, name in enumerate(widths)
        )
        return cls(blocks, len(widths), n_extras, intercept)

    def restricted(self, columns: np.ndarray) -> "Layout":
        """Return the layout of the model of these columns, which must come block by block."""

        def narrowed(block: ParameterBlock) -> ParameterBlock:
            start = np.count_nonzero(columns < block.columns.start)
            stop = np.count_nonzero(columns < block.columns.stop)
            return block._replace(columns=range(start, stop))

        return replace(self, blocks=tuple(map(narrowed, self.blocks)))

    @property
    def is_shared(self) -> bool:
        """Whether every column enters every output."""
        return self.coef_shape[1] == self.n_outputs

    @cached_property
    def n_features(self) -> int:
        return self.blocks[-1].columns.stop

    @cached_property
    def coef_shape(self) -> tuple[int, int]:
        """The number of columns, and that of the coefficients of each."""
        return self.n_features, len(self.blocks[0].outputs)

    @cached_property
    def coef(self) -> slice:
        n_intercepts = self.n_outputs if self.intercept else 0
        n_features, per_column = self.coef_shape
        return slice(n_intercepts, n_intercepts + n_features * per_column)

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

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each intercept and coefficient, its column and its output. Any column of ones counts as the first."""
        enters = np.vstack([np.ones((int(self.intercept), self.n_outputs), bool), self._enters])
        column, output = np.nonzero(enters)
        return column, output

    @cached_property
    def _enters(self) -> np.ndarray:
        """Marks, for each column, the outputs that it enters."""
        enters = np.zeros((self.n_features, self.n_outputs), bool)
        for block in self.blocks:
            enters[_as_slice(block.columns), _as_slice(block.outputs)] = True
        return enters

    def in_block(self, block: ParameterBlock) -> np.ndarray:
        """Mark the columns of a block's design."""
        return self._enters[:, block.outputs.start]

    def coefficients[A: Array](self, x: A) -> A:
        """Return the coefficients among the flat parameters, in `coef_shape`. Leading axes are kept."""
        return x[..., self.coef].reshape(*x.shape[:-1], *self.coef_shape)  # type: ignore[return-value]

    def split[A: Array](self, x: A) -> tuple[A, A, A]:
        """Return the intercepts, the matrix that X multiplies, and the extras. Leading axes are kept."""
        lead = x.shape[:-1]
        intercept = x[..., : self.n_outputs] if self.intercept else np.zeros((*lead, self.n_outputs), x.dtype)
        coef = self.coefficients(x)
        if not self.is_shared:
            coef = namespace(x).where(self._enters, coef, np.zeros((), x.dtype))
        return intercept, coef, x[..., self.coef.stop :]  # type: ignore[return-value]

    def join[A: Array](self, intercept: Array, coef: A, extras: Array) -> A:
        """Return the flat parameters; the inverse of `split`. `coef` may also be in `coef_shape`."""
        if coef.shape[-1] != self.coef_shape[1]:
            coef = coef[..., *np.nonzero(self._enters), None]  # type: ignore[assignment]
        parts = [coef.reshape(*coef.shape[:-2], self.coef.stop - self.coef.start), extras]
        if self.intercept:
            parts.insert(0, intercept)
        return namespace(*parts).concatenate(parts, axis=-1)

    def columns(self, parameters: list[int]) -> list[int]:
        """Return the columns that these flat parameters belong to."""
        coef = self.coef
        per_column = self.coef_shape[1]
        return sorted({(index - coef.start) // per_column for index in parameters if coef.start <= index < coef.stop})

    def per_coefficient[A: Array](self, values: A, elsewhere: Scalar = 0) -> A:
        """Return a flat vector with these values, of `coef_shape`, for the coefficients."""
        other = np.array([elsewhere], values.dtype)
        return self.join(other.repeat(self.n_outputs), values, other.repeat(self.n_extras))

    def per_column[A: Array](self, values: A, elsewhere: Scalar = 0) -> A:
        """Return a flat vector with one value for all the coefficients of each column."""
        repeated = values.repeat(self.coef_shape[1]).reshape(self.coef_shape)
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
        gram = _from_parts([[self._between(a, b, products["gram"]) for b in self.blocks] for a in self.blocks])
        if not (self.intercept or self.n_extras):
            return gram
        cross = products["cross"].T.reshape(self.n_features * self.n_outputs, len(plain_sum))
        if not self.is_shared:
            cross = cross[np.flatnonzero(self._enters)]
        intercepts = slice(self.coef.start)
        extras = slice(self.n_outputs, None)
        return _from_parts(
            [
                [plain_sum[intercepts, intercepts], cross[:, intercepts].T, plain_sum[intercepts, extras]],
                [cross[:, intercepts], gram, cross[:, extras]],
                [plain_sum[intercepts, extras].T, cross[:, extras].T, plain_sum[extras, extras]],
            ]
        )

    def _between(self, left: ParameterBlock, right: ParameterBlock, grams: Array) -> Array:
        """Return the part of `matrix` for two blocks, from the Gram matrix for each pair of outputs."""
        grams = grams[:, _as_slice(left.columns), _as_slice(right.columns)]
        if self.n_outputs > 1:
            pairs = _pair_numbers(self.n_outputs)[_as_slice(left.outputs), _as_slice(right.outputs)]
            grams = grams[pairs].transpose(2, 0, 3, 1)
        return grams.reshape(len(left.columns) * len(left.outputs), len(right.columns) * len(right.outputs))


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _from_parts(bands: list[list[Array]]) -> Array:
    """Return the matrix with these rows of parts, as `numpy.block` does, but with no copy of a single part."""
    if len(bands) == 1:
        return bands[0][0]
    xp = namespace(*itertools.chain.from_iterable(bands))
    return xp.concatenate([xp.concatenate(band, 1) for band in bands])


@lru_cache(maxsize=8)
def _pair_numbers(outputs: int) -> np.ndarray:
    """Return where each pair of outputs comes in the upper triangle."""
    upper = np.zeros((outputs, outputs), int)
    upper[np.triu_indices(outputs)] = np.arange(outputs * (outputs + 1) // 2)
    return np.maximum(upper, upper.T)
