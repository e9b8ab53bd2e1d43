"""The public `fit`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd import losses, targets
from jaxgd.descent import Settings, describe, require_success
from jaxgd.errors import InputError, NoOptimumError, warn
from jaxgd.fitting import inputs
from jaxgd.fitting.bad_cells import require_finite_cells
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Problem, Solution
from jaxgd.fitting.routes import solve
from jaxgd.model import Model
from jaxgd.objective.linear import Layout
from jaxgd.objective.rowwise import name_extras
from jaxgd.result import History

DEFAULT_TOL = 1e-10


def fit(
    X: Any,
    y: Any,
    loss: str | Callable[..., Any] = "squared",
    *,
    l1: Any = 0,
    l2: Any = 0,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    bounds: Any = None,
    standardize: bool = False,
    extra: Mapping[str, Any] | None = None,
    init: Any = None,
    solver: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Model:
    """Minimise sum(w * loss(eta, y)) / sum(w) + l1 * |coef|_1 + l2 / 2 * |coef|^2.

    Here eta = X @ coef + intercept + offset, and the intercept is never penalised.

    Args:
        X: a dense or SciPy sparse matrix, a row per observation.
        y: a target per row, or a tuple of them for a loss of your own.
        loss: a name in `jaxgd.losses.NAMED`, a `jaxgd.Loss`, or a function `loss(eta, y)` of one row.
        l1, l2: a strength, or one per column.
        groups: a label per column. `l1` then keeps or drops whole groups (the group lasso).
        weights: per row. A row of weight 0 is ignored, whatever it holds.
        offset: per row, added to eta.
        bounds: `(lower, upper)` for the coefficients; each None, a number or one per column.
        standardize: penalise each coefficient times its column's standard deviation.
        extra: further parameters of the loss to fit, with their starting values.
        init: starting coefficients, or an earlier model's `params`.
        solver: None for the fastest safe one; else a jaxgd solver or an optax optimiser.
        max_steps: stop there, with `converged` false, in place of raising.
        tol: the share of the achievable improvement that may be left. 0 runs exactly `max_steps`.
        progress: show a bar; by default, only for a long run in a terminal.

    >>> import jaxgd
    >>> X, y, _ = jaxgd.datasets.boston()
    >>> round(float(jaxgd.fit(X, y).intercept), 6)
    36.459488
    """
    settings, definition = Settings.of(solver, max_steps, tol, progress, DEFAULT_TOL), losses.resolve(loss)
    with jax.enable_x64(True):
        data, target = inputs.read_data(X, y, weights, offset, definition)
        if target.classes is not None and len(target.classes) == 1:
            raise NoOptimumError(
                f"y holds one class only ({target.classes.tolist()[0]!r}). The data needs another."
            )
        outputs = inputs.read_outputs(definition, data, target, init)
        row_loss, extras = inputs.read_loss(definition, data, outputs, extra)
        width = data.X.shape[1]
        layout = Layout(width, outputs or 1, len(extras), bool(intercept))
        if not layout.size:
            raise InputError("X has no columns and there is no intercept, so there is nothing to fit")
        spec = Spec(
            data,
            row_loss,
            layout,
            extras,
            inputs.read_strength("l1", l1, width),
            inputs.read_strength("l2", l2, width),
            inputs.read_groups(groups, width),
            inputs.read_bounds(bounds, layout),
            inputs.read_init(init, layout, row_loss, extras),
            [f"column {i} ({name})" for i, name in enumerate(X.columns)] if hasattr(X, "columns") else None,
        )
        problem = Problem.of(spec)
        solution = solve(_penalise_standardised(problem) if standardize else problem, settings)
    model = _model(spec, definition, target, solution)
    require_success(model, settings)
    if model.converged and (notes := _notes(spec, solution)):
        warn(notes)
    return model


def _penalise_standardised(problem: Problem) -> Problem:
    spec, deviation = problem.spec, problem.moments()[1]
    if not np.isfinite(deviation).all():
        require_finite_cells(problem)
    deviation = np.where(deviation > 0, deviation, 1)
    l1, l2 = (
        None if strength is None else strength * deviation**power
        for strength, power in ((spec.l1, 1), (spec.l2, 2))
    )
    return problem.reframed(problem.model.frame, replace(spec, l1=l1, l2=l2))


def _model(spec: Spec, loss: losses.Loss, target: targets.Target, solution: Solution) -> Model:
    outcome, layout = solution.outcome, spec.layout
    params, records = outcome.params, outcome.records
    path = records[:, 2:] if records.shape[1] > 2 else None
    intercept, coef, extras = layout.split(params.copy())
    if spec.loss.outputs is None:
        intercept, coef = intercept[0], coef[:, 0]
    for flat in (params, path):
        if flat is not None and layout.extras:
            named = name_extras(spec.loss.extras, flat[..., layout.coef.stop :], np.exp).values()
            flat[..., layout.coef.stop :] = np.concatenate(
                [np.reshape(v, (*flat.shape[:-1], -1)) for v in named], -1
            )
    first, stop = layout.coef.start, layout.coef.stop
    return Model(
        params=params,
        value=outcome.value,
        status=outcome.status,
        message=f"{describe(outcome)} {_notes(spec, solution)}".strip(),
        steps=len(records) - 1,
        history=History(records[:, 0], records[:, 1], path),
        coef=coef,
        intercept=intercept,
        extra=name_extras(spec.loss.extras, extras, np.exp),
        classes=target.classes,
        unbounded=sorted({(i - first) // layout.outputs for i in solution.unbounded if first <= i < stop}),
        dependent=sorted(solution.dependent),
        loss=loss,
        has_offset=spec.data.offset is not None,
    )


def _notes(spec: Spec, solution: Solution) -> str:
    notes = []
    if solution.dependent:
        described = (
            spec.column(column) + (f" (on {_listed(map(spec.column, others))})" if others else "")
            for column, others in solution.dependent.items()
        )
        notes.append(
            f"These columns are constant or depend on others: {_listed(described)}. "
            "The fit is optimal, but other coefficients fit as well; drop them or add l2."
        )
    if solution.unbounded:
        columns = [spec.parameter(i) for i in solution.unbounded if i >= spec.layout.coef.start]
        notes.append(
            f"No finite value is best for {_listed(dict.fromkeys(columns)) or 'the intercept'}, "
            "as when some rows can be predicted perfectly. "
            "The fit is the limit, and the other coefficients are right."
        )
    return " ".join(notes)


def _listed(items: Iterable[str], most: int = 12) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")
