"""Which rows each fold trains on and holds out, and the loss on those that it holds out."""

import numbers
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, PyTree, matmul
from jaxgd._core.errors import InputError
from jaxgd._core.tiered import tiered
from jaxgd._design.blocks import Block, Rows, Sums
from jaxgd._design.scaling import Scaling
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.pointwise import RowLoss

type Splits = Iterable[tuple[np.ndarray, np.ndarray]]  # of row indices, to train and to test on


@runtime_checkable
class Splitter(Protocol):
    """One of scikit-learn's, such as `KFold`."""

    def split(self, X: np.ndarray, y: np.ndarray, /, *groups: np.ndarray) -> Splits: ...


class Fold(NamedTuple):
    """One split of the rows."""

    weights: np.ndarray  # of every row, for training
    held_out: np.ndarray  # indices
    trains_on_the_rest: bool


def make_folds(
    cv: int | Splitter | Splits, spec: Spec, stratified: bool, clusters: np.ndarray | None, seed: int
) -> list[Fold]:
    """Return the folds that hold out any row that counts."""
    n_samples = spec.n_samples
    weights = spec.row_weights()
    splits = _splits(cv, jax.tree.leaves(spec.data.y)[0], weights > 0, stratified, clusters, seed)
    try:
        pairs = [(np.arange(n_samples)[train], np.arange(n_samples)[test]) for train, test in splits]
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"cv did not give pairs of row indices: {error}") from error
    folds = []
    for train, test in pairs:
        times_trained = np.bincount(train, minlength=n_samples)
        is_used_once = (times_trained + np.bincount(test, minlength=n_samples))[weights > 0] == 1
        if len(held_out := test[weights[test] > 0]):
            folds.append(Fold(weights * times_trained, held_out, bool(is_used_once.all())))
    if not folds or not all(fold.weights.any() for fold in folds):
        raise InputError("cv must give at least one fold, with rows both to train on and to hold out")
    return folds


def _splits(
    cv: object, y: np.ndarray, counts: np.ndarray, stratified: bool, clusters: np.ndarray | None, seed: int
) -> Splits:
    if isinstance(cv, numbers.Integral):
        return _shuffled(int(cv), np.flatnonzero(counts), y if stratified else None, clusters, seed)
    if isinstance(cv, str) or not isinstance(cv, Splitter | Iterable):
        raise InputError(f"cv must be a number of folds, a scikit-learn splitter or (train, test) pairs, not {cv!r}")
    if not isinstance(cv, Splitter):
        return cv
    # A splitter sees every row, so that one with a fold per row (PredefinedSplit) lines up.
    labels = np.where(counts, y, y[counts.argmax()]) if y.ndim == 1 else y
    return cv.split(np.zeros((len(y), 1)), labels, *([] if clusters is None else [clusters]))


def _shuffled(
    n_folds: int, rows: np.ndarray, classes: np.ndarray | None, clusters: np.ndarray | None, seed: int
) -> Splits:
    """Deal the rows, or whole clusters, to the folds in a random order; class by class, if there are classes."""
    n_units = len(rows) if clusters is None else clusters.max() + 1
    if not 1 < n_folds <= n_units:
        units = "rows" if clusters is None else "clusters"
        raise InputError(f"cv must be from 2 to the number of {units}, {n_units}, not {n_folds}")
    order = np.random.default_rng(seed).permutation(n_units)
    if classes is not None and clusters is None:
        order = order[np.argsort(classes[rows][order], kind="stable")]
    fold = np.argsort(order) % n_folds
    if clusters is not None:
        fold = fold[clusters[rows]]
    return [(rows[fold != index], rows[fold == index]) for index in range(n_folds)]


def held_out_loss(rows: Rows, spec: Spec, params: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mean loss for each row of `params`, and the weight that it is taken over."""
    intercepts, coefs, extras = spec.layout.split(params)
    coefs = coefs.transpose(1, 0, 2).reshape(spec.layout.n_features, -1)
    kernel = Partial(_losses, spec.loss, intercepts, coefs, extras)
    totals, weight = rows.sum_blocks(kernel, Scaling.identity(len(coefs)))
    return totals / weight, weight


def _losses(loss: RowLoss, intercepts: Array, coefs: Array, extras: Array, block: Block) -> Sums:
    eta = block.design.matvec(coefs).reshape(*intercepts.shape, -1)
    eta += intercepts[..., None] + (0 if block.offset is None else block.offset)
    return Sums(matmul(_values(loss, extras, eta, block.y, block.weights), block.weights), block.weights)


@partial(tiered, rows_from=2)
def _values(loss: RowLoss, extras: Array, etas: Array, y: PyTree, weights: Array) -> Array:
    arguments = jnp.concatenate([etas, jnp.broadcast_to(extras[..., None], (*extras.shape, len(weights)))], axis=1)
    values = jax.vmap(jax.vmap(loss, -1), (0, None))(arguments, y)
    return jnp.where(weights > 0, values, 0)
