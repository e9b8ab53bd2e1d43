"""A block of rows, with X as four products; and what a block adds to a sum."""

from collections.abc import Callable
from functools import reduce
from operator import iadd, imul
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, contract, namespace

if TYPE_CHECKING:
    from jaxgd._design.scaling import Scaling

_SYMMETRY_PAYS = 32  # columns
_SLIM = 4  # columns, which XLA multiplies up to seven times as fast one by one
_CACHED_ROWS = 4096
_TRANSPOSED_ROWS = 640  # BLAS gathers rows into columns, which is quick only within the cache
_UNPACKED_PRODUCTS = 1_000_000  # up to here OpenBLAS multiplies without copying, three times as fast


class Design(Protocol):
    """Rows of X. Whatever else is per row has the rows along its last axis."""

    def matvec(self, coef: Array) -> Array:
        """X coef: (p, K) to (K, rows)."""

    def rmatvec(self, weights: Array) -> Array:
        """weights X: (K, rows) to (K, p)."""

    def gram_diagonal(self, weights: Array) -> Array:
        """The diagonal of `gram`."""

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        """X' diag(w) X for each row w of `weights`: (K, rows) to (K, p, p). `rough` allows float32."""


@pytree
class Dense:
    values: Array
    row_axis: int = static()

    def matvec(self, coef: Array) -> Array:
        return contract(coef, self.values, 0, 1 - self.row_axis)

    def rmatvec(self, weights: Array) -> Array:
        return contract(weights, self.values, 1, self.row_axis)

    def gram_diagonal(self, weights: Array) -> Array:
        return contract(weights, self.values**2, 1, self.row_axis)

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        if namespace(self.values, weights) is np:
            columns = self.values if self.row_axis else self.values.T
            grams = [gram(columns, row, np.float32 if single_precision else np.float64) for row in weights]
            return np.asarray(grams[0][None] if len(grams) == 1 else grams, np.float64)
        if len(weights) == 1 and self.values.shape[1 - self.row_axis] <= _SLIM and jax.default_backend() == "cpu":
            columns = self.values if self.row_axis else self.values.T
            return jax.lax.map(lambda column: self.rmatvec(weights * column)[0], columns)[None]
        values, weights = (
            part.astype(np.float32 if single_precision else part.dtype) for part in (self.values, weights)
        )
        return contract(jnp.expand_dims(weights, 2 - self.row_axis) * values, values, 1 + self.row_axis, self.row_axis)


def gram(columns: np.ndarray, weights: np.ndarray, dtype: type = np.float64) -> Any:
    """In NumPy, of columns that lie as rows."""
    count, narrow = len(weights), len(columns) < _SYMMETRY_PAYS
    if narrow:
        step = min(_CACHED_ROWS, _UNPACKED_PRODUCTS // max(1, len(columns)) ** 2)
    else:
        step = _CACHED_ROWS if columns.strides[0] > columns.strides[1] else _TRANSPOSED_ROWS
    if count > 1.5 * step:
        pieces = (slice(first, first + step) for first in range(0, count, step))
        return reduce(iadd, (gram(columns[:, rows], weights[rows], dtype) for rows in pieces))
    if narrow or not weights.min() >= 0:
        return (columns * weights) @ columns.T if narrow or not weights.max() <= 0 else -gram(columns, -weights, dtype)
    # NumPy sees the one array twice, and does half the work.
    counted = np.count_nonzero(weights)
    if dtype is np.float64 and weights[0] and (weights[:counted] == weights[0]).all():
        return imul(columns[:, :counted] @ columns[:, :counted].T, weights[0])
    scaled = np.multiply(columns, np.sqrt(weights), dtype=dtype)
    return scaled @ scaled.T


class Padded(NamedTuple):
    """A design on the host, standing for a block that is padded to `size`."""

    design: Design
    rows: int
    size: int

    def matvec(self, coef: np.ndarray) -> np.ndarray:
        eta = np.zeros((coef.shape[1], self.size))
        eta[:, : self.rows] = self.design.matvec(coef)
        return eta

    def rmatvec(self, weights: np.ndarray) -> np.ndarray:
        return self.design.rmatvec(weights[:, : self.rows])

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        return self.design.gram_diagonal(weights[:, : self.rows])

    def gram(self, weights: np.ndarray, single_precision: bool = False) -> np.ndarray:
        return self.design.gram(weights[:, : self.rows], single_precision)


class ColumnsReplaced(NamedTuple):
    """A design on the host, with dense columns in place of some of its own."""

    under: Design
    places: np.ndarray
    over: Dense  # with the rows along its last axis

    def matvec(self, coef: Array) -> Array:
        rest = coef.copy()
        rest[self.places] = 0
        return self.under.matvec(rest) + self.over.matvec(coef[self.places])

    def rmatvec(self, weights: Array) -> Array:
        sums = self.under.rmatvec(weights)
        sums[:, self.places] = self.over.rmatvec(weights)
        return sums

    def gram_diagonal(self, weights: Array) -> Array:
        sums = self.under.gram_diagonal(weights)
        sums[:, self.places] = self.over.gram_diagonal(weights)
        return sums

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        grams = self.under.gram(weights)
        for one, row in zip(grams, weights, strict=True):
            one[self.places] = cross = self.rmatvec(self.over.values * row)
            one[:, self.places] = cross.T
        return grams


class Data(NamedTuple):
    """Per-row arrays. `y` may be a tuple of them."""

    X: Any
    y: Any
    weights: Any = None
    offset: Any = None

    def take(self, rows: Any) -> "Data":
        return jax.tree.map(lambda array: array[rows], self)


class Block(NamedTuple):
    design: Design
    y: Any
    weights: Array  # zero for rows that do not count, whose other fields may hold anything
    offset: Array | None


class Sums(NamedTuple):
    """What a block adds. `by_row` has rows along the last axis: it is cheaper to reduce them once."""

    totals: Any = ()
    by_row: Any = ()

    def reduced(self) -> "Sums":
        return Sums(self.totals, jax.tree.map(_over_rows, self.by_row))


def _over_rows(part: Array) -> Array:
    return part[..., 0][()] if part.shape[-1] == 1 else part.sum(-1)


def add_up(parts: list[Sums]) -> Sums:
    if len(parts) == 1:
        return parts[0]
    with np.errstate(invalid="ignore", over="ignore"):
        return jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


# A pytree that is callable, such as jax.tree_util.Partial, so that equal kernels compile once.
# It is written for `jaxgd.xp`, with whatever calls the loss in a function under `jax.jit`.
# It may have the attributes `forms_gram`, `rough` and `is_light` (see `Derivatives`), which choose how rows are read.
Kernel: TypeAlias = Callable[[Block], Any]


class Rows(Protocol):
    """All the rows, however they are held. Every quantity that a fit needs is a sum over their blocks."""

    @property
    def small(self) -> bool:
        """Whether they are too few for a sample, or an old Hessian, to save time."""

    @property
    def blocks(self) -> int:
        """The largest stride that leaves some rows."""

    def sum_blocks(self, kernel: Kernel, scaling: "Scaling", stride: int = 1) -> Sums:
        """The kernel summed over about one row in every `stride`, on all cores, as NumPy arrays."""

    def map_rows(self, kernel: Kernel, scaling: "Scaling") -> np.ndarray:
        """What the kernel gives for each row, joined along the last axis."""
