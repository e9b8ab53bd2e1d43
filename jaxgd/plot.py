"""Pictures of runs and fits. Each function draws on `ax`, or on new axes, and returns them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgd._core.errors import InputError, needs
from jaxgd._core.jit import double_precision
from jaxgd._core.result import Result
from jaxgd._objectives.function import Flat

with needs("plot", "jaxgd.plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

_GRID = 160
_MOST_POINTS = 20_000


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(figsize=(6, 4.2), layout="constrained")[1]


def _plain(text: str) -> str:
    """A user's label, which matplotlib must neither read as TeX nor hide for a leading underscore."""
    text = str(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def history(runs: Result | Mapping[str, Result], ax: Axes | None = None, *, floor: float | None = None) -> Axes:
    """The objective at each step, for one run or several by name. With `floor`, its height above that."""
    ax = _axes(ax)
    named = runs if isinstance(runs, Mapping) else {"": runs}
    heights = {name: np.asarray(_history(run).value) - (floor or 0) for name, run in named.items()}
    for name, height in heights.items():
        ax.plot(height, marker="." if len(height) <= 60 else None, label=_plain(name))
    everything = np.concatenate(list(heights.values()))
    if floor is not None or 0 < 100 * everything.min() < everything.max():
        ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="objective" if floor is None else "objective above its minimum")
    if isinstance(runs, Mapping):
        ax.legend()
    return ax


def _history(run: Result) -> Any:
    if run.history is None:
        raise InputError("a run inside a JAX transformation keeps no history to plot")
    return run.history


def _path(run: Result, size: int) -> np.ndarray:
    """The iterates as rows."""
    leaves = jax.tree.leaves(_history(run).params)
    path = np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in leaves]) if leaves else np.zeros((1, 0))
    if path.shape[1] != size:
        raise InputError(f"this picture is of {size} parameter(s), but the run has {path.shape[1] or 'many'}")
    return path


def _surface(fun: Callable[..., Any], run: Result, args: tuple, points: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """`fun` at each point, and the parameters' names."""
    with double_precision():
        function, _ = Flat.of("fun", fun, run.params, args)
        function.require_scalar()
        values = np.asarray(jax.lax.map(function, points, batch_size=_GRID)).reshape(-1)
    names = [function.packing.name(index) for index in range(points.shape[1])]
    return values, [
        _plain(name[8:-2] if name.startswith("params['") and name.endswith("']") else name) for name in names
    ]


def _span(values: np.ndarray, margin: float) -> np.ndarray:
    low, high = values.min(), values.max()
    room = margin * ((high - low) or abs(high) or 1)
    return np.linspace(low - room, high + room, _GRID)


def cost_curve(fun: Callable[..., Any], run: Result, ax: Axes | None = None, *, args: tuple = ()) -> Axes:
    """`fun` against its one parameter, with each step of the run marked."""
    ax, path = _axes(ax), _path(run, 1)[:, 0]
    grid = _span(np.r_[path, path[-1] + 0.6 * (path[-1] - path[0])], 0.1)
    values, (name,) = _surface(fun, run, args, grid[:, None])
    ax.plot(grid, values, color="0.55")
    ax.plot(path, _history(run).value, "o-", color="C3", linewidth=1, markersize=4, label="steps")
    ax.plot(path[0], _history(run).value[0], "o", color="C0", markersize=8, label="start")
    ax.set(xlabel=name, ylabel="objective")
    ax.legend()
    return ax


def contours(
    fun: Callable[..., Any], run: Result, ax: Axes | None = None, *, args: tuple = (), limits: Any = None
) -> Axes:
    """The contours of two parameters with the run's path; for many starts, each coloured by its minimum.

    `limits` is ((left, right), (bottom, top)); by default it takes in the paths.
    """
    ax, paths = _axes(ax), [_path(each, 2) for each in run.runs or [run]]
    seen = np.vstack(paths)
    if run.runs:  # one runaway path must not shrink all the others to a dot
        seen = np.vstack([path[[0, -1] if each.converged else [0]] for path, each in zip(paths, run.runs, strict=True)])
    sides = (
        [_span(side, 0.12) for side in seen.T]
        if limits is None
        else [np.linspace(low, high, _GRID) for low, high in limits]
    )
    across, up = np.meshgrid(*sides)
    values, names = _surface(fun, run, args, np.column_stack([across.ravel(), up.ravel()]))
    levels = np.unique(np.quantile(values[np.isfinite(values)], np.linspace(0.04, 0.98, 18) ** 2))
    ax.contour(across, up, values.reshape(across.shape), levels, colors="0.78", linewidths=0.7, linestyles="solid")

    colours = {start: f"C{rank % 10}" for rank, minimum in enumerate(run.minima) for start in minimum.starts}
    for index, path in enumerate(paths):
        colour = colours.get(index, "0.4" if run.runs else "C3")
        ax.plot(*path.T, "-" if run.runs else ".-", color=colour, linewidth=0.9, alpha=0.75)
        ax.plot(*path[0], "o", color=colour, markersize=3.5 if run.runs else 7)
    for rank, minimum in enumerate(run.minima):
        label = f"{minimum.value:.3g} ({len(minimum.starts)})" if rank < 10 else None
        end = np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(minimum.params)])
        ax.plot(*end, "*", color=f"C{rank % 10}", markersize=15, markeredgecolor="black", label=label, zorder=3)
    if run.minima:
        ax.legend(title="value (starts)", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    ax.set(xlabel=names[0], ylabel=names[1], xlim=sides[0][[0, -1]], ylim=sides[1][[0, -1]])
    return ax


def _points(model: Any, X: Any, y: Any, options: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    predicted, y = np.asarray(model.predict(X, **options)), np.asarray(y)
    if getattr(model, "classes", None) is not None:
        indicators = y.reshape(-1, 1) == model.classes
        y = indicators if predicted.ndim == 2 else indicators[:, 1]
    if predicted.size != y.size:
        raise InputError(f"y has shape {y.shape}, but the predictions have shape {predicted.shape}")
    shown = slice(None, None, -(-y.size // _MOST_POINTS))
    return predicted.ravel()[shown], y.astype(float).ravel()[shown]


def fitted(model: Any, X: Any, y: Any, ax: Axes | None = None, **predict: Any) -> Axes:
    """Observed against fitted values, for a model or a curve. `predict` takes the offset, if any."""
    ax, (predicted, y) = _axes(ax), _points(model, X, y, predict)
    ax.scatter(predicted, y, s=12, alpha=0.55, linewidths=0)
    ax.axline((y.mean(), y.mean()), slope=1, color="0.3", linewidth=1)
    ax.set(xlabel="fitted", ylabel="observed")
    return ax


def residuals(model: Any, X: Any, y: Any, ax: Axes | None = None, **predict: Any) -> Axes:
    """Observed less fitted values, against the fitted ones."""
    ax, (predicted, y) = _axes(ax), _points(model, X, y, predict)
    ax.scatter(predicted, y - predicted, s=12, alpha=0.55, linewidths=0)
    ax.axhline(0, color="0.3", linewidth=1)
    ax.set(xlabel="fitted", ylabel="residual")
    return ax


def _strength_axis(ax: Axes, path: Any) -> None:
    if path.best_l1:
        ax.axvline(path.best_l1, color="0.4", linestyle="--", linewidth=1)
    ax.set_xscale("log", nonpositive="mask")
    ax.set_xlabel("l1")
    ax.xaxis.set_inverted(True)


def path(path: Any, ax: Axes | None = None) -> Axes:
    """Each coefficient along a `fit_path`. The largest are named, and a dashed line marks the best `l1`."""
    ax, coef = _axes(ax), path.coef.reshape(len(path.l1), -1)
    sizes = np.abs(coef).max(axis=0)
    for rank, index in enumerate(np.argsort(-sizes)[: min(np.count_nonzero(sizes), 500)]):
        column = index // (coef.shape[1] // path.coef.shape[1])
        name = _plain(path.columns[column] if path.columns else f"x{column}")
        style = {"label": name} if rank < 10 else {"color": "0.75", "linewidth": 0.7, "zorder": 1}
        ax.plot(path.l1, coef[:, index], **style)  # type: ignore
    if sizes.any():
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    _strength_axis(ax, path)
    ax.set_ylabel("coefficient")
    return ax


def cross_validation(path: Any, ax: Axes | None = None) -> Axes:
    """The held-out loss along a `fit_path`, with a band of one standard error."""
    if path.cv_loss is None:
        raise InputError("this path was not cross-validated; give fit_path a cv")
    ax = _axes(ax)
    ax.plot(path.l1, path.cv_loss)
    ax.fill_between(path.l1, path.cv_loss - path.cv_stderr, path.cv_loss + path.cv_stderr, alpha=0.2, linewidth=0)
    _strength_axis(ax, path)
    ax.set_ylabel("held-out loss")
    return ax


def coefficients(summary: Any, ax: Axes | None = None, *, most: int = 40) -> Axes:
    """The estimates with their intervals, from a summary or a model. Of many, the `most` that are least in doubt."""
    summary = summary.summary() if hasattr(summary, "summary") else summary
    shown = [i for i, name in enumerate(summary.names) if not name.startswith("Intercept")] or [0]
    shown = sorted(sorted(shown, key=lambda i: np.nan_to_num(summary.pvalue[i], nan=2))[:most])
    ax = ax or plt.subplots(figsize=(6, 1.2 + 0.25 * len(shown)), layout="constrained")[1]
    ax.hlines(range(len(shown)), summary.lower[shown], summary.upper[shown])
    ax.plot(summary.estimate[shown], range(len(shown)), "o", markersize=4)
    ax.axvline(0, color="0.6", linewidth=1, zorder=0)
    ax.set_yticks(range(len(shown)), [_plain(summary.names[i]) for i in shown])
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(f"estimate, with its {100 * summary.level:g}% interval")
    return ax
