"""The public `fit_path`."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from jaxgd import losses, penalties
from jaxgd._api.report import model_of, notes
from jaxgd._api.request import Request
from jaxgd._core import devices, tolerances
from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError, JaxgdError
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision
from jaxgd._core.progress import ProgressBar
from jaxgd._design.blocks import Data
from jaxgd._fitting.cross_validation import Splits, Splitter, make_folds
from jaxgd._fitting.grid import DefaultGrid, Scores
from jaxgd._fitting.messages import require_success
from jaxgd._fitting.path import PathProblem
from jaxgd._fitting.planner import placed
from jaxgd._fitting.problem import PreparedData, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.validation import GivenPenalty, Options, PerColumn, read_penalty
from jaxgd._io.tables.reading import read_clusters
from jaxgd._io.types import UserData
from jaxgd._objectives.penalties import Penalties
from jaxgd._solvers.base import Solver
from jaxgd._solvers.optax_adapter import Optimiser
from jaxgd._solvers.run import Settings
from jaxgd.model import Model

LONGEST_GRID = 10_000
_ENDS_EARLY = "The path ends after {} of {} strengths: at the next, the rows or those of a fold are fitted perfectly."


@dataclass(frozen=True, eq=False)
class Path:
    """The fits along a grid of `l1`. The rest is None without cross-validation."""

    l1: np.ndarray
    coef: np.ndarray  # (grid, p), or (grid, p, K)
    intercept: np.ndarray
    model: Callable[[int], Model] = field(repr=False)  # at that place in the grid
    best: Model | None = field(default=None, repr=False)  # of least held-out loss
    best_l1: float | None = None
    cv_loss: np.ndarray | None = field(default=None, repr=False)  # the mean loss of a held-out row
    cv_stderr: np.ndarray | None = field(default=None, repr=False)  # from its spread over the folds

    def __getstate__(self) -> dict[str, object]:
        """Without the data, as a pickled model is."""
        return vars(self) | {"model": [self.model(index) for index in range(len(self.l1))].__getitem__}

    @property
    def columns(self) -> list | None:
        return self.model(0).columns


def fit_path(
    X: UserData,
    y: UserData,
    loss: str | Callable[..., Array] = "squared",
    *,
    l1: ArrayLike | None = None,
    cv: int | Splitter | Splits | None = None,
    count: int = 100,
    ratio: float | None = None,
    clusters: UserData = None,
    seed: int = 0,
    l2: PerColumn = 0,
    groups: Sequence | Mapping | None = None,
    weights: UserData = None,
    offset: UserData = None,
    intercept: bool = True,
    bounds: Sequence | Mapping | None = None,
    penalty: GivenPenalty | str = None,
    standardize: bool = False,
    extra: Mapping[str, object] | None = None,
    categorical: Sequence | str | None = None,
    missing: str | None = None,
    solver: Solver | Optimiser | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Path:
    """`fit` at each strength of a grid of `l1`, and with `cv`, the one that predicts best by the model's own loss.

    Args:
        l1: a decreasing grid. By default, `count` strengths in equal ratios, from the least that leaves every
            coefficient at zero down to `ratio` times that.
        ratio: by default 1e-3, or 1e-2 with more columns than rows. It is lowered for columns of unequal scale,
            and with `cv`, while the held-out loss is still falling at the end of the grid.
        cv: a number of folds (shuffled by `seed`, and balanced by class), a scikit-learn splitter,
            or pairs of row indices to train and test on.
        clusters: a label per row, or a column's name. Rows with one label stay in one fold.
        penalty: "mcp", "scad", or a `jaxgd.Penalty` that has a `strength`: the grid is then its strength, and there
            is no lasso. Any other is added to the lasso at every strength.

    >>> import jaxgd
    >>> X, y, _ = jaxgd.datasets.boston()
    >>> path = jaxgd.fit_path(X, y, cv=5, standardize=True)
    >>> path.coef.shape, int((path.coef[0] != 0).sum()), path.best.converged
    ((100, 13), 0, True)
    """
    settings = Settings.of(solver, max_steps, tol, False, tolerances.LINEAR_GAP)
    definition = losses.resolve(loss)
    if inside_transformation():
        raise InputError("fit_path does not run inside a JAX transformation; fit does")
    grid = None if l1 is None else _read_grid(l1)
    _require_grid_shape(count, ratio)
    penalty = _read_name(penalty) if isinstance(penalty, str) else penalty
    scanned = _scanned_penalty(penalty)
    options = Options(
        l1=1.0 if scanned is None else 0.0,
        l2=l2,
        groups=groups,
        bounds=bounds,
        penalty=penalty if scanned is None else scanned,
        intercept=intercept,
        standardize=standardize,
        extra=extra,
        categorical=categorical,
        missing=missing,
    )
    with double_precision(), devices.on_host() as accelerator, np.errstate(all="ignore"):
        request = Request.of(Data(X, y, weights, offset), definition, options, aside=[clusters])
        spec, target = request.spec()
        spec = replace(spec, data=Data(spec.data.X, *devices.fetched(spec.data[1:])))  # the host draws the folds
        if not spec.layout.n_features:
            raise InputError("X has no columns, so there is no path")
        if clusters is not None:
            clusters = read_clusters(clusters, request.table, spec.n_samples, spec.data.weights)
        folds = [] if cv is None else make_folds(cv, spec, definition.classifies, clusters, seed)
        scanned = None if scanned is None else _scanned_penalty(request.options.penalty)  # now by column
        penalties_at = cache(partial(_penalties_at, spec.penalties, scanned))
        n_fits = (count if grid is None else len(grid)) * (1 + len(folds))
        data = PreparedData(placed(spec, accelerator, n_fits))
        problem = PathProblem(data, penalties_at, standardize, settings, folds)
        run = partial(_run, problem, lambda spec, solution: model_of(request, spec, target, solution), progress)
        found = _on_default_grid(problem, run, count, ratio) if grid is None else run(grid)
    request.warn(found.notes)
    return found.path


def _read_name(name: str) -> penalties.Penalty:
    if name.lower() not in penalties.NAMED:
        raise InputError(f'penalty must be "mcp", "scad", a function of coef or a jaxgd.Penalty, not {name!r}')
    return penalties.NAMED[name.lower()](1.0)


def _scanned_penalty(penalty: GivenPenalty) -> penalties.Penalty | None:
    """Return the penalty whose strength the grid gives, at a strength of 1; None if that is the lasso."""
    return (
        penalty.with_strength(1.0) if isinstance(penalty, penalties.Penalty) and hasattr(penalty, "strength") else None
    )


def _penalties_at(at_one: Penalties, scanned: penalties.Penalty | None, strength: float) -> Penalties:
    if scanned is not None and at_one.custom is not None:
        return replace(at_one, custom=read_penalty(scanned.with_strength(strength), at_one.custom.shape))
    return replace(at_one, l1=at_one.l1 * strength if strength and at_one.l1 is not None else None)


@dataclass(frozen=True)
class _Found:
    path: Path
    scores: Scores | None
    notes: str  # on the best fit, or on the last


def _on_default_grid(
    problem: PathProblem, run: Callable[[np.ndarray], _Found], count: int, ratio: float | None
) -> _Found:
    if ratio is not None:
        return run(problem.entry_strengths().max() * np.geomspace(1, ratio, count))
    spec = problem.data.spec
    grid = DefaultGrid.of(
        problem.entry_strengths(), problem.column_scales(), count, spec.layout.n_features > spec.n_samples
    )
    found = run(grid.strengths)
    while found.scores is not None and len(found.path.l1) == len(grid.strengths):
        deeper = grid.deeper(found.scores)
        if deeper is None:
            break
        grid = deeper
        found = run(grid.strengths)
    return found


def _run(
    problem: PathProblem, as_model: Callable[[Spec, Solution], Model], progress: bool | None, grid: np.ndarray
) -> _Found:
    """Fit each strength on all the rows, and then in each fold."""
    spec = problem.data.spec
    strengths = grid.tolist()  # a copy, since the user gets the grid itself
    fits = list[Solution]()
    spec_at = problem.lasting_specs()

    def model(index: int) -> Model:
        with double_precision():
            return as_model(spec_at(strengths[index]), fits[index])

    with ProgressBar(progress, len(grid) * (1 + len(problem.folds)), "fits") as bar:
        for solution in problem.solutions(grid):
            fits.append(solution)
            if not solution.run.converged:
                require_success(model(len(fits) - 1), problem.settings)
            bar.update(len(fits))
        scores = _cross_validate(problem, grid[: len(fits)], bar) if problem.folds else None
    if scores is not None:
        del fits[len(scores.loss) :]

    params = np.array([solution.run.params for solution in fits])
    intercepts = spec.layout.split(params)[0]
    if spec.loss.outputs is None:
        intercepts = intercepts[..., 0]
    path = Path(grid[: len(fits)], np.asarray(spec.user_coef(params)), intercepts, model)
    if scores is not None:
        best = scores.best
        path = replace(path, best=model(best), best_l1=strengths[best], cv_loss=scores.loss, cv_stderr=scores.stderr)
    ending = "" if len(fits) == len(grid) else _ENDS_EARLY.format(len(fits), len(grid))
    noted = fits[-1 if scores is None else scores.best]
    return _Found(path, scores, f"{ending} {notes(spec, noted)}".strip())


def _cross_validate(problem: PathProblem, grid: np.ndarray, bar: ProgressBar) -> Scores:
    by_fold = []
    for number in range(len(problem.folds)):
        try:
            by_fold.append(problem.score(number, grid))
        except JaxgdError as error:
            error.args = (f"In fold {number + 1} of the cross-validation: {error}",)
            raise
        bar.update(len(grid) * (number + 2))
    losses_by_fold, weights = zip(*by_fold, strict=True)
    shortest = min(map(len, losses_by_fold))
    means = np.array([each[:shortest] for each in losses_by_fold])
    pooled = np.average(means, axis=0, weights=weights)
    variance = np.average((means - pooled) ** 2, axis=0, weights=weights)
    return Scores(pooled, np.sqrt(variance / (len(by_fold) - 1)))


def _require_grid_shape(count: int, ratio: float | None) -> None:
    is_count = isinstance(count, numbers.Integral) and 1 <= count <= LONGEST_GRID
    if not is_count or not (ratio is None or 0 < ratio < 1):
        raise InputError(f"count must be a whole number from 1 to {LONGEST_GRID:,}, and ratio between 0 and 1")


def _read_grid(l1: ArrayLike) -> np.ndarray:
    grid = np.atleast_1d(real_array("l1", l1)).astype(np.float64)
    reject("l1", grid, ~((grid >= 0) & (grid < np.inf)), "it must be finite and >= 0", ("place",))
    if grid.ndim != 1 or not 1 <= len(grid) <= LONGEST_GRID or (np.diff(grid) >= 0).any():
        raise InputError(f"l1 must be a decreasing grid of 1 to {LONGEST_GRID:,} strengths")
    return grid
