"""The public `fit` and `fit_formula`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd import losses
from jaxgd.api.report import model_of, notes, parameters
from jaxgd.api.request import Request
from jaxgd.descent import Settings, require_success
from jaxgd.design.blocks import Data
from jaxgd.errors import InputError
from jaxgd.fitting import transformed
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Problem
from jaxgd.fitting.routes import solve
from jaxgd.model import Model
from jaxgd.result import Status
from jaxgd.targets import Target
from jaxgd.transformed import MESSAGE, inside_transformation
from jaxgd.xp import select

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
    categorical: Any = None,
    missing: str | None = None,
    solver: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Model:
    """Minimise sum(w * loss(eta, y)) / sum(w) + l1 * |coef|_1 + l2 / 2 * |coef|^2.

    Here eta = X @ coef + intercept + offset, and the intercept is never penalised.

    Args:
        X: a dense or SciPy sparse matrix, or a table (pandas, Polars, Arrow, or a dict of columns).
        y: a target per row, or a tuple of them for a loss of your own. With a table, `y`, `weights` and `offset`
            may be a column's name or an expression, such as "log(exposure)"; those columns are then not features.
        loss: a name in `jaxgd.losses.NAMED`, a `jaxgd.Loss`, or a function `loss(eta, y)` of one row.
        l1, l2: a strength, or one per column.
        groups: a label per column. `l1` then keeps or drops whole groups (the group lasso).
        weights: per row. A row of weight 0 is ignored, whatever it holds.
        offset: per row, added to eta.
        bounds: `(lower, upper)` for the coefficients; each None, a number or one per column.
        standardize: penalise each coefficient times its column's standard deviation.
        extra: further parameters of the loss to fit, with their starting values.
        init: starting coefficients, or an earlier model's `params`.
        categorical: columns of the table to treat as categories, whatever they hold.
        missing: "drop" or "raise", for rows with a missing value. By default arrays raise and tables drop.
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
    options = {"l1": l1, "l2": l2, "groups": groups, "bounds": bounds, "extra": extra, "init": init}
    request = Request.of(Data(X, y, weights, offset), definition, categorical, missing, intercept=intercept, **options)
    if inside_transformation():
        return _inside(request, standardize, settings)
    with jax.enable_x64(True):
        return fit_spec(request, *request.spec(), standardize, settings)


def fit_formula(formula: str, data: Any, loss: str | Callable[..., Any] = "squared", **options: Any) -> Model:
    """`fit`, with the target and the columns given by a formula over a table.

    >>> import jaxgd
    >>> table = {"y": [1, 2, 4, 5, 3, 6], "x": [0, 1, 0, 1, 2, 2], "kind": list("aabbab")}
    >>> model = jaxgd.fit_formula("y ~ x + kind", table)
    >>> model.columns, model.coef.round(9).tolist()
    (['x', 'kind[T.b]'], [1.0, 3.0])
    """
    if not isinstance(formula, str) or "~" not in formula:
        raise InputError(f'the first argument must be a formula of the form "y ~ a + b", not {str(formula)[:80]!r}')
    return fit(data, formula, loss, **options)


def fit_spec(request: Request, spec: Spec, target: Target, standardize: bool, settings: Settings) -> Model:
    problem = Problem.of(spec)
    if standardize:
        problem = problem.with_spec(spec.standardised(problem.deviations()))
    solution = solve(problem, settings)
    model = model_of(request, problem.spec, target, solution)
    require_success(model, settings)
    request.warn(notes(spec, solution) if model.converged else "")
    return model


def _inside(request: Request, standardize: bool, settings: Settings) -> Model:
    given = request.data._asdict() | {name: request.options[name] for name in ("l1", "l2", "bounds", "init")}
    spec, target = request.spec(**transformed.stand_ins(given, request.loss))
    spec, valid = transformed.restore_tracers(spec, request.loss, given)
    params, value, status, steps = transformed.solve(spec, standardize, settings)
    request.warn()
    return Model(
        **parameters(request, spec, target, jnp.where(valid, params, jnp.nan)),
        value=value,
        status=select(valid, status, Status.BAD_START),
        message=MESSAGE,
        steps=steps,
        history=None,
        unbounded=[],
        dependent=[],
    )
