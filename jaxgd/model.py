"""Fitted models: results that can predict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array, is_traced, matmul, real_array, reject
from jaxgd.design.storage import is_sparse
from jaxgd.errors import InputError
from jaxgd.losses import Loss
from jaxgd.observations import read_x
from jaxgd.result import Result, register
from jaxgd.tracing import trace

_BATCH = 1 << 14


@dataclass(frozen=True, eq=False)
class Model(Result):
    """A `Result` whose `params` is one vector: the intercept if any, `coef`, then `extra`."""

    coef: np.ndarray  # (p,), or (p, K) for K outputs
    intercept: Any  # a number, or (K,)
    extra: dict[str, Any]
    columns: list | None  # the names, if X was a data frame
    classes: np.ndarray | None  # the labels of a classifier, in the order of their codes
    unbounded: list[int]  # columns whose best coefficient is infinite
    dependent: list[int]  # columns that earlier ones determine
    loss: Loss = field(repr=False)
    has_offset: bool = field(repr=False)

    def linear_predictor(self, X: Any, offset: Any = None) -> np.ndarray:
        """eta = X @ coef + intercept + offset."""
        if self.columns is not None and list(getattr(X, "columns", self.columns)) != self.columns:
            if missing := [name for name in self.columns if name not in list(X.columns)]:
                raise InputError(f"X lacks the column {missing[0]!r}, which the model was fitted on")
            X = X[self.columns]
        width, traced = len(self.coef), is_traced(self.coef) or is_traced(X) or is_traced(offset)
        if not is_sparse(X):
            X = jnp.asarray(X) if traced else real_array("X", X)
            if X.ndim == 1:
                X = X[:, None] if width == 1 else X[None]
        if X.ndim != 2 or X.shape[1] != width:
            raise InputError(f"X has shape {X.shape}, but the model was fitted on {width} columns")
        if offset is None and self.has_offset:
            raise InputError("the model was fitted with an offset, so give one here too (offset=0 for none)")
        if traced:
            eta = matmul(X.astype(float), jnp.asarray(self.coef, float)) + self.intercept
            return eta if offset is None else (eta.T + jnp.transpose(jnp.asarray(offset))).T
        coef = np.asarray(self.coef, np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            if is_sparse(X) or X.dtype == np.float64:
                eta = X @ coef
            else:  # a batch at a time, or NumPy would convert the whole of X
                eta = np.concatenate([X[row : row + _BATCH] @ coef for row in range(0, len(X) or 1, _BATCH)])
        if not np.isfinite(eta).all():
            row = int(np.argwhere(~np.isfinite(eta))[0, 0])
            cells = X.tocsr()[[row]].toarray()[0] if is_sparse(X) else X[row]
            for column in np.flatnonzero(~np.isfinite(cells)):
                raise InputError(f"X holds {cells[column]} at row {row}, column {column}; it must be finite")
        eta += np.asarray(self.intercept)
        if offset is not None:
            offset = real_array("offset", offset)
            reject("offset", offset, ~np.isfinite(offset), "it must be finite")
            if offset.shape not in ((), eta.shape, (len(eta),), (len(eta), 1)):
                raise InputError(f"offset has shape {offset.shape}, but X has {len(eta)} rows")
            eta += offset if offset.shape in ((), eta.shape) else offset.reshape(-1, *[1] * (eta.ndim - 1))
        return eta

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The mean for each row: a probability for a classifier, `eta` if the loss names no mean."""
        eta = self.linear_predictor(X, offset)
        return eta if self.loss.mean is None else _map_rows(self.loss.mean, eta)

    def classify(self, X: Any, offset: Any = None) -> np.ndarray:
        """The most likely label for each row, in the form that `y` had."""
        eta = self.linear_predictor(X, offset)
        codes = eta.argmax(axis=1) if eta.ndim == 2 else (eta > 0).astype(int)
        return codes if self.classes is None else self.classes[codes]


register(Model, "message", "minima", "runs", "columns", "classes", "unbounded", "dependent", "loss", "has_offset")


@dataclass(frozen=True, eq=False)
class CurveFit(Result):
    """The result of `fit_curve`."""

    fun: Callable[[Any, Any], Array] = field(repr=False)
    loss: Loss = field(repr=False)

    def predict(self, x: Any) -> np.ndarray:
        """`fun(params, x)`, or the mean that it stands for if the loss names one."""
        with jax.enable_x64(True):
            eta = np.asarray(self.fun(*jax.tree.map(jnp.asarray, (self.params, read_x(x)))))
        return eta if self.loss.mean is None else _map_rows(self.loss.mean, eta.ravel()).reshape(eta.shape)


def _map_rows(function: Callable[[Array], Array], eta: np.ndarray) -> np.ndarray:
    """`function` of each row, in batches of two sizes so that a new row count compiles nothing."""
    if is_traced(eta):
        return jax.vmap(function)(eta)
    size = 256 if len(eta) <= 4096 else _BATCH
    padded = np.pad(eta, [(0, -len(eta) % size if len(eta) else size)] + [(0, 0)] * (eta.ndim - 1))
    with jax.enable_x64(True):
        traced = trace("the loss's mean", function, padded[0])
        batches = [_mapped(traced, batch) for batch in padded.reshape(-1, size, *eta.shape[1:])]
    return np.concatenate(batches)[: len(eta)]


@jax.jit
def _mapped(function: Callable[[Array], Array], batch: Array) -> Array:
    return jax.vmap(function)(batch)
