"""Fitted models: results that can predict, summarise and be saved."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import devices
from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array, PyTree, matmul
from jaxgd._core.errors import InputError
from jaxgd._core.fitted_function import FittedFunction
from jaxgd._core.forks import require_working_jax
from jaxgd._core.jax_internals import inside_transformation, is_traced
from jaxgd._core.jit import double_precision, jit
from jaxgd._core.partition import Partition
from jaxgd._core.result import Result, register
from jaxgd._core.summary import Summary
from jaxgd._core.tracing import trace
from jaxgd._design.blocks import Block, Data
from jaxgd._design.placement import arrange
from jaxgd._design.resident import fetch_rows
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._io import model_file
from jaxgd._io.tables.columns import missing_mask
from jaxgd._io.tables.encoding import Encoding
from jaxgd._io.tables.new_rows import read_new_rows
from jaxgd._io.types import MATRIX_NDIM, UserData
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.row_loss import read_x, require_offset_per_output
from jaxgd._solvers.base import Solver
from jaxgd.losses import MEANS, Loss, fixed_mean, mean_name, resolve

_BATCH = 1 << 14  # rows that are converted to float64, or given to a compiled mean, at once
_SMALL_BATCH = 256  # the other size that a mean is compiled for, so that a few rows are not padded to `_BATCH`
_MOST_IN_SMALL_BATCHES = 4096  # rows
LOST = ...
REPLICATES = 500  # of the bootstrap, by default


class TrainingData(Protocol):
    """The data behind a fit."""

    @property
    def latest(self) -> Summary | None:
        """The last summary that was made, if any."""

    def summarise(
        self, *, cov: str | None, clusters: UserData, level: float, counts: bool, replicates: int, seed: int
    ) -> Summary:
        """Return the summary for the arguments of `Model.summary`."""


class SavedSummary(NamedTuple):
    """In place of the data, which a saved or pickled model leaves behind."""

    latest: Summary | None = None

    def summarise(
        self, *, cov: str | None, clusters: UserData, level: float, counts: bool, replicates: int, seed: int
    ) -> Summary:
        """Return the saved summary, or raise if the arguments ask for another."""
        saved = self.latest
        has_defaults = clusters is None and (counts, replicates, seed) == (False, REPLICATES, 0)
        if saved is None or cov not in (None, saved.cov) or level != saved.level or not has_defaults:
            raise InputError(
                "standard errors need the data, which is not kept by a model that was saved, pickled or fitted "
                "inside a JAX transformation. A saved model keeps the last summary that was made before saving"
            )
        return saved


@dataclass(frozen=True, eq=False)
class _Fitted(Result):
    """A `Result` that keeps its training data, so that it can be summarised."""

    training_data: TrainingData = field(default=SavedSummary(), repr=False, kw_only=True)

    def summary(
        self,
        cov: str | None = None,
        clusters: UserData = None,
        *,
        level: float = 0.95,
        counts: bool = False,
        replicates: int = REPLICATES,
        seed: int = 0,
    ) -> Summary:
        """Return the estimates with their standard errors, intervals and p-values.

        Args:
            cov: "classical", "robust", "cluster" or "bootstrap". By default it is classical for a likelihood and
                robust otherwise. Where no formula is valid (after L1, at a bound, or with too few rows near a loss's
                kink) it is the bootstrap.
            clusters: a label per row, or the name of a column of the table.
            level: of the intervals.
            counts: the weights count identical rows. Otherwise each row is one observation.
            replicates, seed: for the bootstrap.
        """
        return self.training_data.summarise(
            cov=cov, clusters=clusters, level=level, counts=counts, replicates=replicates, seed=seed
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"training_data": SavedSummary(self.training_data.latest)}


@dataclass(frozen=True, eq=False)
class Model(_Fitted):
    """A `Result` whose `params` is one vector: the intercept if any, `coef`, then `extra`."""

    coef: np.ndarray  # (p,), or (p, K) if each column enters each of K outputs
    intercept: np.ndarray  # a NumPy scalar, or (K,)
    extra: dict[str, np.ndarray]  # the loss's own parameters, such as a scale, by name
    classes: np.ndarray | None  # the labels of a classifier, in the order of their codes
    unbounded: list[int]  # columns whose best coefficient is infinite
    dependent: list[int]  # columns that earlier ones determine
    loss: Loss = field(repr=False)
    has_offset: bool = field(repr=False)
    shares_offset: bool = field(repr=False)  # one offset may serve all its outputs
    has_intercept: bool = field(repr=False)
    encoding: Encoding | None = field(repr=False)

    @property
    def columns(self) -> list | None:
        """The name of each row of `coef`, if X was a table."""
        return None if self.encoding is None else self.encoding.names

    @property
    def _coef_by_output(self) -> np.ndarray:
        """What X multiplies: `coef`, with a column for each output if each has a formula of its own."""
        if self.encoding is None or not self.encoding.outputs:
            return self.coef
        return Layout.separate(self.encoding.widths_by_output, n_extras=0, intercept=False).split(self.coef)[1]

    def linear_predictor(
        self, X: UserData, offset: UserData = None, *, unseen: str = "error", missing: str | None = None
    ) -> np.ndarray:
        """Return eta = X @ coef + intercept + offset. Inside a JAX transformation it is a JAX array.

        Args:
            offset: per row, or a column or expression of the table. One given that way in the fit is read again.
            unseen: for a level or a combination of levels that the fit did not see, or a value outside a spline's
                range: "error", "nan", or "reference" (the baseline level, or the nearer end of the range).
            missing: "raise", or "drop" for NaN at such rows. By default arrays raise, and tables warn and give NaN.
        """
        n_features = len(self.coef)
        X, offset, blank = read_new_rows(self.encoding, n_features, X, offset, unseen, missing)
        if offset is None and self.has_offset:
            raise InputError("the model was fitted with an offset, so give one here too (offset=0 for none)")
        if offset is not None and not self.shares_offset:
            require_offset_per_output(offset, len(self.intercept))
        is_in_program = devices.is_resident(X) and inside_transformation()
        if is_in_program or is_traced(self.coef) or is_traced(X) or is_traced(offset):
            return self._traced_predictor(X, offset)  # type: ignore[return-value]
        with np.errstate(invalid="ignore", over="ignore"):
            eta = self._times(X, blank)
            eta += np.asarray(self.intercept)
            if offset is not None:
                eta += _read_offset(offset, eta, blank)
        eta[blank] = np.nan
        return eta

    def _traced_predictor(self, X: UserData, offset: UserData) -> Array:
        """Return eta by JAX's operations. The values are not known, so they are not checked."""
        eta = matmul(jnp.asarray(X, float), jnp.asarray(self._coef_by_output, float)) + self.intercept
        if offset is None:
            return eta
        return (eta.T + jnp.transpose(jnp.asarray(offset))).T  # transposed, so that one per row serves all outputs

    def _times(self, X: UserData, blank: np.ndarray) -> np.ndarray:
        """Return X @ coef, with 0 at the `blank` rows."""
        coef = np.ascontiguousarray(self._coef_by_output, np.float64)
        if devices.is_resident(X):
            eta = _resident_product(X, coef)
        elif is_sparse(X) or X.dtype == np.float64:
            eta = X @ coef
        else:  # a batch at a time, or NumPy would convert the whole of X
            starts = range(0, max(len(X), 1), _BATCH)
            eta = np.concatenate([X[start : start + _BATCH] @ coef for start in starts])
        eta[blank] = 0
        if not np.isfinite(eta).all():
            first_bad_row = int(np.argwhere(~np.isfinite(eta))[0, 0])
            self._require_finite_row(X, first_bad_row)
        return eta

    def _require_finite_row(self, X: UserData, row: int) -> None:
        cells = X.tocsr()[[row]].toarray()[0] if is_sparse(X) else fetch_rows(X, np.array([row]))[0]
        bad_columns = np.flatnonzero(~np.isfinite(cells))
        if len(bad_columns) == 0:
            return
        column = bad_columns[0]
        cell = str(cells[column]).replace("nan", "NaN")
        name = f" ({self.columns[column]})" if self.columns else ""
        raise InputError(f"X holds {cell} at row {row}, column {column}{name}; it must be finite")

    def predict(
        self, X: UserData, offset: UserData = None, *, unseen: str = "error", missing: str | None = None
    ) -> np.ndarray:
        """Return the mean for each row: a probability for a classifier, `eta` if the loss names no mean."""
        return self.mean_of(self.linear_predictor(X, offset, unseen=unseen, missing=missing))

    def classify(
        self, X: UserData, offset: UserData = None, *, unseen: str = "error", missing: str | None = None
    ) -> np.ndarray:
        """Return the most likely label for each row, in the form that `y` had; None where `predict` gives NaN."""
        return self.label_of(self.linear_predictor(X, offset, unseen=unseen, missing=missing))

    def mean_of(self, eta: np.ndarray) -> np.ndarray:
        """Return what `predict` gives for these linear predictors."""
        return eta if self.loss.mean is None else _map_rows(self.loss.mean, eta)

    def label_of(self, eta: np.ndarray) -> np.ndarray:
        """Return what `classify` gives for these linear predictors."""
        codes = eta.argmax(axis=1) if eta.ndim == MATRIX_NDIM else (eta > 0).astype(int)
        labels = codes if self.classes is None else self.classes[codes]
        blank = None if is_traced(eta) else missing_mask(eta)
        return labels if blank is None else np.where(blank, np.array(None), labels)

    def save(self, path: str | os.PathLike) -> None:
        """Write a JSON file for `jaxgd.load`. It holds no rows of data and no code."""
        model_file.write(path, self, self.training_data.latest)


register(
    Model,
    *("message", "method", "minima", "runs", "classes"),
    *("loss", "has_offset", "shares_offset", "has_intercept", "encoding"),
    omitted=("training_data",),
)


def load(path: str | os.PathLike, loss: str | Callable[..., Array] | None = None) -> Model:
    """Return the model that `Model.save` wrote. `loss` is needed only to predict with a mean of your own."""
    fields, summary = model_file.read(path)
    model = Model(**fields, training_data=SavedSummary(summary))
    return model if loss is None else _with_loss(model, resolve(loss))


def _with_loss(saved: Model, loss: Loss) -> Model:
    """Give a loaded model its loss's code. What the file knows of the loss stays, unless `loss` supplies it."""
    mean = saved.loss.mean if loss.mean is None else fixed_mean(loss.mean, np.shape(saved.intercept))
    target = saved.loss.target if saved.loss.classifies else loss.target
    model = replace(saved, loss=replace(loss, mean=mean, target=target))
    before = model_file.mean_values(saved)
    after = model_file.mean_values(model)
    if before is None:
        return model
    if after is None or after.shape != before.shape or not np.allclose(after, before, equal_nan=True):
        raise InputError("the mean of this loss is not the one that the model was fitted with")
    return model


@dataclass(frozen=True, eq=False)
class CurveFit(_Fitted):
    """The result of `fit_curve`."""

    fun: Callable[[PyTree, PyTree], Array] = field(repr=False)
    fitted: FittedFunction = field(repr=False)  # `fun` as it was at the time of the fit
    partition: Partition = field(repr=False)
    loss: Loss = field(repr=False)

    def predict(self, x: UserData) -> PyTree:
        """Return `fun(params, x)`, or the mean that it stands for, as log odds do for a probability."""
        require_working_jax()
        with double_precision():
            params, inputs = jax.tree.map(jnp.asarray, (self.partition.parameters_of(self.params), read_x(x)))
            traced = self.fitted.traced_at(jax.tree.map(lambda leaf: leaf.astype(float), params), inputs)
            eta = np.asarray(traced(params, inputs))
        return traced.restored(
            eta if self.loss.mean is None else _map_rows(self.loss.mean, eta.ravel()).reshape(eta.shape)
        )


class Resumption(NamedTuple):
    """What `minimize` goes on with, when it is given an earlier result."""

    solver: PyTree = None
    state: PyTree = None  # the solver's, as it was before the result's parameters were evaluated
    steps: int = 0  # of all the calls so far, which is where the next mini-batch comes
    value: float = np.nan
    options: Mapping[str, PyTree] = {}  # bounds and the like, and the batches; `LOST` for one that was not pickled


@dataclass(frozen=True, eq=False)
class Minimization(_Fitted):
    """The result of `minimize`. Its `summary` reads the function as a negative log-likelihood."""

    find_aux: Callable[[], PyTree] = field(repr=False, kw_only=True)  # a callback pays for `aux` only if it reads it
    resumption: Resumption = field(default=Resumption(), repr=False, kw_only=True)

    @property
    def aux(self) -> PyTree:
        """With `has_aux`, the function's second result at `params`."""
        return self.find_aux()

    @property
    def solver_state(self) -> PyTree:
        """An optax optimiser's state at `params`."""
        return None if self.resumption.state is None else self.resumption.state.memory

    def __getstate__(self) -> dict[str, object]:
        """An optax optimiser is made of closures, which cannot be pickled, and constraints and penalties often are."""
        solver = self.resumption.solver
        options = self.resumption.options
        lost = {name: LOST for name in ("constraints", "penalty") if name in options}
        resumption = self.resumption._replace(
            solver=solver if isinstance(solver, Solver | None) else LOST, options={**options, **lost}
        )
        return super().__getstate__() | {"resumption": resumption, "find_aux": partial(constant, self.aux)}


def constant(value: PyTree) -> PyTree:
    """Return the value. With that bound, it is a `find_aux`."""
    return value


register(Minimization, "message", "method", "minima", "runs", omitted=("training_data", "resumption"))


def _resident_product(X: jax.Array, coef: np.ndarray) -> np.ndarray:
    """Return X @ coef in float64, computed where X lies."""
    with double_precision(), devices.on_host():
        kernel = jax.tree_util.Partial(_block_product, coef.reshape(len(coef), -1))
        by_output = arrange(Data(X, None)).map_rows(kernel, Scaling.identity(len(coef)))
    return by_output.T.reshape(len(X), *coef.shape[1:])


def _block_product(coef: Array, block: Block) -> Array:
    return block.design.matvec(coef)


def _read_offset(offset: UserData, eta: np.ndarray, blank: np.ndarray) -> np.ndarray:
    """Return the offset in a shape that can be added to `eta`. It may hold anything at the `blank` rows."""
    offset = real_array("offset", offset)
    if offset.shape not in ((), eta.shape, (len(eta),), (len(eta), 1)):
        raise InputError(f"offset has shape {offset.shape}, but X has {len(eta)} rows")
    bad = ~np.isfinite(offset)
    if offset.ndim:
        bad[blank] = False
    reject("offset", offset, bad, "it must be finite")
    if offset.shape in ((), eta.shape):
        return offset
    one_per_row = (-1,) + (1,) * (eta.ndim - 1)
    return offset.reshape(one_per_row)


def _map_rows(function: Callable[[Array], Array], eta: np.ndarray) -> np.ndarray:
    """Return `function` of each row, in batches of two sizes so that a new row count compiles nothing."""
    if is_traced(eta):
        return jax.vmap(function)(eta)  # type: ignore[return-value]
    if name := mean_name(function, eta.shape[1:]):
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(MEANS[name](np.ascontiguousarray(eta)))
    size = _SMALL_BATCH if len(eta) <= _MOST_IN_SMALL_BATCHES else _BATCH
    n_padding = -len(eta) % size if len(eta) else size
    padded = np.pad(eta, [(0, n_padding)] + [(0, 0)] * (eta.ndim - 1))
    require_working_jax()
    with double_precision(), devices.on_host():
        traced = trace("the loss's mean", function, padded[0])
        batches = [_mapped(traced, batch) for batch in padded.reshape(-1, size, *eta.shape[1:])]
    return np.concatenate(batches)[: len(eta)]


@jit
def _mapped(function: Callable[[Array], Array], batch: Array) -> Array:
    return jax.vmap(function)(batch)
