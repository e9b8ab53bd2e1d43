"""The public `fit`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import losses, targets
from jaxgd.arrays import Array, namespace, select
from jaxgd.descent import Settings, describe, require_success
from jaxgd.errors import warn
from jaxgd.fitting import inputs, transformed
from jaxgd.fitting.bad_cells import require_finite_cells
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Problem, Solution
from jaxgd.fitting.routes import solve
from jaxgd.model import Model
from jaxgd.objective.rowwise import name_extras
from jaxgd.result import History, Status
from jaxgd.transformed import MESSAGE, inside_transformation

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
    given = {"X": X, "y": y, "weights": weights, "offset": offset, "l1": l1, "l2": l2, "bounds": bounds, "init": init}
    if inside_transformation():
        spec, target = inputs.read_spec(
            definition, groups, intercept, extra, **transformed.stand_ins(given, definition)
        )
        spec, valid = transformed.restore_tracers(spec, definition, given)
        params, value, status, steps = transformed.solve(spec, standardize, settings)
        return Model(
            **_parameters(spec, jnp.where(valid, params, jnp.nan), definition, target),
            value=value,
            status=select(valid, status, Status.BAD_START),
            message=MESSAGE,
            steps=steps,
            history=None,
            unbounded=[],
            dependent=[],
        )
    with jax.enable_x64(True):
        spec, target = inputs.read_spec(definition, groups, intercept, extra, **given)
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
    return problem.reframed(problem.model.frame, spec.standardised(np.where(deviation > 0, deviation, 1)))


def _natural(spec: Spec, flat: Array) -> Array:
    """Flat parameters with the positive extras as themselves, not their logarithms."""
    if not (positive := spec.positive).any():
        return flat
    xp = namespace(flat)
    return xp.where(positive, xp.exp(xp.where(positive, flat, 0)), flat)


def _parameters(spec: Spec, flat: Array, loss: losses.Loss, target: targets.Target) -> dict[str, Any]:
    params = _natural(spec, flat)
    intercept, coef, extras = spec.layout.split(params.copy())
    scalar = spec.loss.outputs is None
    return {
        "params": params,
        "coef": coef[:, 0] if scalar else coef,
        "intercept": intercept[0] if scalar else intercept,
        "extra": name_extras(spec.loss.extras, extras, lambda value: value),
        "classes": target.classes,
        "columns": spec.names,
        "loss": loss,
        "has_offset": spec.data.offset is not None,
    }


def _model(spec: Spec, loss: losses.Loss, target: targets.Target, solution: Solution) -> Model:
    outcome, records = solution.outcome, solution.outcome.records
    return Model(
        **_parameters(spec, outcome.params, loss, target),
        value=outcome.value,
        status=outcome.status,
        message=f"{describe(outcome)} {_notes(spec, solution)}".strip(),
        steps=len(records) - 1,
        history=History(records[:, 0], records[:, 1], _natural(spec, records[:, 2:]) if records.shape[1] > 2 else None),
        unbounded=spec.layout.columns(solution.unbounded),
        dependent=sorted(solution.dependent),
    )


def _notes(spec: Spec, solution: Solution) -> str:
    notes = []
    if solution.dependent:
        described = (
            spec.column(column) + (f" (on {_listed(map(spec.column, others), 3)})" if others else "")
            for column, others in solution.dependent.items()
        )
        notes.append(
            f"These columns are constant or depend on others: {_listed(described)}. "
            "The fit is optimal, but other coefficients fit as well; drop them or add l2."
        )
    linear = [i for i in solution.unbounded if i < spec.layout.coef.stop]
    if linear:
        named = _listed(map(spec.column, spec.layout.columns(linear))) or "the intercept"
        notes.append(
            f"No finite value is best for {named}, because some rows can be predicted perfectly. "
            "The fit is the limit, and the other coefficients are right."
        )
    if extras := dict.fromkeys(map(spec.parameter, solution.unbounded[len(linear) :])):
        notes.append(f"The best {_listed(extras)} is at the end of its range; the fit is that limit.")
    return " ".join(notes)


def _listed(items: Iterable[str], most: int = 12) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")
