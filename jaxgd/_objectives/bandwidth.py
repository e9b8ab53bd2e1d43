"""The bandwidth at which the smoothing of a loss with kinks starts."""

import numpy as np

from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, PyTree, Scalar, namespace
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._objectives.row_sums import terms_at_each

_BANDWIDTHS = 4.0 ** np.arange(-40, 41)  # that are tried, to cover any units of y
_FINEST_ULPS = 1e4  # a narrower first bandwidth would leave too few digits in its differences
_ADDITIVE = 1e-5  # outputs whose effects add up to within this share do not interact


def first_bandwidth(loss: RowLoss, arguments: Array, y: PyTree, fallback: Scalar) -> Array:
    """Return how far a row is from its kink, on average; `fallback` if these rows all sit on theirs.

    It is zero if the slope never changes, or if the outputs interact, because each is smoothed on its own.
    """
    xp = namespace(arguments)
    axes = np.eye(loss.n_outputs, len(arguments), dtype=arguments.dtype)[:, :, None]
    every = axes.sum(0)
    ladder = _BANDWIDTHS.astype(arguments.dtype)
    shifts = np.concatenate([0 * ladder[:1], -ladder, ladder])
    slopes = terms_at_each(loss, arguments + shifts[:, None, None] * every, y).slope
    below, above = xp.split(slopes[1:], 2)
    jumps = xp.nan_to_num(xp.abs((above - below) * every).sum(1), nan=0, posinf=0)
    enough = xp.minimum(xp.abs(slopes[0] * every).sum(0), jumps.max(0) / 2)
    distances = xp.where((jumps >= enough) & (jumps > 0), ladder[:, None], xp.inf).min(0)
    bandwidth = xp.where(xp.isfinite(distances), distances, 0).mean() / 2
    finest = xp.maximum(_FINEST_ULPS * epsilon(arguments) * xp.abs(arguments * every).max(), ladder[1])
    bandwidth = xp.where(bandwidth > finest, bandwidth, xp.maximum(fallback, finest))
    bandwidth = xp.where(jumps.max() > 0, bandwidth, 0)
    if len(axes) == 1:
        return bandwidth

    values = terms_at_each(loss, arguments + bandwidth * np.stack([0 * every, every, *axes]), y).value
    together = values[1] - values[0]
    separately = values[2:] - values[0]
    is_additive = xp.abs(together - separately.sum(0)).sum() <= _ADDITIVE * xp.abs(separately).sum()
    return xp.where(is_additive, bandwidth, 0)
