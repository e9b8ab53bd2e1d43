"""A `Spec` with what is found out about it on the way to its solution."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd.descent import Outcome
from jaxgd.design.blocks import Block, Data, Rows, Sums
from jaxgd.design.compiled_rows import CompiledRows, compiled_rows
from jaxgd.design.frame import Frame, power_of_two
from jaxgd.design.rows import arrange
from jaxgd.design.storage import is_sparse
from jaxgd.design.thin import dense_columns
from jaxgd.fitting.coordinates import first_point, leave, linear_model
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.survey import Traits, frame_of, sample, smoothing_width, thin_frame, traits_of
from jaxgd.objective.linear import Curvature, LinearModel
from jaxgd.objective.over_rows import Resident, Swept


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


class Problem:
    """Its parts are worked out when first asked for, because a survey takes longer than some fits."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.lender, self.dependent = spec, Lender(), dict[int, list[int]]()

    @cached_property
    def rows(self) -> Rows:
        return self.spec.rows or arrange(self.spec.data)

    @cached_property
    def dense_columns(self) -> np.ndarray:
        return dense_columns(self.spec.data.X)

    @cached_property
    def sample(self) -> Data:
        """Of the dense columns."""
        return sample(self.spec.data, self.dense_columns)

    @cached_property
    def traits(self) -> Traits:
        with np.errstate(all="ignore"):
            return traits_of(self.sample, self.spec)

    @cached_property
    def model(self) -> LinearModel:
        spec = self.spec
        with np.errstate(all="ignore"):
            frame = frame_of(self.sample.X, spec.layout.intercept)
        if is_sparse(spec.data.X):
            frame = thin_frame(frame, spec.data.X, self.dense_columns)
        if self.shift_free and len(unseen := self.dense_columns[~self.sample.X.any(axis=0)]):
            # The gauge must be on the scale of each column, even one that the sample saw no entry of.
            unit, deviation = frame.unit.copy(), np.nan_to_num(self.moments(frame)[1][unseen], posinf=1)
            unit[unseen] = 1 / power_of_two(np.where(deviation > 0, deviation, 1))
            frame = frame._replace(unit=unit)
        return self.model_in(frame, spec)

    @property
    def shift_free(self) -> bool:
        return self.spec.layout.outputs > 1 and bool(self.traits.shift_free)

    def model_in(self, frame: Frame, spec: Spec) -> LinearModel:
        matter = spec.layout.outputs > 1 or (spec.l2 is not None and not spec.convex)
        return linear_model(spec, frame, self.traits if matter else Traits())

    def changed(self, **parts: Any) -> "Problem":
        """On the same rows."""
        other = copy.copy(self)
        vars(other).update(rows=self.rows, **parts)
        return other

    def reframed(self, frame: Frame, spec: Spec | None = None) -> "Problem":
        spec = spec or self.spec
        return self.changed(spec=spec, model=self.model_in(frame, spec))

    def started(self, init: np.ndarray | None) -> "Problem":
        return self.changed(spec=replace(self.spec, init=init), model=self.model)

    def objective(self, **changes: Any) -> Swept:
        """With these changes to the model."""
        return Swept(replace(self.model, **changes) if changes else self.model, self.rows)

    def in_a_loop(self, most_cells: int = 0, **changes: Any) -> Swept | Resident:
        """For a run of many steps. On small data, or dense data of `most_cells`, a compiled loop repays its cost."""
        model, X = replace(self.model, **changes), self.spec.data.X
        if self.rows.small or (self.spec.rows is None and not is_sparse(X) and X.size <= most_cells):
            return Resident(model, self._one_block)
        return Swept(model, self.rows)

    @cached_property
    def _one_block(self) -> CompiledRows:
        return compiled_rows(self.spec.data, one_block=True)

    def with_model(self, **changes: Any) -> "Problem":
        return self.changed(model=replace(self.model, **changes))

    def moments(self, frame: Frame | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each column's weighted mean and standard deviation, over all the rows."""
        frame = frame or self.model.frame
        if not self.spec.layout.intercept:
            frame = frame._replace(centre=np.zeros_like(frame.centre))
            frame.centre[self.dense_columns] = self.sample.X[0]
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
        unit: np.ndarray = 1 / np.where(deviation > 0, deviation, 1)
        if self.spec.bounds is not None or self.spec.penalty is not None:
            unit = 2.0 ** np.round(np.log2(unit))  # or a bound would not map back exactly
        return self.reframed(Frame(mean, unit))

    def kink_width(self, x: np.ndarray) -> float:
        """How far a row is from its kink, on average; 0 if the loss cannot be smoothed."""
        target = jax.tree.leaves(self.spec.data.y)[0]
        with np.errstate(all="ignore"):
            spread = np.std(target, dtype=float, where=np.isfinite(target))
            return float(smoothing_width(self.model, sample(self.spec.data), x, spread))

    def start(self, level: float | None = None) -> np.ndarray:
        return first_point(self.spec, self.model, self.traits.level if level is None else level)

    def leave(self, x: np.ndarray) -> np.ndarray:
        return leave(self.model, x)

    def restore(self, outcome: Outcome) -> Outcome:
        """The outcome in the user's coordinates."""
        if (path := outcome.path) is None:
            return outcome._replace(params=self.leave(outcome.params))
        if (restored := self.leave(path)) is not path:
            path[:] = restored
        return outcome._replace(params=path[-1].copy())


def _moments(block: Block) -> Sums:
    weights = block.weights[None]
    return Sums([block.design.weighted_sum(weights), block.design.weighted_squares(weights)], block.weights)
