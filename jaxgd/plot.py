"""Pictures of runs and fits. Each function draws on `ax`, or on new axes, and returns them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core.backend import Scalar
from jaxgd._core.errors import InputError, needs
from jaxgd._core.jit import double_precision
from jaxgd._core.result import History, Result
from jaxgd._io.types import MATRIX_NDIM, UserData
from jaxgd._objectives.flat import Flat, flatten

with needs("plot", "jaxgd.plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from jaxgd import Model, Path, Summary

_GRID = 160  # points along each axis at which a function is drawn
# Limits that keep a picture legible and quick to draw.
_MOST_POINTS = 20_000
_MOST_MARKED_STEPS = 60
_MOST_LINES = 500
_COLOURS = 10  # in matplotlib's default cycle, and so the most entries that a legend can tell apart
_LOG_SCALE_RATIO = 100  # values that span a wider ratio get a logarithmic axis
_OVERSHOOT = 0.6  # a cost curve goes on past the last step by this share of the run, to show the minimum's far side
_CONTOUR_QUANTILES = np.linspace(0.04, 0.98, 18) ** 2  # squared, so that they crowd near the minimum


class _Predictor(Protocol):
    """A model or a fitted curve."""

    @property
    def predict(self) -> Callable[..., ArrayLike]: ...


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(figsize=(6, 4.2), layout="constrained")[1]


def _label(text: str) -> str:
    """Return a user's label in a form that matplotlib neither reads as TeX nor hides for a leading underscore."""
    text = str(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def history(runs: Result | Mapping[str, Result], ax: Axes | None = None, *, floor: float | None = None) -> Axes:
    """Draw the objective at each step, for one run or several by name. With `floor`, its height above that."""
    ax = _axes(ax)
    named = runs if isinstance(runs, Mapping) else {"": runs}
    heights = {name: np.asarray(_history(run).value) - (floor or 0) for name, run in named.items()}
    for name, height in heights.items():
        ax.plot(height, marker="." if len(height) <= _MOST_MARKED_STEPS else None, label=_label(name))
    everything = np.concatenate(list(heights.values()))
    if floor is not None or 0 < _LOG_SCALE_RATIO * everything.min() < everything.max():
        ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="objective" if floor is None else "objective above its minimum")
    if isinstance(runs, Mapping):
        ax.legend()
    return ax


def _history(run: Result) -> History:
    if run.history is None:
        raise InputError("a run inside a JAX transformation keeps no history to plot")
    return run.history


def _path(run: Result, size: int) -> np.ndarray:
    """Return the iterates as rows, which must have `size` parameters."""
    leaves = [np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(_history(run).params)]
    path = np.asarray(flatten("params", run.params)[1].join(leaves)) if leaves else np.zeros((1, 0))
    if path.shape[1] != size:
        raise InputError(f"this picture is of {size} parameter(s), but the run has {path.shape[1] or 'many'}")
    return path


def _surface(fun: Callable[..., Scalar], run: Result, args: tuple, points: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return `fun` at each point, and the parameters' names."""
    with double_precision():
        function, _ = Flat.of("fun", fun, run.params, args)
        function.require_scalar()
        values = np.asarray(jax.lax.map(function, points, batch_size=_GRID)).reshape(-1)
    names = [_label(_short_name(function.packing.name(index))) for index in range(points.shape[1])]
    return values, names


def _short_name(name: str) -> str:
    """Return "params['a']" as "a", and any other name as it is."""
    if name.startswith("params['") and name.endswith("']"):
        return name.removeprefix("params['").removesuffix("']")
    return name


def _grid_over(values: np.ndarray, margin: float) -> np.ndarray:
    """Return a grid that covers the values, and a share `margin` of their range on each side."""
    low = values.min()
    high = values.max()
    extent = (high - low) or abs(high) or 1
    return np.linspace(low - margin * extent, high + margin * extent, _GRID)


def cost_curve(fun: Callable[..., Scalar], run: Result, ax: Axes | None = None, *, args: tuple = ()) -> Axes:
    """Draw `fun` against its one parameter, with each step of the run marked."""
    ax = _axes(ax)
    steps = _path(run, 1)[:, 0]
    beyond = steps[-1] + _OVERSHOOT * (steps[-1] - steps[0])
    grid = _grid_over(np.append(steps, beyond), margin=0.1)
    values, (name,) = _surface(fun, run, args, grid[:, None])
    ax.plot(grid, values, color="0.55")
    ax.plot(steps, _history(run).value, "o-", color="C3", linewidth=1, markersize=4, label="steps")
    ax.plot(steps[0], _history(run).value[0], "o", color="C0", markersize=8, label="start")
    ax.set(xlabel=name, ylabel="objective")
    ax.legend()
    return ax


def contours(
    fun: Callable[..., Scalar],
    run: Result,
    ax: Axes | None = None,
    *,
    args: tuple = (),
    limits: Sequence[tuple[float, float]] | None = None,
) -> Axes:
    """Draw the contours of two parameters with the run's path; for many starts, each coloured by its minimum.

    `limits` is ((left, right), (bottom, top)); by default it takes in the paths.
    """
    ax = _axes(ax)
    paths = [_path(each, 2) for each in run.runs or [run]]
    if limits is None:
        grids = [_grid_over(values, margin=0.12) for values in _points_to_show(run, paths).T]
    else:
        grids = [np.linspace(low, high, _GRID) for low, high in limits]
    across, up = np.meshgrid(*grids)
    values, names = _surface(fun, run, args, np.column_stack([across.ravel(), up.ravel()]))
    levels = np.unique(np.quantile(values[np.isfinite(values)], _CONTOUR_QUANTILES))
    ax.contour(across, up, values.reshape(across.shape), levels, colors="0.78", linewidths=0.7, linestyles="solid")
    _draw_paths(ax, run, paths)
    _draw_minima(ax, run)
    ax.set(xlabel=names[0], ylabel=names[1], xlim=grids[0][[0, -1]], ylim=grids[1][[0, -1]])
    return ax


def _points_to_show(run: Result, paths: list[np.ndarray]) -> np.ndarray:
    """Return the points that the axes must cover. Of many paths, one that diverges must not shrink the others."""
    if not run.runs:
        return paths[0]
    ends = [path[[0, -1]] if each.converged else path[:1] for path, each in zip(paths, run.runs, strict=True)]
    return np.vstack(ends)


def _colour(rank: int) -> str:
    return f"C{rank % _COLOURS}"


def _draw_paths(ax: Axes, run: Result, paths: list[np.ndarray]) -> None:
    """Draw each path, and a dot at its start, in the colour of its minimum."""
    colours = {start: _colour(rank) for rank, minimum in enumerate(run.minima) for start in minimum.starts}
    for start, path in enumerate(paths):
        colour = colours.get(start, "0.4" if run.runs else "C3")
        ax.plot(*path.T, "-" if run.runs else ".-", color=colour, linewidth=0.9, alpha=0.75)
        ax.plot(*path[0], "o", color=colour, markersize=3.5 if run.runs else 7)


def _draw_minima(ax: Axes, run: Result) -> None:
    for rank, minimum in enumerate(run.minima):
        label = f"{minimum.value:.3g} ({len(minimum.starts)})" if rank < _COLOURS else None
        point = np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(minimum.params)])
        ax.plot(*point, "*", color=_colour(rank), markersize=15, markeredgecolor="black", label=label, zorder=3)
    if run.minima:
        ax.legend(title="value (starts)", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _fitted_and_observed(
    model: _Predictor, X: UserData, y: ArrayLike, options: Mapping[str, object]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two as vectors, thinned if they are long. A classifier's labels become indicators."""
    predicted = np.asarray(model.predict(X, **options))
    observed = np.asarray(y)
    classes = getattr(model, "classes", None)
    if classes is not None:
        indicators = observed.reshape(-1, 1) == classes
        observed = indicators if predicted.ndim == MATRIX_NDIM else indicators[:, 1]
    if predicted.size != observed.size:
        raise InputError(f"y has shape {observed.shape}, but the predictions have shape {predicted.shape}")
    stride = math.ceil(observed.size / _MOST_POINTS)
    return predicted.ravel()[::stride], observed.astype(float).ravel()[::stride]


def fitted(model: _Predictor, X: UserData, y: ArrayLike, ax: Axes | None = None, **predict: object) -> Axes:
    """Draw observed against fitted values, for a model or a curve. `predict` takes the offset, if any."""
    ax = _axes(ax)
    predicted, observed = _fitted_and_observed(model, X, y, predict)
    ax.scatter(predicted, observed, s=12, alpha=0.55, linewidths=0)
    ax.axline((observed.mean(), observed.mean()), slope=1, color="0.3", linewidth=1)
    ax.set(xlabel="fitted", ylabel="observed")
    return ax


def residuals(model: _Predictor, X: UserData, y: ArrayLike, ax: Axes | None = None, **predict: object) -> Axes:
    """Draw observed less fitted values, against the fitted ones."""
    ax = _axes(ax)
    predicted, observed = _fitted_and_observed(model, X, y, predict)
    ax.scatter(predicted, observed - predicted, s=12, alpha=0.55, linewidths=0)
    ax.axhline(0, color="0.3", linewidth=1)
    ax.set(xlabel="fitted", ylabel="residual")
    return ax


def _strength_axis(ax: Axes, path: "Path") -> None:
    if path.best_l1:
        ax.axvline(path.best_l1, color="0.4", linestyle="--", linewidth=1)
    ax.set_xscale("log", nonpositive="mask")
    ax.set_xlabel("l1")
    ax.xaxis.set_inverted(True)


def path(path: "Path", ax: Axes | None = None) -> Axes:
    """Draw each coefficient along a `fit_path`. The largest are named, and a dashed line marks the best `l1`."""
    ax = _axes(ax)
    coef = path.coef.reshape(len(path.l1), -1)
    sizes = np.abs(coef).max(axis=0)
    n_lines = min(int(np.count_nonzero(sizes)), _MOST_LINES)
    for rank, index in enumerate(np.argsort(-sizes)[:n_lines]):
        if rank < _COLOURS:
            column = index // math.prod(path.coef.shape[2:])  # each column has a coefficient for each output
            name = path.columns[column] if path.columns else f"x{column}"
            ax.plot(path.l1, coef[:, index], label=_label(name))
        else:
            ax.plot(path.l1, coef[:, index], color="0.75", linewidth=0.7, zorder=1)
    if sizes.any():
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    _strength_axis(ax, path)
    ax.set_ylabel("coefficient")
    return ax


def cross_validation(path: "Path", ax: Axes | None = None) -> Axes:
    """Draw the held-out loss along a `fit_path`, with a band of one standard error."""
    if path.cv_loss is None or path.cv_stderr is None:
        raise InputError("this path was not cross-validated; give fit_path a cv")
    ax = _axes(ax)
    ax.plot(path.l1, path.cv_loss)
    ax.fill_between(path.l1, path.cv_loss - path.cv_stderr, path.cv_loss + path.cv_stderr, alpha=0.2, linewidth=0)
    _strength_axis(ax, path)
    ax.set_ylabel("held-out loss")
    return ax


def coefficients(summary: "Summary | Model", ax: Axes | None = None, *, most: int = 40) -> Axes:
    """Draw the estimates with their intervals, from a summary or a model. Of many, the `most` of least p-value."""
    table = summary.summary() if hasattr(summary, "summary") else summary
    slopes = [i for i, name in enumerate(table.names) if not name.startswith("Intercept")] or [0]
    by_pvalue = sorted(slopes, key=lambda i: np.nan_to_num(table.pvalue[i], nan=np.inf))
    shown = sorted(by_pvalue[:most])
    ax = ax or plt.subplots(figsize=(6, 1.2 + 0.25 * len(shown)), layout="constrained")[1]
    ax.hlines(range(len(shown)), table.lower[shown], table.upper[shown])
    ax.plot(table.estimate[shown], range(len(shown)), "o", markersize=4)
    ax.axvline(0, color="0.6", linewidth=1, zorder=0)
    ax.set_yticks(range(len(shown)), [_label(table.names[i]) for i in shown])
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(f"estimate, with its {100 * table.level:g}% interval")
    return ax
