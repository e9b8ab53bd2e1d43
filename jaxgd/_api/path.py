"""The public `fit_path`."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jaxgd import losses
from jaxgd._api.fit import DEFAULT_TOL
from jaxgd._api.report import model_of, notes
from jaxgd._api.request import Request
from jaxgd._core.arrays import real_array, reject
from jaxgd._core.errors import InputError, JaxgdError
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision
from jaxgd._core.progress import ProgressBar
from jaxgd._design.blocks import Data
from jaxgd._fitting.cross_validation import Fold, make_folds
from jaxgd._fitting.grid import DefaultGrid, Scores
from jaxgd._fitting.path import Walker, at_strength
from jaxgd._fitting.problem import Solution
from jaxgd._fitting.spec import Options, Spec
from jaxgd._io.tables.reading import read_clusters
from jaxgd._solvers.run import Settings, require_success
from jaxgd.model import Model
from jaxgd.targets import Target

LONGEST_GRID = 10_000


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

    def __getstate__(self) -> dict[str, Any]:
        """Without the data, as a pickled model is."""
        return vars(self) | {"model": [self.model(index) for index in range(len(self.l1))].__getitem__}

    @property
    def columns(self) -> list | None:
        return self.model(0).columns


def fit_path(
    X: Any,
    y: Any,
    loss: str | Callable[..., Any] = "squared",
    *,
    l1: Any = None,
    cv: Any = None,
    count: int = 100,
    ratio: float | None = None,
    clusters: Any = None,
    seed: int = 0,
    l2: Any = 0,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    bounds: Any = None,
    standardize: bool = False,
    extra: Mapping[str, Any] | None = None,
    categorical: Any = None,
    missing: str | None = None,
    solver: Any = None,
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

    >>> import jaxgd
    >>> X, y, _ = jaxgd.datasets.boston()
    >>> path = jaxgd.fit_path(X, y, cv=5, standardize=True)
    >>> path.coef.shape, int((path.coef[0] != 0).sum()), path.best.converged
    ((100, 13), 0, True)
    """
    settings, definition = Settings.of(solver, max_steps, tol, False, DEFAULT_TOL), losses.resolve(loss)
    if inside_transformation():
        raise InputError("fit_path does not run inside a JAX transformation; fit does")
    grid = None if l1 is None else _read_grid(l1)
    if (
        not (isinstance(count, numbers.Integral) and 1 <= count <= LONGEST_GRID)
        or not 0 < (0.5 if ratio is None else ratio) < 1
    ):
        raise InputError(f"count must be a whole number from 1 to {LONGEST_GRID:,}, and ratio between 0 and 1")
    options = Options(1.0, l2, groups, bounds, None, intercept, standardize, extra, None, categorical, missing)
    request = Request.of(Data(X, y, weights, offset), definition, options, aside=[clusters])

    with double_precision(), np.errstate(all="ignore"):
        spec, target = request.spec()
        if not spec.layout.n_features:
            raise InputError("X has no columns, so there is no path")
        if clusters is not None:
            clusters = read_clusters(clusters, request.table, spec.n_samples, spec.data.weights)
        folds = [] if cv is None else make_folds(cv, spec, definition.classifies, clusters, seed)
        walker = Walker(spec, standardize, settings)
        walker.expect(folds)
        default = None
        if grid is None and ratio is not None:
            grid = walker.entry_strengths().max() * np.geomspace(1, ratio, count)
        elif grid is None:
            wide = spec.layout.n_features > spec.n_samples
            default = DefaultGrid.of(walker.entry_strengths(), walker.column_scales(), count, wide)
            grid = default.strengths
        run = partial(_run, walker, folds, partial(model_of, request), target, settings, progress)
        path, scores, warning = run(grid)
        while scores is not None and default is not None and (default := default.deeper(scores)) is not None:
            path, scores, warning = run(default.strengths)
    request.warn(warning)
    return path


def _run(
    walker: Walker,
    folds: list[Fold],
    as_model: Callable[[Spec, Target, Solution], Model],
    target: Target,
    settings: Settings,
    progress: bool | None,
    grid: np.ndarray,
) -> tuple[Path, Scores | None, str]:
    """Fit each strength on all the rows and in each fold. Also return the notes on the best fit, or on the last."""
    spec, strengths, fits, by_fold = walker.spec, grid.copy(), list[Solution](), []

    def model(index: int) -> Model:
        return as_model(at_strength(spec, strengths[index]), target, fits[index])

    with ProgressBar(progress, len(grid) * (1 + len(folds)), "fits") as bar:
        for solution in walker.walk(grid):
            fits.append(solution)
            if not solution.outcome.converged:
                require_success(model(len(fits) - 1), settings)
            bar.update(len(fits))
        for index, fold in enumerate(folds):
            try:
                by_fold.append(walker.score(fold, grid))
            except JaxgdError as error:
                error.args = (f"In fold {index + 1} of the cross-validation: {error}",)
                raise
            bar.update(len(grid) * (index + 2))

    intercepts, coefs, _ = spec.layout.split(np.array([solution.outcome.params for solution in fits]))
    only: Any = 0 if spec.loss.outputs is None else slice(None)
    path = Path(grid, coefs[..., only], intercepts[..., only], model)
    if not folds:
        return path, None, notes(spec, fits[-1])
    means, sizes = (np.array(part) for part in zip(*by_fold, strict=True))
    pooled = np.average(means, axis=0, weights=sizes)
    scores = Scores(pooled, np.sqrt(np.average((means - pooled) ** 2, axis=0, weights=sizes) / (len(folds) - 1)))
    best = scores.best
    path = replace(path, best=model(best), best_l1=float(grid[best]), cv_loss=scores.loss, cv_stderr=scores.stderr)
    return path, scores, notes(spec, fits[best])


def _read_grid(l1: Any) -> np.ndarray:
    grid = np.atleast_1d(real_array("l1", l1)).astype(np.float64)
    reject("l1", grid, ~((grid >= 0) & (grid < np.inf)), "it must be finite and >= 0", ("place",))
    if grid.ndim != 1 or not 1 <= len(grid) <= LONGEST_GRID or (np.diff(grid) >= 0).any():
        raise InputError(f"l1 must be a decreasing grid of 1 to {LONGEST_GRID:,} strengths")
    return grid
