"""The arguments of `fit`, checked and put in one form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import targets
from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array, namespace
from jaxgd._core.bounds import require_two_sides
from jaxgd._core.errors import InputError, NoOptimumError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Term, code_digest
from jaxgd._design.blocks import Data, Rows
from jaxgd._design.checksum import Checksum
from jaxgd._fitting.cost_model import Costs, costs
from jaxgd._io.arrays import read_data
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.observations import (
    form_of,
    outputs_are_alike,
    read_loss,
    require_offset_per_output,
)
from jaxgd._objectives.pointwise import RowLoss
from jaxgd.losses import Loss, fixed_mean


@dataclass(frozen=True)
class Spec:
    """A problem in the user's own coordinates. Penalties are per column, and None if absent."""

    data: Data
    loss: RowLoss
    layout: Layout
    extras: np.ndarray  # their starting values, as the solver sees them
    mean: Any = None  # the loss's, as it was at the time of the fit
    convex: bool = False  # the loss is said to be
    l1: np.ndarray | None = None
    l2: np.ndarray | None = None
    groups: np.ndarray | None = None  # numbered from 0
    bounds: tuple[np.ndarray, np.ndarray] | None = None  # (width, outputs) each
    penalty: Term | None = None  # any other, on the flat coefficients
    penalty_code: str = ""  # its `code_digest`
    init: Array | None = None  # flat, with NaN for an intercept that is ours to choose
    labels: Any = None  # what messages call each column, by its index
    rows: Rows | None = None  # how to read the rows, if not the usual way
    total: int | None = None  # how many `rows` has, if `data` is only a sample of them
    checksum: Checksum | None = None  # of the user's arrays that `data` or `rows` refers to

    @property
    def positive(self) -> np.ndarray:
        """Which flat parameters the solver sees as logarithms."""
        extras = [extra.positive for extra in self.loss.extras for _ in np.ndindex(extra.shape)]
        return np.concatenate([np.zeros(self.layout.coef.stop, bool), np.array(extras, bool)])

    @property
    def n_samples(self) -> int:
        return self.total or self.data.X.shape[0]

    def in_memory(self, **changes: Any) -> "Spec":
        """The problem of `data` alone, with these changes to it."""
        return replace(self, data=self.data._replace(**changes), rows=None, total=None)

    def natural(self, flat: Array) -> Array:
        """Flat parameters with the positive extras as themselves, not their logarithms."""
        if not self.loss.extras:
            return flat
        xp, positive = namespace(flat), self.positive
        return xp.where(positive, xp.exp(xp.where(positive, flat, 0)), flat)

    @property
    def is_smooth(self) -> bool:
        """Whether it has no penalty but a ridge."""
        return self.l1 is None and self.bounds is None and self.penalty is None

    @property
    def has_ridge(self) -> bool:
        return self.l2 is not None and bool(self.l2.all())

    @cached_property
    def costs(self) -> Costs:
        return costs(self.data.X, self.layout.n_outputs, self.layout.n_params)

    def smooth_columns(self, groups_too: bool = False) -> np.ndarray:
        """Those that no penalty but a ridge touches."""
        smooth = np.full(self.layout.n_features, self.penalty is None)
        if self.l1 is not None and not (groups_too and self.groups is not None):
            smooth &= False if is_traced(self.l1) else self.l1 == 0
        if self.bounds is not None:
            smooth &= not any(map(is_traced, self.bounds)) and np.isinf(np.array(self.bounds)).all(axis=(0, 2))
        return smooth

    def smooth_parameters(self) -> np.ndarray:
        return self.layout.per_column(self.smooth_columns(), True)

    def may_kink(self) -> bool:
        return not self.loss.smooth and form_of(self.loss, self.data.y, self.extras).piecewise

    def is_quadratic(self) -> bool:
        return form_of(self.loss, self.data.y, self.extras).quadratic

    def standardised(self, deviation: Array) -> "Spec":
        """With its penalties on the coefficients times `deviation`."""
        l1 = None if self.l1 is None else self.l1 * deviation
        return replace(self, l1=l1, l2=None if self.l2 is None else self.l2 * deviation**2)

    def column(self, index: int) -> str:
        return self.labels[index] if self.labels else f"column {index}"

    def parameter(self, index: int) -> str:
        coef = self.layout.coef
        if index < coef.start:
            return "the intercept"
        if index < coef.stop:
            return self.column((index - coef.start) // self.layout.n_outputs)
        names = [extra.name for extra in self.loss.extras for _ in np.ndindex(extra.shape)]
        return names[index - coef.stop]


class Options(NamedTuple):
    """Those arguments of `fit` that define the objective, as they were given."""

    l1: Any = 0
    l2: Any = 0
    groups: Any = None
    bounds: Any = None
    penalty: Any = None
    intercept: bool = True
    standardize: bool = False
    extra: Any = None
    init: Any = None
    categorical: Any = None
    missing: str | None = None


def read_spec(loss: Loss, given: Data, options: Options) -> tuple[Spec, targets.Target]:
    (data, target), init = read_data(given, loss), options.init
    if target.classes is not None and len(target.classes) == 1:
        raise NoOptimumError(f"y holds one class only ({target.classes.tolist()[0]!r}). The data needs another.")
    outputs, width = read_outputs(loss, data, target, init), data.X.shape[1]
    row_loss, extras = read_loss(loss, data.y, outputs, options.extra)
    layout = Layout(width, outputs or 1, len(extras), bool(options.intercept))
    if not layout.n_params:
        raise InputError("X has no columns and there is no intercept, so there is nothing to fit")
    penalty = read_penalty(options.penalty)
    spec = Spec(
        data,
        row_loss,
        layout,
        extras,
        fixed_mean(loss.mean, () if outputs is None else (outputs,)),
        loss.convex,
        l1=read_strength("l1", options.l1, width),
        l2=read_strength("l2", options.l2, width),
        groups=read_groups(options.groups, width),
        bounds=read_bounds(options.bounds, layout),
        penalty=penalty,
        penalty_code="" if penalty is None else code_digest(penalty, width * layout.n_outputs),
    )
    return spec if init is None else replace(spec, init=read_init(init, spec)), target


def read_outputs(loss: Loss, data: Data, target: targets.Target, init: Any) -> int | None:
    """How many outputs a row has; None for a scalar."""
    outputs = loss.outputs or target.outputs
    if outputs is None and not loss.pure and np.ndim(init) == 2:
        outputs = np.shape(init)[1]
    if outputs is None and not isinstance(data.y, tuple) and data.y.ndim == 2:
        outputs = data.y.shape[1]
    if outputs is not None and (not isinstance(outputs, int | np.integer) or outputs < 1):
        raise InputError(f"outputs must be a whole number above 0, not {outputs!r}")
    if data.offset is not None and data.offset.ndim == 2 and data.offset.shape[1] != outputs:
        raise InputError(f"offset has shape {data.offset.shape}, but a row has {outputs or 1} output(s)")
    if data.offset is not None and not outputs_are_alike(loss, outputs):
        require_offset_per_output(data.offset, outputs)
    return outputs


def read_strength(name: str, value: Any, width: int) -> np.ndarray | None:
    if value is None or (isinstance(value, int | float) and value == 0):
        return None
    if isinstance(value, float) and 0 < value < np.inf:
        return np.full(width, value) if width else None
    if isinstance(value, Mapping):
        raise InputError(f"{name} can be given by name only if X is a table")
    strength = real_array(name, value).astype(np.float64)
    if strength.shape not in ((), (width,)):
        raise InputError(f"{name} has shape {strength.shape}; give one number, or one for each of {width} columns")
    reject(name, strength, ~((strength >= 0) & (strength < np.inf)), "it must be finite and >= 0", ("column",))
    return np.broadcast_to(strength, width) if strength.any() else None


def read_groups(groups: Any, width: int) -> np.ndarray | None:
    if groups is None:
        return None
    if len(groups) != width or any(np.ndim(label) for label in groups):
        raise InputError(f"groups must hold one label for each of the {width} columns")
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in np.asarray(groups, object)], int)


def read_bounds(bounds: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    usage = "bounds must be (lower, upper), each None, a number or an array with an entry per column"
    require_two_sides(bounds, usage)
    shape, sides = (layout.n_features, layout.n_outputs), []
    for side, infinite in zip(bounds, (-np.inf, np.inf), strict=True):
        cells = np.asarray(side, object)
        values = real_array("bounds", np.where(np.equal(cells, None), infinite, cells))  # type: ignore
        if values.shape not in ((), shape[:1], shape):
            raise InputError(f"{usage}; got shape {values.shape} for {layout.n_features} columns")
        sides.append(np.broadcast_to(values[:, None] if values.ndim == 1 else values, shape))
    lower, upper = sides
    for column, output in np.argwhere(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))):
        raise InputError(
            f"bounds for column {column} allow no value: {lower[column, output]} to {upper[column, output]}"
        )
    return (lower, upper) if np.isfinite(np.array(sides)).any() else None


def read_penalty(penalty: Any) -> Term | None:
    if penalty is not None and (not isinstance(penalty, Term) or jax.tree_util.all_leaves([penalty])):
        raise InputError(
            f"penalty must be a jaxgd.penalties.Term whose class has the @pytree decorator, not {penalty!r}. "
            "For a lasso or a ridge, give l1 or l2"
        )
    return penalty


def read_init(init: Any, spec: Spec) -> np.ndarray:
    """`init` is the coefficients, or an earlier model or its `params`."""
    layout, extras, positive = spec.layout, spec.extras, spec.positive
    values = real_array("init", getattr(init, "params", init)).astype(np.float64)
    reject("init", values, ~np.isfinite(values), "it must be finite")
    shape = (layout.n_features, layout.n_outputs)
    if values.shape in ((), shape) or (values.shape == shape[:1] and layout.n_outputs == 1):
        coef = np.broadcast_to(values.reshape(shape if values.ndim else ()), shape)
        return layout.join(np.full(layout.n_outputs, np.nan), coef, extras)
    if values.shape != (layout.n_params,):
        raise InputError(f"init has shape {values.shape}; give the {shape[0]} coefficients, or a model's params")
    reject("init", values, positive & (values <= 0), "that parameter must be above 0")
    return np.log(values, out=values, where=positive)
