"""A pilot sample of a few rows: how to centre and scale, where to start, and what the loss is like.

It only chooses routes, starting points and units. No answer's accuracy rests on it.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxgd._core.backend import Array, Flag, PyTree, Scalar, absolute, cond, like, namespace
from jaxgd._design.blocks import Block, Data, RowIndex
from jaxgd._design.matrix import DesignMatrix, entry_sizes
from jaxgd._design.resident import fetch_rows
from jaxgd._design.scaling import Scaling, power_of_two
from jaxgd._design.storage import densified, is_sparse
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.bandwidth import first_bandwidth
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import FEW_ARGUMENTS, RowLoss
from jaxgd._objectives.row_sums import slope_change, terms_at_each
from jaxgd.losses import MEANS

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ROWS = 128
_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2
_THREE_PLACES = np.array([1, 3, 5]) / 6  # the middles of the thirds of the rows
_WILD = 8  # times the mean distance from the median; such a value does not set the centre or the scale
_OFF_THE_KINK = 1 / 7919  # of the spread; the reciprocal of a prime, so that no row of round numbers is hit
_FAR_SPREADS = 20  # from the median, where a redescending loss has given up
_TIE = 1e-12  # guesses whose losses differ by less are equal, and the simplest is taken
_ROUNDING = 1e-6  # of a value or a slope, generously
# Shares of the rows.
_FEW_CURVED = 0.05
_MANY_CONCAVE = 0.1
# The eta whose mean is a given one.
_LINKS: dict[Callable | None, Callable[[Array], Array]] = {
    None: lambda mean: mean,
    MEANS["exp"]: lambda mean: namespace(mean).log(abs(mean)),
    MEANS["sigmoid"]: lambda mean: namespace(mean).log(mean / (1 - mean)),
}


class LossProperties(NamedTuple):
    """The defaults are those of a smooth, convex loss of one output, with a log or a logit link."""

    intercept: Scalar = 0.0  # the best constant eta among a few guesses
    curvature: Scalar = 1.0  # the mean size of a row's, there
    residual_scale: Scalar = 1.0  # the mean size of a row's slope, over that
    is_piecewise_linear: Flag = np.False_  # almost no row has curvature there
    is_shift_invariant: Flag = np.False_  # adding a constant to all outputs changes nothing
    is_convex: Flag = np.True_  # as far as was seen
    redescends: Flag = np.False_  # many rows lie where the loss bends down or has levelled off
    has_no_slope: Flag = np.False_  # it has a value but no slope, wherever it was tried


def sample(data: Data, columns: np.ndarray | None = None) -> Data:
    """Return rows that count, spread over the data, as float64. Of a sparse X, only `columns` if they are given."""
    weights = data.weights
    if weights is None or weights.all():
        chosen = (_positions() * data.X.shape[0]).astype(int)
    else:
        counted = np.flatnonzero(weights)
        chosen = counted[(_positions() * len(counted)).astype(int)]

    def picked(array: PyTree) -> np.ndarray:
        array = fetch_rows(array, chosen)
        if is_sparse(array):
            array = (array if columns is None else array[:, columns]).toarray()
        return np.asarray(array, np.float64)

    return jax.tree.map(picked, Data(data.X, data.y, None, data.offset))


@cache
def _positions() -> np.ndarray:
    """Return one in each of ROWS equal stretches of (0, 1), placed irregularly so that periodic data cannot hide."""
    return (np.arange(ROWS) + np.arange(ROWS) ** 2 * _GOLDEN_RATIO % 1) / ROWS


def _median_of_three(rows: Array) -> Array:
    """Return a centre that makes a constant column exactly zero, and that one wild value cannot move."""
    xp = namespace(rows)
    first, second, third = rows
    return xp.minimum(xp.maximum(first, xp.minimum(second, third)), xp.maximum(second, third))


def scaling_of(X: Array, intercept: bool) -> Scaling:
    """Return a trimmed mean and half a trimmed range of each column. With no intercept, none is centred."""
    xp = namespace(X)
    typical = _median_of_three(X[(_THREE_PLACES * ROWS).astype(int)]) if intercept else xp.zeros(X.shape[1], X.dtype)
    deviation = X - typical
    distance = abs(deviation)
    trimmed = xp.where(distance <= _WILD * distance.mean(0), deviation, 0)
    centre = typical + trimmed.mean(0) if intercept else typical
    spread = abs(trimmed).max(0) / 2
    for fallback in (distance.max(0), abs(centre)):
        spread = xp.where(spread > 0, spread, fallback)
    return Scaling(centre, 1 / power_of_two(xp.where(spread > 0, spread, 1)))


def sparse_scaling(
    of_dense: Scaling, X: "DesignMatrix | csr_array", places: np.ndarray, by_entry_size: bool
) -> Scaling:
    """Extend the scaling of the dense columns. The others stay uncentred, and so exactly zero where they are."""
    centre = np.zeros(X.shape[1])
    inv_scale = np.ones(X.shape[1])
    if by_entry_size:
        sizes = entry_sizes(X)
        inv_scale /= power_of_two(np.where((sizes > 0) & (sizes < np.inf), sizes, 1))
    centre[places] = of_dense.centre
    inv_scale[places] = of_dense.inv_scale
    return Scaling(centre, inv_scale)


def median_centring(spec: Spec) -> Scaling:
    """Centre by three rows and do not scale, which is enough for well-conditioned columns."""
    X, _, weights, _ = spec.data
    if not spec.layout.intercept:
        return Scaling.identity(X.shape[1])
    chosen = (_THREE_PLACES * spec.n_counted).astype(int)
    three = densified(X[chosen if weights is None else np.flatnonzero(weights)[chosen]])
    return Scaling(_median_of_three(three).astype(float), np.ones(X.shape[1]))


def declared_properties(spec: Spec) -> LossProperties | None:
    """Return the properties with no sample, for a loss that says enough about itself; else None."""
    if not (spec.convex and spec.loss.smooth and spec.layout.n_outputs == 1):
        return None
    has_link = spec.loss_is_quadratic() if spec.mean is None else spec.mean in _LINKS
    if not (has_link and spec.layout.intercept) or isinstance(spec.data.y, tuple):
        return LossProperties()
    weights = spec.data.weights
    counted = slice(None) if weights is None else weights > 0
    return _with_intercept(spec.data.y[counted], spec.data.offset, counted, spec.mean)


def _with_intercept(
    y: np.ndarray, offset: np.ndarray | None, counted: RowIndex, mean: Callable | None
) -> LossProperties:
    intercept = _LINKS[mean](y.mean(dtype=float))
    residual_scale = np.inf if mean is None else 1.0  # a quadratic's curvature never changes
    return LossProperties(intercept if offset is None else intercept - offset[counted].mean(), 1.0, residual_scale)


class _Probes(NamedTuple):
    """The loss at several values of eta for each row. The first few are guesses at a constant."""

    guesses: Array
    spread: Array  # of y
    eta: Array  # (probes, outputs, rows)
    value: Array
    slope: Array
    curvature: Array  # along one direction


def loss_properties(rows: Data, spec: Spec) -> LossProperties:
    """Return what the loss is like on the sample."""
    xp = namespace(rows.X)
    probes = _probes(rows, spec)
    count = len(probes.guesses)
    scores = probes.value[:count].sum(1)
    scores = xp.where(xp.isfinite(scores), scores, xp.inf)
    is_best = scores <= scores.min() + _TIE * abs(scores.min())
    best = xp.where(is_best, xp.arange(count), count).min() % count if spec.layout.intercept else 0
    curvature = abs(probes.curvature[best]).mean()
    slope = abs(probes.slope[best]).mean()
    shift_slope = abs(probes.slope[best].mean(0)).mean()
    properties = LossProperties(
        intercept=probes.guesses[best],
        curvature=xp.where(curvature > 0, curvature, 1),
        residual_scale=xp.where((curvature > 0) & (slope > 0), slope / curvature, xp.inf),
        is_piecewise_linear=(probes.curvature[best] > 0).mean() < _FEW_CURVED,
        is_shift_invariant=(shift_slope <= _ROUNDING * slope) & (slope > 0) & (spec.layout.n_outputs > 1),
    )
    if spec.convex:
        return properties

    # A convex loss lies above each of its tangents.
    rise = (probes.slope[:, None] * (probes.eta - probes.eta[:, None])).sum(2)
    margin = _ROUNDING * absolute(probes.value)
    tangent = rise - _ROUNDING * abs(rise) + (probes.value - margin)[:, None]
    is_below = tangent > probes.value + margin + margin[best].mean()
    is_concave = probes.curvature < -_ROUNDING * (curvature + slope / probes.spread)
    has_given_up = is_concave[best] | (is_below[best].any(0) & (probes.curvature[best] == 0))

    def has_no_slope() -> Flag:
        return ~(probes.slope.any() | probes.curvature.any()) & probes.value.any() & xp.isfinite(probes.value).all()

    return properties._replace(
        is_convex=~(is_below.any() | is_concave.any()),
        redescends=has_given_up.mean() > _MANY_CONCAVE,
        has_no_slope=cond(slope == 0, has_no_slope, lambda: np.False_),
    )


def _probes(rows: Data, spec: Spec) -> _Probes:
    xp = namespace(rows.X)
    y = jax.tree.map(lambda part: part.T, rows.y)
    offset = xp.zeros((1, ROWS), rows.X.dtype) if rows.offset is None else rows.offset.T.reshape(-1, ROWS)
    target = jax.tree.leaves(y)[0].reshape(-1, ROWS)[0]
    target = xp.where(xp.isfinite(target), target, 0)
    net = target - offset[0]
    median = xp.sort(net)[ROWS // 2]
    spread = abs(net - median).mean()
    by_links = [link(target.mean()) - offset[0].mean() for mean, link in _LINKS.items() if mean is not None]
    guesses = [0, 1, median + _OFF_THE_KINK * spread, *by_links]
    constants = xp.array([*guesses, median - _FAR_SPREADS * spread, median + _FAR_SPREADS * spread], target.dtype)
    eta = xp.concatenate([constants[:, None, None] + offset, target + 0 * offset[None]])
    eta = xp.broadcast_to(eta, (len(eta), spec.layout.n_outputs, ROWS))
    extras = xp.broadcast_to(xp.asarray(spec.extras, target.dtype)[:, None], (len(eta), len(spec.extras), ROWS))
    found = _terms_at(spec.loss, xp.concatenate([eta, extras], axis=1), y)
    return _Probes(constants[: len(guesses)], spread, eta, *found)


def _terms_at(loss: RowLoss, arguments: Array, y: PyTree) -> tuple[Array, Array, Array]:
    """Return, at each of several arguments, every row's value, its slope in eta, and its curvature along one line."""
    xp = namespace(arguments)
    outputs = loss.n_outputs
    n_arguments = arguments.shape[1]
    direction = np.pad(np.cos(np.arange(outputs) ** 2.0), (0, n_arguments - outputs)).astype(arguments.dtype)[:, None]
    # Where the whole matrix is small, the fit will need it too, and then the loss is differentiated only once.
    terms = terms_at_each(loss, arguments, y, curvature=n_arguments <= FEW_ARGUMENTS)
    if terms.curvature is None:
        move = np.broadcast_to(direction, (n_arguments, ROWS))
        change = xp.stack([slope_change(loss, each, move, y, np.ones(ROWS, move.dtype)) for each in arguments])
    else:
        change = (terms.curvature[:, :outputs, :outputs] * direction[:outputs]).sum(2)
    curvature = (like(arguments, change)[:, :outputs] * direction[:outputs]).sum(1) / np.sum(direction**2)
    return terms.value, terms.slope[:, :outputs], curvature


def sample_bandwidth(model: LinearModel, rows: Data, x: Array, fallback: Scalar) -> Array:
    """Return the `first_bandwidth` at x. `rows` are a sample with all the columns."""
    y, offset = jax.tree.map(lambda array: array.T, (rows.y, rows.offset))
    arguments = model.arguments(x, Block(model.scaling.apply(rows.X, 0), y, np.ones(ROWS), offset))
    return first_bandwidth(model.loss, arguments, y, fallback)
