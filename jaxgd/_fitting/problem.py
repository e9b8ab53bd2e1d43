"""A `Spec` with what is found out about it on the way to its solution."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._design.blocks import Block, Data, Rows, Sums
from jaxgd._design.matrix import dense_columns
from jaxgd._design.placement import arrange
from jaxgd._design.scaling import Scaling, power_of_two
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import XlaRows, compiled_rows
from jaxgd._fitting.coordinates import first_point, leave, linear_model
from jaxgd._fitting.pilot import LossProperties, loss_properties, sample, scaling_of, smoothing_width, sparse_scaling
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.evaluators import CompiledObjective, HostObjective
from jaxgd._objectives.linear import Curvature, LinearModel
from jaxgd._solvers.run import Outcome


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

    def keep(self, scaling: Any, held: Any) -> None:
        if held is not self._held:
            self._frame, self._held, self._left = scaling, held, self.LOANS

    def lend(self, scaling: Scaling) -> Curvature | None:
        self._left -= 1
        return self._held if scaling is self._frame and self._left >= 0 else None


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
    def properties(self) -> LossProperties:
        with np.errstate(all="ignore"):
            return loss_properties(self.sample, self.spec)

    @cached_property
    def model(self) -> LinearModel:
        spec = self.spec
        with np.errstate(all="ignore"):
            scaling = scaling_of(self.sample.X, spec.layout.intercept)
        if is_sparse(spec.data.X):
            scaling = sparse_scaling(scaling, spec.data.X, self.dense_columns)
        if self.shift_free and len(unseen := self.dense_columns[~self.sample.X.any(axis=0)]):
            # The gauge must be on the scale of each column, even one that the sample saw no entry of.
            inv_scale, deviation = scaling.inv_scale.copy(), np.nan_to_num(self.moments(scaling)[1][unseen], posinf=1)
            inv_scale[unseen] = 1 / power_of_two(np.where(deviation > 0, deviation, 1))
            scaling = scaling._replace(inv_scale=inv_scale)
        return self.model_in(scaling, spec)

    @property
    def shift_free(self) -> bool:
        return self.spec.layout.n_outputs > 1 and bool(self.properties.shift_free)

    def model_in(self, scaling: Scaling, spec: Spec) -> LinearModel:
        matter = spec.layout.n_outputs > 1 or (spec.l2 is not None and not spec.convex)
        return linear_model(spec, scaling, self.properties if matter else LossProperties())

    def changed(self, **parts: Any) -> "Problem":
        """On the same rows."""
        other = copy.copy(self)
        vars(other).update(rows=self.rows, **parts)
        return other

    def reframed(self, scaling: Scaling, spec: Spec | None = None) -> "Problem":
        spec = spec or self.spec
        return self.changed(spec=spec, model=self.model_in(scaling, spec))

    def started(self, init: np.ndarray | None) -> "Problem":
        return self.changed(spec=replace(self.spec, init=init), model=self.model)

    def objective(self, **changes: Any) -> HostObjective:
        """With these changes to the model."""
        return HostObjective(replace(self.model, **changes) if changes else self.model, self.rows)

    def in_a_loop(self, most_cells: int = 0, **changes: Any) -> HostObjective | CompiledObjective:
        """For a run of many steps. On small data, or dense data of `most_cells`, a compiled loop repays its cost."""
        model, X = replace(self.model, **changes), self.spec.data.X
        if self.rows.small or (self.spec.rows is None and not is_sparse(X) and X.size <= most_cells):
            return CompiledObjective(model, self._one_block)
        return HostObjective(model, self.rows)

    @cached_property
    def _one_block(self) -> XlaRows:
        return compiled_rows(self.spec.data, one_block=True)

    def with_model(self, **changes: Any) -> "Problem":
        return self.changed(model=replace(self.model, **changes))

    def moments(self, scaling: Scaling | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each column's weighted mean and standard deviation, over all the rows."""
        scaling = scaling or self.model.scaling
        if not self.spec.layout.intercept:
            scaling = scaling._replace(centre=np.zeros_like(scaling.centre))
            scaling.centre[self.dense_columns] = self.sample.X[0]
        (first, second), weight = self.rows.sum_blocks(Partial(_moments), scaling)
        with np.errstate(invalid="ignore"):
            mean = first[0] / weight
            deviation = np.sqrt(np.maximum(second[0] / weight - mean**2, 0))
        return scaling.centre + mean / scaling.inv_scale, deviation / scaling.inv_scale

    def deviations(self) -> np.ndarray:
        """What `standardize` multiplies each coefficient by, before penalising it."""
        deviation = self.moments()[1]
        return np.where(deviation > 0, deviation, 1)

    def with_spec(self, spec: Spec) -> "Problem":
        """With other penalties or another start, on the same rows."""
        return self.reframed(self.model.scaling, spec)

    def standardised(self) -> "Problem":
        """Centred and scaled by all the rows, which solvers that see no Hessian rely on."""
        mean, deviation = self.moments()
        if not self.spec.layout.intercept:
            mean, deviation = np.zeros_like(mean), np.hypot(mean, deviation)
        deviation = np.sqrt(deviation**2 + (0 if self.spec.l2 is None else self.spec.l2 / self.properties.curvature))
        inv_scale: np.ndarray = 1 / np.where(deviation > 0, deviation, 1)
        if self.spec.bounds is not None or self.spec.penalty is not None:
            inv_scale = 2.0 ** np.round(np.log2(inv_scale))  # or a bound would not map back exactly
        return self.reframed(Scaling(mean, inv_scale))

    def kink_width(self, x: np.ndarray) -> float:
        """How far a row is from its kink, on average; 0 if the loss cannot be smoothed."""
        target = jax.tree.leaves(self.spec.data.y)[0]
        with np.errstate(all="ignore"):
            spread = np.std(target, dtype=float, where=np.isfinite(target))
            return float(smoothing_width(self.model, sample(self.spec.data), x, spread))

    def start(self, level: float | None = None) -> np.ndarray:
        return first_point(self.spec, self.model, self.properties.level if level is None else level)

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
    return Sums([block.design.rmatvec(weights), block.design.gram_diagonal(weights)], block.weights)
