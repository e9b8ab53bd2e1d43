"""The arguments of `fit`, checked and made into a `Spec`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core.arrays import allows_no_value, real_array, reject
from jaxgd._core.backend import Array, Scalar
from jaxgd._core.bounds import require_two_sides
from jaxgd._core.constraints import Given, Polyhedron, read_constraints
from jaxgd._core.errors import InputError, NoOptimumError
from jaxgd._design.blocks import Data
from jaxgd._fitting.spec import Spec, coef_shape
from jaxgd._io.arrays import read_data
from jaxgd._io.tables.monotone import Monotone
from jaxgd._io.types import UserData
from jaxgd._objectives.custom_penalty import CustomPenalty
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.penalties import Penalties
from jaxgd._objectives.row_loss import outputs_are_alike, read_loss, require_offset_per_output
from jaxgd.losses import Loss, fixed_mean
from jaxgd.penalties import Penalty
from jaxgd.targets import Target

type PerColumn = ArrayLike | Mapping | None  # one value, one for each column, or with a table, some by name
type GivenPenalty = Penalty | Callable[[Array], Scalar] | None
_MATRIX = 2  # dimensions


class Options(NamedTuple):
    """Those arguments of `fit` that define the objective, as they were given."""

    l1: PerColumn = 0
    l2: PerColumn = 0
    groups: Sequence | Mapping | None = None
    bounds: Sequence | Mapping | None = None
    constraints: object | Sequence = None
    monotone: PerColumn = None
    penalty: GivenPenalty = None
    intercept: bool = True
    standardize: bool = False
    extra: Mapping[str, object] | None = None
    init: UserData = None
    categorical: Sequence | str | None = None
    missing: str | None = None


def read_spec(
    loss: Loss, given: Data, options: Options, widths: Mapping[str, int] | None = None
) -> tuple[Spec, Target]:
    """Return the problem, and the target with its classes. `widths` gives each output columns of its own."""
    data, target = read_data(given, loss)
    if target.classes is not None and len(target.classes) == 1:
        raise NoOptimumError(f"y holds one class only ({target.classes.tolist()[0]!r}). The data needs another.")
    outputs = _read_outputs(loss, data, target, options.init)
    _require_matching_offset(data.offset, loss, outputs)
    row_loss, extras = read_loss(loss, data.y, outputs, options.extra)
    if widths:
        layout = Layout.separate(widths, len(extras), bool(options.intercept))
    else:
        layout = Layout.shared(data.X.shape[1], outputs or 1, len(extras), bool(options.intercept))
    if not layout.n_params:
        raise InputError("X has no columns and there is no intercept, so there is nothing to fit")
    eta_shape = () if outputs is None else (outputs,)
    penalties = Penalties(
        l1=_read_strength("l1", options.l1, layout.n_features),
        l2=_read_strength("l2", options.l2, layout.n_features),
        groups=_read_groups(options.groups, layout.n_features),
        bounds=_read_bounds(options.bounds, layout),
        custom=read_penalty(options.penalty, coef_shape(layout, row_loss)),
        constraints=_read_polyhedron(options, layout),
    )
    spec = Spec(data, row_loss, layout, extras, fixed_mean(loss.mean, eta_shape), loss.convex, penalties)
    return spec if options.init is None else replace(spec, init=_read_init(options.init, spec)), target


def _read_outputs(loss: Loss, data: Data, target: Target, init: UserData) -> int | None:
    """Return how many outputs a row has; None for a scalar."""
    outputs = loss.n_outputs or target.outputs
    if outputs is None and not loss.pure and np.ndim(init) == _MATRIX:
        return np.shape(init)[1]
    if outputs is None:
        return data.y.shape[1] if not isinstance(data.y, tuple) and data.y.ndim == _MATRIX else None
    return outputs


def _require_matching_offset(offset: Array | None, loss: Loss, outputs: int | None) -> None:
    if offset is None:
        return
    if offset.ndim == _MATRIX and offset.shape[1] != outputs:
        raise InputError(f"offset has shape {offset.shape}, but a row has {outputs or 1} output(s)")
    if not outputs_are_alike(loss, outputs):
        require_offset_per_output(offset, outputs)


def _read_strength(name: str, value: PerColumn, n_features: int) -> np.ndarray | None:
    if value is None:
        return None
    if isinstance(value, Mapping):
        raise InputError(f"{name} can be given by name only if X is a table")
    strength = real_array(name, value).astype(np.float64)
    if strength.shape not in ((), (n_features,)):
        raise InputError(f"{name} has shape {strength.shape}; give one number, or one for each of {n_features} columns")
    reject(name, strength, ~((strength >= 0) & (strength < np.inf)), "it must be finite and >= 0", ("column",))
    return np.broadcast_to(strength, n_features) if n_features and strength.any() else None


def _read_groups(groups: Sequence | Mapping | None, n_features: int) -> np.ndarray | None:
    if groups is None:
        return None
    if len(groups) != n_features or any(np.ndim(label) for label in groups):
        raise InputError(f"groups must hold one label for each of the {n_features} columns")
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in np.asarray(groups, object)], int)


def _read_bounds(bounds: Sequence | Mapping | None, layout: Layout) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    usage = "bounds must be (lower, upper), each None, a number or an array with an entry per column"
    require_two_sides(bounds, usage)
    shape = layout.coef_shape

    def read_side(side: object, infinite: float) -> np.ndarray:
        cells = np.array(side, object)
        cells[cells == None] = infinite  # noqa: E711
        values = real_array("bounds", cells)
        if values.shape not in ((), shape[:1], shape):
            raise InputError(f"{usage}; got shape {values.shape} for {layout.n_features} columns")
        return np.broadcast_to(values[:, None] if values.ndim == 1 else values, shape)

    lower = read_side(bounds[0], -np.inf)
    upper = read_side(bounds[1], np.inf)
    is_empty = allows_no_value(lower, upper)
    if is_empty.any():
        place = tuple(np.argwhere(is_empty)[0])
        raise InputError(f"bounds for column {place[0]} allow no value: {lower[place]} to {upper[place]}")
    return (lower, upper) if np.isfinite(lower).any() or np.isfinite(upper).any() else None


def _read_polyhedron(options: Options, layout: Layout) -> Polyhedron | None:
    """Return the rows of `constraints`, and then those of `monotone`."""
    n_columns, n_per_column = layout.coef_shape
    given = read_constraints(options.constraints, n_columns * n_per_column)
    for each in given:
        if each.matrix is None:
            raise InputError(f"{each.name} is a NonlinearConstraint, which only minimize and fit_curve take")
    effects = (
        options.monotone if isinstance(options.monotone, Monotone) else Monotone.of_columns(options.monotone, n_columns)
    )
    if effects.rises and n_per_column > 1:
        raise InputError("monotone needs a loss of one output, or a formula for each output")
    given += [Given(name, matrix, None, np.zeros(1), np.full(1, np.inf)) for name, matrix in effects.rises.items()]
    return Polyhedron.of(given) if any(each.matrix is not None and each.matrix.size for each in given) else None


def read_penalty(penalty: GivenPenalty, shape: tuple[int, ...]) -> CustomPenalty | None:
    """Return `penalty=` traced for coefficients of this shape."""
    if penalty is None:
        return None
    if isinstance(penalty, type) or not (isinstance(penalty, Penalty) or callable(penalty)):
        raise InputError(
            "penalty must be a function of coef or a jaxgd.Penalty, such as jaxgd.penalties.MCP(0.1); "
            f"not {penalty!r}. For a lasso or a ridge, give l1 or l2"
        )
    if isinstance(penalty, Penalty) and isinstance(getattr(penalty, "strength", None), Mapping):
        raise InputError("a penalty's strength can be given by name only if X is a table")
    return CustomPenalty.of(penalty, shape) if shape[0] else None


def _read_init(init: UserData, spec: Spec) -> np.ndarray:
    """`init` is the coefficients, or an earlier model or its `params`."""
    layout = spec.layout
    values = real_array("init", getattr(init, "params", init)).astype(np.float64)
    reject("init", values, ~np.isfinite(values), "it must be finite")
    shape = layout.coef_shape
    if values.shape in ((), shape) or (values.shape == shape[:1] and shape[1] == 1):
        coef = np.broadcast_to(values.reshape(shape if values.ndim else ()), shape)
        return layout.join(np.full(layout.n_outputs, np.nan), coef, spec.extras)
    if values.shape != (layout.n_params,):
        raise InputError(f"init has shape {values.shape}; give the {shape[0]} coefficients, or a model's params")
    reject("init", values, spec.positive & (values <= 0), "that parameter must be above 0")
    return np.log(values, out=values, where=spec.positive)
