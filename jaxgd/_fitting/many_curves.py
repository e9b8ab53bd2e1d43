"""Least-squares fits of one function to many curves.

Batches of curves take Marquardt's steps together, in rounds. A later round takes only the unfinished curves, so that
few wait for the slowest. A curve whose verdict is then not clean is fitted alone, under the supervisor.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import devices, tolerances
from jaxgd._core.arrays import floor_power_of_two, padded_size, pytree, static
from jaxgd._core.backend import Array, Scalar, namespace
from jaxgd._core.errors import InputError
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Bounds, Nonsmooth
from jaxgd._core.parallel import map_batches
from jaxgd._core.progress import ProgressBar
from jaxgd._core.result import Status, has_converged
from jaxgd._design.device_rows import temporary_cells
from jaxgd._design.placement import has_room
from jaxgd._design.resident import fetch_rows
from jaxgd._fitting import cost_model
from jaxgd._fitting.descent import descend
from jaxgd._fitting.plateau import FunctionExaminer
from jaxgd._fitting.verdict import Candidate, judge
from jaxgd._objectives.curve import CurveObjective
from jaxgd._solvers import marquardt
from jaxgd._solvers.run import Settings

_ROUNDS = (6, 4, 24, 200)  # steps
_HOST_BATCH_CELLS = 1 << 16  # of the Jacobians of a batch, which then stay in a core's cache
_HOST_BATCHES_AT_ONCE = 256  # between two updates of the progress bar
_LATER_DEVICE_BATCH = 1 << 14  # curves, once most are done


@pytree
class Curves:
    """The data of all the curves, with a row for each."""

    objective: CurveObjective  # its y, its weights and its `own_inputs` are placeholders
    y: Array
    weights: Array | None  # or one row for all
    own_inputs: dict[int, Array]  # by their place among the function's arrays
    fixed: Array | None = None  # marks the parameters that keep each curve's start
    has_known_errors: bool = static(default=False)  # the weights are 1 / sigma^2

    def one(self, start: Array, y: Array, weights: Array | None, own_inputs: dict[int, Array]) -> CurveObjective:
        """Return the objective of one curve, from its rows."""
        function = self.objective.function
        inputs = [own_inputs.get(place, shared) for place, shared in enumerate(function.arrays)]
        weights = self.weights if weights is None else weights
        shares = np.float64(1 / len(y)) if weights is None else weights / weights.sum(dtype=float)
        penalty = self.objective.penalty
        if self.fixed is not None:
            xp = namespace(start, self.fixed)
            sides = (penalty.project_on_domain(np.full(len(start), end)) for end in (-np.inf, np.inf))
            penalty = Nonsmooth((Bounds(*(xp.where(self.fixed, start, side) for side in sides)),))
        function = replace(function, arrays=inputs)
        return replace(self.objective, function=function, y=y.astype(float), weights=shares, penalty=penalty)

    def known_variance(self, weights: Array | None) -> Scalar | None:
        """Return what the inverse Hessian of a curve's mean loss is multiplied by, if that is not to be estimated."""
        weights = self.weights if weights is None else weights
        return 1 / weights.sum() if self.has_known_errors and weights is not None else None

    @property
    def per_curve(self) -> tuple[Array, Array | None, dict[int, Array]]:
        has_own_weights = self.weights is not None and self.weights.shape == self.y.shape
        return self.y, self.weights if has_own_weights else None, self.own_inputs


class Fits(NamedTuple):
    """Each field has a row for each curve."""

    params: np.ndarray
    stderr: np.ndarray
    value: np.ndarray
    status: np.ndarray  # RUNNING while the verdict is not clean
    damping: np.ndarray
    lacks_derivatives: np.ndarray


@dataclass(frozen=True)
class _Batches:
    """Runs chosen curves on the default device, and writes their results to `fits`."""

    curves: Curves
    fits: Fits
    tol: float

    def differenced(self) -> "_Batches":
        """Return these with finite differences wherever autodiff gives NaN, as it does for (x / a) ** b at x = 0."""
        return replace(self, curves=replace(self.curves, objective=replace(self.curves.objective, differenced=True)))

    def run(self, chosen: np.ndarray, size: int, limit: int) -> None:
        def run_batch(members: np.ndarray) -> None:
            padded = np.resize(members, size)
            start = (self.fits.params[padded], self.fits.damping[padded])
            found = _fit_batch(self.curves, padded, *start, np.float64(limit), np.float64(self.tol))
            for whole, part in zip(self.fits, found, strict=True):
                whole[members] = np.asarray(part)[: len(members)]

        map_batches(run_batch, np.split(chosen, range(size, len(chosen), size)))


def device_for_curves(curves: Curves, accelerator: jax.Device | None) -> jax.Device:
    """Return the device to fit them on: where y is, or else an accelerator if they are many and it has room."""
    if devices.is_resident(curves.y):
        return next(iter(curves.y.devices()))
    if accelerator is None or curves.y.size < cost_model.UPLOADED_POINTS:
        return devices.host()
    n_bytes = sum(array.nbytes for array in jax.tree.leaves(curves.per_curve))
    return accelerator if has_room(accelerator, n_bytes) else devices.host()


def fit_all(curves: Curves, starts: np.ndarray, settings: Settings) -> Fits:
    """Return the fit of each curve, computed on the default device. `starts` has a row for each."""
    n_curves = len(starts)
    status = np.full(n_curves, Status.RUNNING, np.int32)
    damping = np.full(n_curves, marquardt.FIRST_DAMPING)
    fits = Fits(starts.copy(), np.empty_like(starts), np.empty(n_curves), status, damping, np.zeros(n_curves, bool))
    batches = _Batches(devices.upload(curves, devices.default()), fits, settings.tol)
    size = _batch_size(curves, starts)
    step = size if devices.on_accelerator() else size * _HOST_BATCHES_AT_ONCE
    unfinished = np.arange(n_curves)
    with ProgressBar(settings.progress, n_curves, "curves") as bar:
        for limit in _ROUNDS:
            for first in range(0, len(unfinished), step):
                batches.run(unfinished[first : first + step], size, limit)
                bar.update(int(np.count_nonzero(status)))
            unfinished = unfinished[status[unfinished] == Status.RUNNING]
            if fits.lacks_derivatives[unfinished].any():
                batches = batches.differenced()
            size = min(size, _LATER_DEVICE_BATCH)
        with devices.on_host():
            if len(unfinished) >= cost_model.MANY_UNFINISHED_CURVES:
                curves = replace(curves, objective=curves.objective.for_many_fits())
            alone = [_fit_alone(curves, index, starts[index], settings) for index in unfinished.tolist()]
    if alone:
        params, values, statuses = zip(*alone, strict=True)
        fits.params[unfinished] = params
        batches.run(unfinished, size, 0)  # for their standard errors
        fits.value[unfinished] = values
        status[unfinished] = statuses
    fits.stderr[~np.asarray(has_converged(status))] = np.nan
    fits.params[status == Status.BAD_START] = np.nan
    return fits


def _batch_size(curves: Curves, starts: np.ndarray) -> int:
    n_curves, n_params = starts.shape
    cells = temporary_cells(devices.default()) if devices.on_accelerator() else _HOST_BATCH_CELLS
    affordable = cells // (max(curves.objective.function.cells(), curves.y.shape[1], n_params) * n_params)
    return min(padded_size(n_curves), floor_power_of_two(affordable))


def _fit_alone(curves: Curves, index: int, start: np.ndarray, settings: Settings) -> tuple[np.ndarray, float, Status]:
    rows = jax.tree.map(lambda array: fetch_rows(array, np.array([index]))[0], curves.per_curve)
    try:
        run = descend(devices.fetched(curves.one(start, *rows)), start, replace(settings, progress=False))
    except InputError:
        return start, np.nan, Status.BAD_START
    return run.params, run.value, run.status


@jit
def _fit_batch(curves: Curves, members: Array, starts: Array, damping: Array, limit: Scalar, tol: Scalar) -> tuple:
    """Return the fields of `Fits` for these curves."""

    def fit_one(rows: tuple, start: Array, damping: Array) -> tuple:
        objective = curves.one(start, *rows)
        iterate = marquardt.iterate_from(objective, start, damping, limit, tol)
        assessed = marquardt.assess(objective, iterate)
        value = iterate.evaluation.value
        status = jnp.where(assessed.optimality <= tol, Status.CONVERGED, Status.MAX_STEPS)
        examiner = FunctionExaminer(objective, probes=False, is_gauss_newton=True)
        verdict = judge(Candidate(iterate.x, value, status, assessed.diagnostics), examiner)
        status = jnp.where(verdict.is_clean, verdict.status, Status.RUNNING)
        status = jnp.where(jnp.isfinite(value) & jnp.any(objective.weights > 0), status, Status.BAD_START)
        stderr = _stderr(objective, value, assessed, curves.known_variance(rows[1]))
        return iterate.x, stderr, value, status, iterate.damping, ~iterate.has_derivatives

    rows = jax.tree.map(lambda array: array[members], curves.per_curve)
    return jax.vmap(fit_one)(rows, starts, damping)


def _stderr(objective: CurveObjective, value: Scalar, assessed: marquardt.Assessment, known: Scalar | None) -> Array:
    """Return the root of the diagonal of s^2 (J' W J)^-1, which is 2 f H^-1 / (n - k) for the mean loss f.

    No formula holds at a bound that is not fixed, or where the curve does not determine its parameters.
    """
    n_points = jnp.count_nonzero(jnp.broadcast_to(objective.weights, objective.y.shape))
    freedom = n_points - assessed.free.sum()
    variance = jnp.diagonal(assessed.inverse) * (2 * value / freedom if known is None else known)
    found = assessed.diagnostics
    is_fixed = objective.penalty.fixed(variance)
    is_regular = jnp.where(assessed.free, found.pivots > tolerances.VANISHED_CURVATURE * found.diagonal, is_fixed)
    return jnp.where(
        is_regular.all() & ((freedom > 0) | (known is not None)) & assessed.free, jnp.sqrt(variance), jnp.nan
    )
