"""A `Spec` in the solver's coordinates, and the way back."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxgd.arrays import is_traced
from jaxgd.certificate import DENSE_LIMIT
from jaxgd.descent import Outcome
from jaxgd.design.blocks import Block, Data, Rows, Sums
from jaxgd.design.compiled_rows import compiled_rows
from jaxgd.design.frame import Frame, power_of_two
from jaxgd.design.rows import arrange
from jaxgd.design.storage import is_sparse
from jaxgd.design.thin import dense_columns, entry_sizes
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.survey import Traits, sample, survey
from jaxgd.objective.linear import Curvature, LinearGoal, LinearModel
from jaxgd.objective.over_rows import Resident, Swept
from jaxgd.penalties import L1, Bounds, GroupLasso, Penalty, Term
from jaxgd.xp import Array, namespace


class Solution(NamedTuple):
    outcome: Outcome  # in the user's coordinates
    dependent: dict[int, list[int]] = {}  # a column, and the earlier ones that determine it  # noqa: RUF012
    unbounded: list[int] = []  # flat parameters  # noqa: RUF012
    width: float = 0.0  # of the last smoothing


class Lender:
    """Passes one fit's Hessian on to the next few that start near it, as along a path."""

    LOANS = 5

    def __init__(self) -> None:
        self._frame, self._held, self._left = None, None, 0

    def keep(self, frame: Any, held: Any) -> None:
        if held is not self._held:
            self._frame, self._held, self._left = frame, held, self.LOANS

    def lend(self, frame: Frame) -> Curvature | None:
        self._left -= 1
        return self._held if frame is self._frame and self._left >= 0 else None


@dataclass(frozen=True)
class Problem:
    spec: Spec
    rows: Rows
    sample: Data
    traits: Traits
    model: LinearModel
    dependent: dict[int, list[int]] = field(default_factory=dict)
    lender: Lender = field(default_factory=Lender)

    @classmethod
    def of(cls, spec: Spec) -> "Problem":
        rows = sample(spec.data)
        with np.errstate(all="ignore"):
            frame, traits = survey(rows, spec.loss, spec.extras, spec.layout.intercept)
        if is_sparse(spec.data.X):
            frame = _thin_frame(frame, spec.data.X)
        problem = cls(spec, spec.rows or arrange(spec.data), rows, traits, linear_model(spec, frame, traits))
        if traits.shift_free and len(unseen := dense_columns(spec.data.X)[~rows.X.any(axis=0)]):
            # The gauge must be on the scale of each column, even one that the sample saw no entry of.
            unit, deviation = frame.unit.copy(), np.nan_to_num(problem.deviations()[unseen], posinf=1)
            unit[unseen] = 1 / power_of_two(deviation)
            problem = problem.reframed(frame._replace(unit=unit))
        return problem

    def reframed(self, frame: Frame, spec: Spec | None = None) -> "Problem":
        spec = spec or self.spec
        return replace(self, spec=spec, model=linear_model(spec, frame, self.traits))

    def objective(self, **changes: Any) -> Swept:
        """With these changes to the model."""
        return Swept(replace(self.model, **changes) if changes else self.model, self.rows)

    def in_a_loop(self, **changes: Any) -> Swept | Resident:
        """For a run of many steps. On small data, compiling the whole loop repays its cost."""
        swept = self.objective(**changes)
        return Resident(swept.model, compiled_rows(self.spec.data)) if self.rows.small else swept

    def with_model(self, **changes: object) -> "Problem":
        return replace(self, model=replace(self.model, **changes))  # type: ignore

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's weighted mean and standard deviation, over all the rows."""
        frame = self.model.frame
        if not self.spec.layout.intercept:
            frame = frame._replace(centre=np.zeros_like(frame.centre))
            frame.centre[dense_columns(self.spec.data.X)] = self.sample.X[0]
        (first, second), weight = self.rows.sweep(Partial(_moments), frame)
        with np.errstate(invalid="ignore"):
            mean = first[0] / weight
            deviation = np.sqrt(np.maximum(second[0] / weight - mean**2, 0))
        return frame.centre + mean / frame.unit, deviation / frame.unit

    def deviations(self) -> np.ndarray:
        """What `standardize` multiplies each coefficient by, before penalising it."""
        deviation = self.moments()[1]
        return np.where(deviation > 0, deviation, 1)

    def with_spec(self, spec: Spec) -> "Problem":
        """With other penalties or another start, on the same rows."""
        return self.reframed(self.model.frame, spec)

    def standardised(self) -> "Problem":
        """Centred and scaled by all the rows, which solvers that see no Hessian rely on."""
        mean, deviation = self.moments()
        if not self.spec.layout.intercept:
            mean, deviation = np.zeros_like(mean), np.hypot(mean, deviation)
        deviation = np.sqrt(deviation**2 + (0 if self.spec.l2 is None else self.spec.l2 / self.traits.curvature))
        unit = 1 / np.where(deviation > 0, deviation, 1)
        # A bound maps back exactly only through a power of two.
        return self.reframed(Frame(mean, unit if self.spec.bounds is None else 2.0 ** np.round(np.log2(unit))))

    def start(self, level: float | None = None) -> np.ndarray:
        return first_point(self.spec, self.model, self.traits.level if level is None else level)

    def leave(self, x: np.ndarray) -> np.ndarray:
        """The solver's flat parameters as the user's. Leading axes are kept."""
        layout, frame = self.spec.layout, self.model.frame
        if frame.basis is None and not frame.centre.any() and (frame.unit == 1).all():
            return x
        # A basis cancels heavily on the way out.
        intercept, coef, extras = layout.split(x if frame.basis is None else x.astype(np.longdouble))
        with np.errstate(invalid="ignore", over="ignore"):
            return layout.join(*frame.restore(intercept, coef), extras).astype(np.float64, copy=False)

    def restore(self, outcome: Outcome) -> Outcome:
        """The outcome in the user's coordinates."""
        records = outcome.records
        if records.shape[1] == 2:
            return outcome._replace(params=self.leave(outcome.params))
        if (restored := self.leave(path := records[:, 2:])) is not path:
            path[:] = restored
        return outcome._replace(params=records[-1, 2:].copy())


def _thin_frame(frame: Frame, X: Any) -> Frame:
    """From that of the dense columns alone. The others stay uncentred, and so exactly zero where they are."""
    whole, places = Frame.identity(X.shape[1]), dense_columns(X)
    if X.shape[1] <= 4 * DENSE_LIMIT:  # a wider problem is standardised anyway
        sizes = entry_sizes(X)
        whole.unit[:] = 1 / power_of_two(np.where((sizes > 0) & (sizes < np.inf), sizes, 1))
    whole.centre[places], whole.unit[places] = frame.centre, frame.unit
    return whole


def first_point(spec: Spec, model: LinearModel, level: Array) -> Array:
    """Where the solver starts. Unless `init` gives it, the intercept puts a typical eta at `level`."""
    layout = spec.layout
    if spec.init is None:
        x = layout.join(np.zeros(layout.outputs) + level, np.zeros((layout.width, layout.outputs)), spec.extras)
    else:
        x = enter(model, spec.init)
        x = namespace(x, level).nan_to_num(x, nan=level)
    return model.goal.penalty.feasible(x)


def enter(model: LinearModel, params: Array) -> Array:
    """The user's flat parameters as the solver's."""
    intercept, coef, extras = model.layout.split(params)
    return model.layout.join(*model.frame.enter(intercept, coef), extras)


def _moments(block: Block) -> Sums:
    weights = block.weights[None]
    return Sums([block.design.weighted_sum(weights), block.design.weighted_squares(weights)], block.weights)


def linear_model(spec: Spec, frame: Frame, traits: Traits) -> LinearModel:
    layout = spec.layout
    ridge = np.zeros(layout.size) if spec.l2 is None else layout.per_column(spec.l2 * frame.unit**2)
    gauge = None
    if layout.outputs > 1:
        strength = traits.shift_free * traits.curvature / layout.outputs
        gauge = np.r_[True, smooth_columns(spec, groups_too=True)] * strength
    # Measured: a Hessian costs three passes at 50 columns and twenty at 500.
    cost = np.float64(1.5 + layout.size**2 / (27 * max(layout.width, 16) * layout.outputs**0.75))
    cost /= 4 if spec.total else 1  # reading is then most of a pass
    return LinearModel(
        spec.loss, frame, LinearGoal(_penalty(spec, frame.unit), cost, ridge * traits.convex, layout), ridge, gauge
    )


def _penalty(spec: Spec, unit: Array) -> Penalty:
    layout, terms = spec.layout, list[Term]()
    if spec.l1 is not None and spec.groups is None:
        terms.append(L1(layout.per_column(spec.l1 * unit)))
    if spec.bounds is not None:
        sides = (
            layout.join(np.full(layout.outputs, far), side / unit[:, None], np.full(layout.extras, far))
            for side, far in zip(spec.bounds, (-np.inf, np.inf), strict=True)
        )
        terms.append(Bounds(*sides))
    if spec.l1 is not None and spec.groups is not None:
        sizes = np.bincount(spec.groups, None if is_traced(spec.l1) else spec.l1 > 0)[spec.groups]
        terms.append(GroupLasso(layout.per_column(spec.l1 * unit * np.sqrt(sizes)), layout.per_column(spec.groups)))
    return Penalty(tuple(terms))


def smooth_columns(spec: Spec, groups_too: bool = False) -> np.ndarray:
    """Which columns have neither an L1 penalty nor bounds."""
    smooth = np.ones(spec.layout.width, bool)
    if spec.l1 is not None and not (groups_too and spec.groups is not None):
        smooth &= False if is_traced(spec.l1) else spec.l1 == 0
    if spec.bounds is not None:
        smooth &= not any(map(is_traced, spec.bounds)) and np.isinf(np.array(spec.bounds)).all(axis=(0, 2))
    return smooth
