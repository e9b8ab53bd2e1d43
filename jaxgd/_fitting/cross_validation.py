"""Which rows each fold trains on and holds out, and the loss on those that it holds out."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.numpy_rows import NumpyRows
from jaxgd._design.scaling import Scaling
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.pointwise import RowLoss


class Fold(NamedTuple):
    weights: np.ndarray  # of every row, for training
    held_out: np.ndarray  # indices
    trains_on_the_rest: bool


def make_folds(cv: Any, spec: Spec, stratified: bool, clusters: np.ndarray | None, seed: int) -> list[Fold]:
    count, y = spec.n_samples, jax.tree.leaves(spec.data.y)[0]
    weights = np.ones(count) if spec.data.weights is None else spec.data.weights.astype(float)
    live = np.flatnonzero(weights)
    if isinstance(cv, numbers.Integral):
        units = len(live) if clusters is None else clusters.max() + 1
        if not 2 <= int(cv) <= units:
            raise InputError(
                f"cv must be from 2 to the number of {'rows' if clusters is None else 'clusters'}, {units}, not {cv}"
            )
        order = np.random.default_rng(seed).permutation(units)
        if stratified and clusters is None:
            order = order[np.argsort(y[live][order], kind="stable")]
        fold = np.argsort(order) % int(cv)
        fold = fold if clusters is None else fold[clusters[live]]
        splits: Any = ((live[fold != index], live[fold == index]) for index in range(int(cv)))
    elif hasattr(cv, "split") and not isinstance(cv, str):
        # A splitter sees every row, so that one with a fold per row (PredefinedSplit) lines up.
        labels = np.where(weights > 0, y, y[live[0]]) if y.ndim == 1 else y
        splits = cv.split(np.zeros((count, 1)), labels, *([] if clusters is None else [clusters]))
    elif hasattr(cv, "__iter__") and not isinstance(cv, str):
        splits = cv
    else:
        raise InputError(f"cv must be a number of folds, a scikit-learn splitter or (train, test) pairs, not {cv!r}")
    try:
        pairs = [(np.arange(count)[train], np.arange(count)[test]) for train, test in splits]
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"cv did not give pairs of row indices: {error}") from error
    folds = []
    for train, test in pairs:
        trained, held_out = np.bincount(train, minlength=count), test[weights[test] > 0]
        if len(held_out):
            once = (trained + np.bincount(test, minlength=count))[live] == 1
            folds.append(Fold(weights * trained, held_out, bool(once.all())))
    if not folds or not all(fold.weights.any() for fold in folds):
        raise InputError("cv must give at least one fold, with rows both to train on and to hold out")
    return folds


def held_out_loss(rows: NumpyRows, spec: Spec, params: np.ndarray) -> tuple[np.ndarray, float]:
    """The mean loss for each row of `params`, and the weight that it is taken over."""
    intercepts, coefs, extras = spec.layout.split(params)
    coefs = coefs.transpose(1, 0, 2).reshape(spec.layout.n_features, -1)
    totals, weight = rows.sum_blocks(
        Partial(_losses, spec.loss, intercepts, coefs, extras), Scaling.identity(len(coefs))
    )
    return totals / weight, weight


def _losses(loss: RowLoss, intercepts: Array, coefs: Array, extras: Array, block: Block) -> Sums:
    eta = block.design.matvec(coefs).reshape(*intercepts.shape, -1)
    eta += intercepts[..., None] + (0 if block.offset is None else block.offset)
    return Sums(np.asarray(_totals(loss, eta, extras, block.y, block.weights)), block.weights)


@jit
def _totals(loss: RowLoss, etas: Array, extras: Array, y: Any, weights: Array) -> Array:
    local = jnp.concatenate([etas, jnp.broadcast_to(extras[..., None], (*extras.shape, len(weights)))], axis=1)
    values = jax.vmap(jax.vmap(loss, -1), (0, None))(local, y)
    return jnp.where(weights > 0, values, 0) @ weights
