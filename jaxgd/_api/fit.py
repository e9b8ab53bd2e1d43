"""The public `fit`, `fit_formula` and `fit_batches`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxgd import losses
from jaxgd._api.out_of_core import fit_source, mesh_of, own_rows
from jaxgd._api.report import parameters, solved
from jaxgd._api.request import Request
from jaxgd._core import devices, tolerances
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision, standard_promotion
from jaxgd._core.result import Status
from jaxgd._design.blocks import Data
from jaxgd._design.placement import spread
from jaxgd._fitting.messages import INSIDE_TRANSFORMATION
from jaxgd._fitting.planner import placed
from jaxgd._fitting.traced import fit_traced
from jaxgd._fitting.traced_inputs import restore_tracers, stand_ins
from jaxgd._fitting.validation import GivenPenalty, Options, PerColumn
from jaxgd._io.streams.processes import Processes
from jaxgd._io.tables.reading import are_formulas
from jaxgd._io.types import UserData
from jaxgd._solvers.base import Solver
from jaxgd._solvers.optax_adapter import Optimiser
from jaxgd._solvers.run import Settings
from jaxgd.model import Model

_LONGEST_QUOTE = 80  # characters of a wrong argument that an error repeats


def fit(
    X: UserData,
    y: UserData,
    loss: str | Callable[..., Array] = "squared",
    *,
    l1: PerColumn = 0,
    l2: PerColumn = 0,
    groups: Sequence | Mapping | None = None,
    weights: UserData = None,
    offset: UserData = None,
    intercept: bool = True,
    bounds: Sequence | Mapping | None = None,
    constraints: object | Sequence = None,
    monotone: PerColumn = None,
    penalty: GivenPenalty = None,
    standardize: bool = False,
    extra: Mapping[str, object] | None = None,
    init: UserData = None,
    categorical: Sequence | str | None = None,
    missing: str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike | None = None,
    solver: Solver | Optimiser | None = None,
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
        constraints: SciPy's `LinearConstraint` on `coef.ravel()`, or a list of them.
        monotone: 1 for a rising effect and -1 for a falling one, by the name of a number, a spline or an ordered
            factor. For a matrix, it goes by the index of a column.
        penalty: any other, as a function of `coef` or a `jaxgd.Penalty`, such as `jaxgd.penalties.MCP(0.1)`.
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
    options = Options(
        l1=l1,
        l2=l2,
        groups=groups,
        bounds=bounds,
        constraints=constraints,
        monotone=monotone,
        penalty=penalty,
        intercept=intercept,
        standardize=standardize,
        extra=extra,
        init=init,
        categorical=categorical,
        missing=missing,
    )
    with processes.together():
        settings = Settings.of(solver, max_steps, tol, progress, tolerances.LINEAR_GAP)
        definition = losses.resolve(loss)
        if inside_transformation():
            if any(option is not None for option in (mesh, checkpoint, constraints, monotone)):
                raise InputError("mesh, checkpoint, constraints and monotone do not work inside a JAX transformation")
            with standard_promotion():
                return _inside(Request.of(given, definition, options), settings)
        with double_precision(), devices.on_host() as accelerator:
            if processes.count > 1 or checkpoint is not None:
                own = Data(*map(own_rows, given))
                return fit_source(None, own, definition, options, settings, processes, checkpoint, accelerator)
            request = Request.of(given, definition, options)
            spec, target = request.spec()
            if processes.devices is not None:
                spec = replace(spec, rows=spread(spec.data, processes.devices))
            return solved(request, placed(spec, accelerator), target, settings)


def fit_formula(
    formula: str | Mapping[str, str], data: UserData, loss: str | Callable[..., Array] = "squared", **options: UserData
) -> Model:
    """`fit`, with the target and the columns given by a formula over a table.

    For a loss with named outputs, `formula` may be a dict of them, such as {"mean": "y ~ x", "scale": "~ z"}.
    A single one serves the first output, and an output with none has only an intercept.

    >>> import jaxgd
    >>> table = {"y": [1, 2, 4, 5, 3, 6], "x": [0, 1, 0, 1, 2, 2], "kind": list("aabbab")}
    >>> model = jaxgd.fit_formula("y ~ x + kind", table)
    >>> model.columns, model.coef.round(9).tolist()
    (['x', 'kind[T.b]'], [1.0, 3.0])
    """
    if not (are_formulas(formula) or (isinstance(formula, str) and "~" in formula)):
        raise InputError(
            f'the first argument must be a formula of the form "y ~ a + b", not {str(formula)[:_LONGEST_QUOTE]!r}'
        )
    return fit(data, formula, loss, **options)


def fit_batches(
    batches: Callable[[], Iterable],
    loss: str | Callable[..., Array] = "squared",
    *,
    target: str | tuple[str, ...] | Mapping[str, str] | None = None,
    weights: str | None = None,
    offset: str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike | None = None,
    solver: Solver | Optimiser | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
    **options: UserData,
) -> Model:
    """`fit`, to the same optimum, on rows that need not fit in memory. It takes a few passes over them.

    Args:
        batches: each call starts the same rows afresh. A batch is `(X, y)`; a dict of `X`, `y`, `weights` and
            `offset`; or a table.
        target, weights, offset: columns or expressions, for batches that are tables. `target` may be a formula.
        options: the penalties and constraints, `intercept`, `standardize`, `extra`, `init`, `categorical` and
            `missing`, as for `fit`.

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
        settings = Settings.of(solver, max_steps, tol, progress, tolerances.LINEAR_GAP)
        if inside_transformation():
            raise InputError("fit_batches does not run inside a JAX transformation")
        named = Data(None, target, weights, offset)
        source = devices.keeping_defaults(batches)
        with devices.on_host():
            return fit_source(source, named, losses.resolve(loss), Options(**options), settings, processes, checkpoint)


def _inside(request: Request, settings: Settings) -> Model:
    given = request.data._asdict() | {name: getattr(request.options, name) for name in ("l1", "l2", "bounds", "init")}
    known = stand_ins(given, request.loss)
    data = Data(*map(known.pop, Data._fields))
    spec, target = replace(request, data=data, options=request.options._replace(**known)).spec()
    spec, is_valid = restore_tracers(spec, request.loss, given)
    run = fit_traced(spec, request.options.standardize, settings)
    request.warn()
    run = run._replace(status=jnp.where(is_valid, run.status, Status.BAD_START))
    fields = run._asdict() | parameters(request, spec, target, run.params * jnp.where(is_valid, 1, jnp.nan))
    return Model(**fields, message=INSIDE_TRANSFORMATION, history=None)
