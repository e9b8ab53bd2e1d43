"""A linear model's problem as the user stated it, with the arguments checked and in one form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from jaxgd._core.backend import Array, PyTree, namespace, to_host
from jaxgd._core.devices import is_resident
from jaxgd._design.blocks import Data, Rows
from jaxgd._design.checksum import Checksum
from jaxgd._design.device_rows import DeviceCopy
from jaxgd._design.matrix import Matrix
from jaxgd._design.numpy_rows import NumpyRows
from jaxgd._design.placement import arrange, stays_resident
from jaxgd._design.storage import Whole
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.penalties import Penalties
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._objectives.row_loss import form_of


class Labels(Protocol):
    """What messages call each column."""

    def __getitem__(self, index: int, /) -> str: ...


def coef_shape(layout: Layout, loss: RowLoss) -> tuple[int, ...]:
    """Return the shape of `coef` as a user sees it: a matrix only if each column enters all of a vector of outputs."""
    return layout.coef_shape if layout.is_shared and loss.outputs is not None else (layout.n_features,)


@dataclass(frozen=True)
class Spec:
    """The data, the loss and the penalties, in the user's own coordinates."""

    data: Data
    loss: RowLoss
    layout: Layout
    extras: np.ndarray  # their starting values, as the solver sees them
    mean: Callable[[Array], Array] | None = None  # the loss's, as it was at the time of the fit
    convex: bool = False  # the loss is said to be
    penalties: Penalties = field(default_factory=Penalties)
    init: Array | None = None  # flat, with NaN for an intercept that is ours to choose
    labels: Labels | Sequence[str] | None = None
    rows: Rows | None = None  # how to read the rows, if not the usual way
    copy: DeviceCopy | None = None  # of X on an accelerator, for the length of one public call
    n_streamed: int | None = None  # how many `rows` has, if `data` is only a sample of them
    sample_rows: Rows | None = None  # how to read that sample
    checksum: Checksum | None = None  # of the user's arrays that `data` or `rows` refers to

    @property
    def is_streamed(self) -> bool:
        return self.n_streamed is not None

    @property
    def n_samples(self) -> int:
        return self.n_streamed or self.data.X.shape[0]

    @property
    def is_on_device(self) -> bool:
        """Whether the passes read an X that is off the host."""
        return self.copy is not None or is_resident(self.data.X)

    @property
    def matrix(self) -> Matrix:
        """X, or its copy on an accelerator if it is dense and has one."""
        has_dense_copy = self.copy is not None and isinstance(self.copy.stored, Whole)
        return self.copy.stored.array if has_dense_copy else self.data.X  # type: ignore[union-attr]

    def row_weights(self) -> np.ndarray:
        """Return a float64 weight for each row of `data`, on the host."""
        return np.ones(self.data.X.shape[0]) if self.data.weights is None else np.array(self.data.weights, float)

    @property
    def n_counted(self) -> int:
        """The number of rows of `data` whose weight is not zero."""
        weights = self.data.weights
        return self.data.X.shape[0] if weights is None else int(namespace(weights).count_nonzero(weights))

    @property
    def positive(self) -> np.ndarray:
        """Marks the flat parameters that the solver sees as logarithms."""
        extras = [extra.positive for extra in self.loss.extras for _ in np.ndindex(extra.shape)]
        return np.concatenate([np.zeros(self.layout.coef.stop, bool), np.array(extras, bool)])

    def user_coef(self, flat: Array) -> Array:
        """Return the coefficients among flat parameters, as a user sees them. Leading axes are kept."""
        return self.layout.coefficients(flat).reshape(*flat.shape[:-1], *coef_shape(self.layout, self.loss))

    def natural(self, flat: Array) -> Array:
        """Return flat parameters with the positive extras as themselves, not their logarithms."""
        if not self.loss.extras:
            return flat
        xp = namespace(flat)
        return xp.where(self.positive, xp.exp(xp.where(self.positive, flat, 0)), flat)

    def in_memory(self, **changes: PyTree) -> "Spec":
        """Return the problem of `data` alone, with these changes to it. A new X that is small moves to the host."""
        data = self.data._replace(**changes)
        if "X" in changes and not stays_resident(data.X):
            data = to_host(data)
        copy = None if "X" in changes else self.copy
        rows = None if changes else self.sample_rows
        return replace(self, data=data, rows=rows, copy=copy, n_streamed=None, sample_rows=None)

    def rows_at(self, chosen: np.ndarray) -> Rows:
        """Return the rows with these indices. Off the host they are marked by weights, so that X is not copied."""
        if not self.is_on_device:
            return NumpyRows(self.data.take(chosen))
        weights = self.row_weights() * np.bincount(chosen, minlength=self.n_samples)
        return arrange(self.data._replace(weights=weights), self.copy)

    def restricted(self, columns: np.ndarray, init: Array | None) -> "Spec":
        """Return the problem of these columns, which are copied. `init` has all the columns."""
        layout = self.layout.restricted(columns)
        if init is not None:
            intercept, coef, extras = self.layout.split(init)
            init = layout.join(intercept, coef[columns], extras)
        return replace(
            self.in_memory(X=self.matrix[:, columns]),
            layout=layout,
            penalties=self.penalties.restricted(columns, self.layout.n_features) if len(columns) else Penalties(),
            init=init,
            labels=[self.column(column) for column in columns],
        )

    @property
    def has_unshrunk_columns(self) -> bool:
        """Whether some column could be collinear with others, or separate the rows."""
        return bool(self.penalties.unshrunk_columns(self.layout.n_features).any())

    def parameters_without_kinks(self) -> Array:
        """Mark the flat parameters that need curvature of their own, since no kink of a penalty can hold them."""
        return self.layout.per_column(self.penalties.kink_strength(self.layout.n_features) == 0, True)

    def mixable_columns(self) -> Array:
        """Mark the columns that combinations of them can replace. Only quadratic penalties survive that."""
        penalties = self.penalties
        n_features = self.layout.n_features
        mixable = (penalties.kink_strength(n_features) == 0) & penalties.unbounded_columns(n_features)
        if penalties.is_quadratic and penalties.is_convex:
            return mixable
        return mixable & penalties.untouched_by_custom(n_features)

    def may_kink(self) -> bool:
        return not self.loss.smooth and form_of(self.loss, self.data.y, self.extras).is_piecewise

    def loss_is_quadratic(self) -> bool:
        return form_of(self.loss, self.data.y, self.extras).is_quadratic

    def is_quadratic(self) -> bool:
        """Return whether the Hessian of the loss and the smooth penalties is the same everywhere."""
        return self.penalties.is_quadratic and self.loss_is_quadratic()

    def column(self, index: int) -> str:
        return f"column {index}" if self.labels is None else self.labels[index]

    def parameter(self, index: int) -> str:
        coef = self.layout.coef
        if index < coef.start:
            return "the intercept"
        if index < coef.stop:
            return self.column(*self.layout.columns([index]))
        names = [extra.name for extra in self.loss.extras for _ in np.ndindex(extra.shape)]
        return names[index - coef.stop]
