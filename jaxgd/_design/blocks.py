"""A block of rows, whose X is known only by four products; and the sums that a pass over the blocks makes.

In the shapes here, p is the number of features and K that of outputs or of weight vectors.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import iadd
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, PyTree, assign, contract, namespace, put
from jaxgd._core.devices import on_accelerator

if TYPE_CHECKING:
    from jaxgd._design.scaling import Scaling

_SYMMETRY_PAYS = 32  # features. From here a symmetric product saves more than taking sqrt(w) costs
_FEW_FEATURES = 4  # XLA multiplies so few up to seven times as fast one by one
_FEW_ROWS = 1024  # for which that saves less than the loop costs to compile
_CACHED_ROWS = 4096  # the most rows in one product, so that their weighted copy stays in the cache
_TRANSPOSED_ROWS = 640  # BLAS gathers rows into columns, which is quick only within the cache
_UNPACKED_PRODUCTS = 1_000_000  # up to here OpenBLAS multiplies without copying, three times as fast
_SPLIT_MARGIN = 1.5  # a product may exceed its ideal length by this factor, sooner than leave a short remainder
_ALL = slice(None)

type RowIndex = slice | Array  # a slice, indices or a mask


class Design(Protocol):
    """Some rows of X, as a linear operator. Per-row arguments and results have the rows along their last axis."""

    def matvec(self, coef: Array) -> Array:
        """Return (X coef)' of shape (K, rows), for `coef` of shape (p, K)."""

    def rmatvec(self, weights: Array) -> Array:
        """Return `weights` X of shape (K, p), for `weights` of shape (K, rows)."""

    def gram_diagonal(self, weights: Array) -> Array:
        """Return the diagonals of `gram`, of shape (K, p)."""

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        """Return X' diag(w) X for each row w of `weights`, of shape (K, p, p). `single_precision` allows float32."""


@pytree
class Dense:
    """A `Design` held as an array, NumPy's or JAX's."""

    values: Array
    row_axis: int = static()  # 0 if `values` is X, and 1 if it is X'

    @property
    def _columns(self) -> Array:
        """X', which has a row for each feature."""
        return self.values if self.row_axis == 1 else self.values.T

    def matvec(self, coef: Array) -> Array:
        feature_axis = 1 - self.row_axis
        return contract(coef, self.values, 0, feature_axis)

    def rmatvec(self, weights: Array) -> Array:
        return contract(weights, self.values, 1, self.row_axis)

    def gram_diagonal(self, weights: Array) -> Array:
        return contract(weights, self.values**2, 1, self.row_axis)

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        if namespace(self.values, weights) is np:
            return self._numpy_gram(np.asarray(weights), single_precision)
        feature_axis = 1 - self.row_axis
        if len(weights) == 1 and self.values.shape[feature_axis] <= _FEW_FEATURES and weights.size > _FEW_ROWS:
            if on_accelerator():  # a matrix product with so small a result would leave most of it idle
                return (self._columns[:, None] * self._columns * weights).sum(-1)[None]
            return jax.lax.map(lambda column: self.rmatvec(weights * column)[0], self._columns)[None]
        values = self.values.astype(np.float32 if single_precision else self.values.dtype)
        weights = weights.astype(np.float32 if single_precision else weights.dtype)
        weighted = jnp.expand_dims(weights, 1 + feature_axis) * values  # K copies of `values`
        return contract(weighted, values, 1 + self.row_axis, self.row_axis)

    def _numpy_gram(self, weights: np.ndarray, single_precision: bool) -> np.ndarray:
        columns = np.asarray(self._columns)
        if len(columns) < min(len(weights), _SYMMETRY_PAYS):  # then the products of each pair are worth sharing
            pairs = (columns[:, None] * columns).reshape(len(columns) ** 2, weights.shape[1])
            return (weights @ pairs.T).reshape(len(weights), len(columns), len(columns))
        dtype = np.float32 if single_precision else np.float64
        grams = [gram(columns, row, dtype) for row in weights]
        if len(grams) == 1:  # stacking would copy it
            return np.asarray(grams[0][None], np.float64)
        return np.asarray(grams, np.float64)


def gram(columns: np.ndarray, weights: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """Return X' diag(weights) X in NumPy, where `columns` is X'. `dtype` is the precision that suffices."""
    n_samples = len(weights)
    step = _rows_per_product(columns)
    if n_samples > _SPLIT_MARGIN * step:
        pieces = (slice(first, first + step) for first in range(0, n_samples, step))
        return reduce(iadd, (gram(columns[:, rows], weights[rows], dtype) for rows in pieces))
    if len(columns) >= _SYMMETRY_PAYS:
        if weights.min() >= 0:
            return _symmetric_gram(columns, weights, dtype)
        if weights.max() <= 0:
            return -_symmetric_gram(columns, -weights, dtype)
    return (columns * weights) @ columns.T


def _rows_per_product(columns: np.ndarray) -> int:
    """Return the number of rows that BLAS multiplies fastest, for this shape and memory order of X'."""
    n_features = len(columns)
    if n_features < _SYMMETRY_PAYS:
        return min(_CACHED_ROWS, _UNPACKED_PRODUCTS // max(1, n_features) ** 2)
    by_column = columns.strides[0] > columns.strides[1]
    return _CACHED_ROWS if by_column else _TRANSPOSED_ROWS


def _symmetric_gram(columns: np.ndarray, weights: np.ndarray, dtype: type) -> np.ndarray:
    """Return A A' for A = X' diag(sqrt(weights)). NumPy sees one array twice, and calls SYRK at half the work."""
    n_nonzero = np.count_nonzero(weights)
    if dtype is np.float64 and weights[0] != 0 and (weights[:n_nonzero] == weights[0]).all():
        # Equal weights followed by padding need no weighted copy.
        unpadded = columns[:, :n_nonzero]
        product = unpadded @ unpadded.T
        product *= weights[0]
        return product
    scaled = np.multiply(columns, np.sqrt(weights), dtype=dtype)
    return scaled @ scaled.T


class Padded(NamedTuple):
    """A `Design` on the host, followed by rows of zeros that are not stored."""

    design: Design
    n_rows: int  # of `design`
    size: int  # rows, with the padding

    def matvec(self, coef: Array) -> Array:
        eta = np.zeros((coef.shape[1], self.size))
        eta[:, : self.n_rows] = self.design.matvec(coef)
        return eta

    def rmatvec(self, weights: Array) -> Array:
        return self.design.rmatvec(weights[:, : self.n_rows])

    def gram_diagonal(self, weights: Array) -> Array:
        return self.design.gram_diagonal(weights[:, : self.n_rows])

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        return self.design.gram(weights[:, : self.n_rows], single_precision)


class ColumnsReplaced(NamedTuple):
    """A `Design` with dense columns in place of some of its own."""

    base: Design
    columns: Array  # the indices of those replaced
    replacement: Dense  # with the rows along its last axis

    def matvec(self, coef: Array) -> Array:
        return self.base.matvec(put(coef, self.columns, 0)) + self.replacement.matvec(coef[self.columns])

    def rmatvec(self, weights: Array) -> Array:
        return assign(self.base.rmatvec(weights), (_ALL, self.columns), self.replacement.rmatvec(weights))

    def gram_diagonal(self, weights: Array) -> Array:
        return assign(self.base.gram_diagonal(weights), (_ALL, self.columns), self.replacement.gram_diagonal(weights))

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        def cross_products(row_weights: Array) -> Array:
            return self.rmatvec(self.replacement.values * row_weights)

        on_host = namespace(weights) is np
        cross = np.array(list(map(cross_products, weights))) if on_host else jax.vmap(cross_products)(weights)
        grams = assign(self.base.gram(weights), (_ALL, self.columns), cross)
        return assign(grams, (_ALL, _ALL, self.columns), cross.swapaxes(1, 2))


class Data(NamedTuple):
    """The arrays of a fit, each with the rows along its first axis. `y` may be a tuple of them."""

    X: PyTree
    y: PyTree
    weights: PyTree = None
    offset: PyTree = None

    def take(self, rows: RowIndex) -> "Data":
        """Return these rows of every field."""
        return jax.tree.map(lambda array: array[rows], self)


class Block(NamedTuple):
    """The rows that a kernel sees at once, along the last axis of each array."""

    design: Design
    y: PyTree
    weights: Array  # zero for rows that do not count, whose other fields may hold anything
    offset: Array | None


class Sums(NamedTuple):
    """What a block adds to a pass over the rows."""

    totals: PyTree = ()  # already summed over the block's rows
    by_row: PyTree = ()  # with rows along the last axis, since it is cheaper to sum over them once, at the end

    def reduced(self) -> "Sums":
        """Return these with `by_row` summed over the rows."""
        return Sums(self.totals, jax.tree.map(_sum_over_rows, self.by_row))


def _sum_over_rows(part: Array) -> Array:
    return part[..., 0][()] if part.shape[-1] == 1 else part.sum(-1)


def add_up(parts: list[Sums]) -> Sums:
    """Return the total, leaf by leaf. An overflow gives no warning, since the solver checks what it gets."""
    if len(parts) == 1:
        return parts[0]
    with np.errstate(invalid="ignore", over="ignore"):
        return jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


def add_as_they_come(parts: Iterable[Sums]) -> Sums:
    """Return what `add_up` does, holding only the running total and one part in memory."""
    return reduce(lambda total, part: add_up([total, part]), parts)


# A function of one block. It returns `Sums` for `Rows.sum_blocks`, and an array for `Rows.map_rows`.
# It is a pytree, such as `jax.tree_util.Partial`, so that equal kernels compile once. It must take blocks of NumPy's
# arrays as well as JAX's (see `backend.namespace`), and call the loss only within a function under `jax.jit`.
# Three optional attributes, false by default, choose how the rows are read:
#   forms_gram: it calls `Design.gram`.
#   single_precision: that Gram matrix may be formed in float32.
#   is_light: it does so little for each row that it gains from the tight loop of `xla_cpu`.
type Kernel = Callable[[Block], PyTree]


class Rows(Protocol):
    """All the rows, however they are held. Every quantity that a fit needs is a sum over their blocks."""

    @property
    def small(self) -> bool:
        """Whether they are too few for a sample, or an old Hessian, to save time."""

    @property
    def blocks(self) -> int:
        """The largest stride that leaves some rows."""

    def sum_blocks(self, kernel: Kernel, scaling: "Scaling", stride: int = 1) -> Sums:
        """Return the kernel summed over about one row in every `stride`, on all cores, as NumPy arrays."""

    def map_rows(self, kernel: Kernel, scaling: "Scaling") -> np.ndarray:
        """Return what the kernel gives for each row, joined along the last axis."""
