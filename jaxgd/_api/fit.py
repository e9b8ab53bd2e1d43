"""The public `fit`, `fit_formula` and `fit_batches`."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxgd import losses
from jaxgd._api.out_of_core import fit_source, mesh_of, own_rows
from jaxgd._api.report import parameters, solved
from jaxgd._api.request import Request
from jaxgd._core.backend import select
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision
from jaxgd._core.nonsmooth import Term
from jaxgd._core.result import Status
from jaxgd._design.blocks import Data
from jaxgd._design.placement import spread
from jaxgd._fitting import traced as transformed
from jaxgd._fitting.spec import Options
from jaxgd._io.streams.processes import Processes
from jaxgd._solvers.implicit_diff import MESSAGE
from jaxgd._solvers.run import Settings
from jaxgd.model import Model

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
    penalty: Term | None = None,
    standardize: bool = False,
    extra: Mapping[str, Any] | None = None,
    init: Any = None,
    categorical: Any = None,
    missing: str | None = None,
    mesh: Any = None,
    checkpoint: str | os.PathLike | None = None,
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
        l1, l2: a strength, or one per column. With a table, a dict may name some columns; the others get none.
        groups: a label per column. `l1` then keeps or drops whole groups (the group lasso).
        weights: per row. A row of weight 0 is ignored, whatever it holds.
        offset: per row, added to eta. For a loss of your own with several outputs, it has a column for each.
        bounds: `(lower, upper)` for the coefficients; each None, a number or one per column.
        penalty: any other convex penalty of the coefficients, as a `jaxgd.penalties.Term`.
        standardize: penalise each coefficient times its column's standard deviation.
        extra: further parameters of the loss to fit, with their starting values.
        init: starting coefficients, or an earlier model's `params`.
        categorical: columns of the table to treat as categories, whatever they hold.
        missing: "drop" or "raise", for rows with a missing value. By default arrays raise and tables drop.
        mesh: a `jax.sharding.Mesh` to spread the rows over. If it spans processes, each gives its own rows.
        checkpoint: a file that records each pass over the rows. The same call resumes from it.
        solver: None for the fastest safe one; else a jaxgd solver or an optax optimiser.
        max_steps: stop there, with `converged` false, in place of raising.
        tol: the share of the achievable improvement that may be left. 0 runs exactly `max_steps`.
        progress: show a bar; by default, only for a long run in a terminal.

    >>> import jaxgd
    >>> X, y, _ = jaxgd.datasets.boston()
    >>> round(float(jaxgd.fit(X, y).intercept), 6)
    36.459488
    """
    processes = Processes(mesh_of(X) if mesh is None and not inside_transformation() else mesh)
    given = Data(X, y, weights, offset)
    options = Options(l1, l2, groups, bounds, penalty, intercept, standardize, extra, init, categorical, missing)
    with processes.together():
        settings, definition = Settings.of(solver, max_steps, tol, progress, DEFAULT_TOL), losses.resolve(loss)
        if inside_transformation():
            if mesh is not None or checkpoint is not None:
                raise InputError("mesh and checkpoint do not work inside a JAX transformation")
            return _inside(Request.of(given, definition, options), settings)
        with double_precision():
            if processes.count > 1 or checkpoint is not None:
                own = Data(*map(own_rows, given))
                return fit_source(None, own, definition, options, settings, processes, checkpoint)
            request = Request.of(given, definition, options)
            spec, target = request.spec()
            if processes.devices is not None:
                spec = replace(spec, rows=spread(spec.data, processes.devices))
            return solved(request, spec, target, settings)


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


def fit_batches(
    batches: Callable[[], Iterable],
    loss: str | Callable[..., Any] = "squared",
    *,
    target: str | tuple[str, ...] | None = None,
    weights: str | None = None,
    offset: str | None = None,
    mesh: Any = None,
    checkpoint: str | os.PathLike | None = None,
    solver: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Model:
    """`fit`, to the same optimum, on rows that need not fit in memory. It takes a few passes over them.

    Args:
        batches: each call starts the same rows afresh. A batch is `(X, y)`; a dict of `X`, `y`, `weights` and
            `offset`; or a table.
        target, weights, offset: columns or expressions, for batches that are tables. `target` may be a formula.
        options: the penalties, `intercept`, `standardize`, `extra`, `init`, `categorical` and `missing`, as for `fit`.

    >>> import jaxgd
    >>> X, y, _ = jaxgd.datasets.boston()
    >>> model = jaxgd.fit_batches(lambda: ((X[i : i + 100], y[i : i + 100]) for i in range(0, 506, 100)))
    >>> round(float(model.intercept), 6)
    36.459488
    """
    processes = Processes(mesh)
    with processes.together(), double_precision():
        if not callable(batches):
            raise InputError(
                "batches must be a function that starts the batches afresh, because they are read several times: "
                "give a generator function without calling it, or lambda: a_list"
            )
        if not all(value is None or isinstance(value, str) for value in (weights, offset)):
            raise InputError(
                "weights and offset can only name columns here; arrays of them belong in each batch's dict"
            )
        settings = Settings.of(solver, max_steps, tol, progress, DEFAULT_TOL)
        named = Data(None, target, weights, offset)
        return fit_source(batches, named, losses.resolve(loss), Options(**options), settings, processes, checkpoint)


def _inside(request: Request, settings: Settings) -> Model:
    given = request.data._asdict() | {name: getattr(request.options, name) for name in ("l1", "l2", "bounds", "init")}
    known = transformed.stand_ins(given, request.loss)
    data = Data(*map(known.pop, Data._fields))
    spec, target = replace(request, data=data, options=request.options._replace(**known)).spec()
    spec, valid = transformed.restore_tracers(spec, request.loss, given)
    params, value, status, steps = transformed.solve(spec, request.options.standardize, settings)
    request.warn()
    return Model(
        **parameters(request, spec, target, params * jnp.where(valid, 1, jnp.nan)),
        value=value,
        status=select(valid, status, Status.BAD_START),
        message=MESSAGE,
        steps=steps,
        history=None,
        unbounded=[],
        dependent=[],
    )
