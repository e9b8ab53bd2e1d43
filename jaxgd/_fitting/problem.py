"""A `Spec` with what is found out about it on the way to its solution."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, Scalar
from jaxgd._core.errors import InputError
from jaxgd._design.blocks import Block, Data, Rows, Sums
from jaxgd._design.matrix import dense_columns
from jaxgd._design.placement import arrange
from jaxgd._design.scaling import Scaling, power_of_two
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import XlaRows, compiled_rows
from jaxgd._fitting import cost_model, pilot
from jaxgd._fitting.coordinates import first_point, linear_model, to_user
from jaxgd._fitting.pilot import LossProperties
from jaxgd._fitting.separation import LinearExaminer
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.evaluators import CompiledObjective, HostObjective
from jaxgd._objectives.linear import Curvature, Form, LinearModel
from jaxgd._solvers.run import Run

Dependent = Mapping[int, list[int]]  # from a redundant column to the others that determine it
INDEPENDENT: Dependent = MappingProxyType({})


class WarmHessian(NamedTuple):
    """One fit's Hessian, for the next few that start near it, as along a path."""

    curvature: Curvature
    uses: int  # by later fits, so far


class Solution(NamedTuple):
    """A run in the user's coordinates, and what was found of the columns."""

    run: Run
    dependent: Dependent = INDEPENDENT
    unbounded: list[int] | tuple[()] = ()  # flat parameters
    bandwidth: float = 0.0  # of the last smoothing
    warm_hessian: WarmHessian | None = None


@dataclass(frozen=True, eq=False)
class PreparedData:
    """What depends on the rows and the loss alone, and so serves any penalty and any start.

    Each part is worked out when first asked for, because the pilot sample takes longer than some fits.
    """

    spec: Spec

    @cached_property
    def rows(self) -> Rows:
        layout = self.spec.layout
        return self.spec.rows or arrange(self.spec.data, self.spec.copy, layout.n_outputs + layout.n_extras)

    @cached_property
    def one_block(self) -> XlaRows:
        return compiled_rows(self.spec.data, one_block=True)

    @cached_property
    def costs(self) -> cost_model.PassCosts:
        return cost_model.pass_costs(self.spec)

    @cached_property
    def dense_columns(self) -> np.ndarray:
        return dense_columns(self.spec.data.X)

    @cached_property
    def sample(self) -> Data:
        """The pilot sample, of the dense columns."""
        return pilot.sample(self.spec.data, self.dense_columns)

    @cached_property
    def properties(self) -> LossProperties:
        with np.errstate(all="ignore"):
            properties = pilot.loss_properties(self.sample, self.spec)
        if properties.is_shift_invariant and not self.spec.layout.is_shared:
            raise InputError(
                "this loss ignores a shift of all its outputs, so a formula for each does not determine them. "
                "Take one as the reference: leave it out of outputs, and use 0 for it in the loss"
            )
        return properties

    @property
    def is_shift_invariant(self) -> bool:
        return self.spec.layout.n_outputs > 1 and bool(self.properties.is_shift_invariant)

    @cached_property
    def scaling(self) -> Scaling:
        """The columns centred, and scaled so that a typical entry is about 1."""
        spec = self.spec
        with np.errstate(all="ignore"):
            scaling = pilot.scaling_of(self.sample.X, spec.layout.intercept)
        if is_sparse(spec.data.X):
            # Finding the entries' sizes takes several passes, and L-BFGS standardises the columns anyway.
            needs_sizes = spec.layout.n_features <= cost_model.NEWTON_LIMIT or spec.has_unshrunk_columns
            scaling = pilot.sparse_scaling(scaling, spec.data.X, self.dense_columns, needs_sizes)
        if self.is_shift_invariant and len(unseen := self.dense_columns[~self.sample.X.any(axis=0)]):
            # The penalty on sums over outputs must be on the scale of each column, even one that the sample missed.
            deviation = np.nan_to_num(self.moments(scaling)[1][unseen], posinf=1)
            inv_scale = np.array(scaling.inv_scale)
            inv_scale[unseen] = 1 / power_of_two(np.where(deviation > 0, deviation, 1))
            scaling = scaling._replace(inv_scale=inv_scale)
        return scaling

    def moments(self, scaling: Scaling | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's weighted mean and standard deviation, over all the rows."""
        scaling = scaling or self.scaling
        if not self.spec.layout.intercept:
            centre = np.zeros_like(scaling.centre)
            centre[self.dense_columns] = self.sample.X[0]
            scaling = scaling._replace(centre=centre)
        (first, second), weight = self.rows.sum_blocks(Partial(_moments), scaling)
        with np.errstate(invalid="ignore"):
            mean = first[0] / weight
            deviation = np.sqrt(np.maximum(second[0] / weight - mean**2, 0))
        return scaling.centre + mean / scaling.inv_scale, deviation / scaling.inv_scale

    def deviations(self) -> np.ndarray:
        """Return what `standardize` multiplies each coefficient by, before penalising it."""
        deviation = self.moments()[1]
        return np.where(deviation > 0, deviation, 1)


def _moments(block: Block) -> Sums:
    weights = block.weights[None]
    return Sums([block.design.rmatvec(weights), block.design.gram_diagonal(weights)], block.weights)


@dataclass(frozen=True, eq=False)
class Problem:
    """A linear model in the coordinates that a solver is to use. `dataclasses.replace` gives a variant."""

    spec: Spec
    data: PreparedData
    own_scaling: Scaling | None = None  # if not the data's
    sums_to_zero: bool = True  # among equal optima of a shift-invariant loss, take that one
    dependent: Dependent = field(default_factory=dict)
    holding_ridge: Scalar = 0.0  # per flat parameter; it keeps the dependent columns' coefficients at zero
    warm_hessian: WarmHessian | None = None

    @classmethod
    def of(cls, spec: Spec, standardize: bool = False) -> "Problem":
        """With `standardize`, its spec has the penalties as they are applied."""
        data = PreparedData(spec)
        if standardize and spec.penalties.shrinks:
            spec = replace(spec, penalties=spec.penalties.standardised(data.deviations()))
        return cls(spec, data)

    @property
    def rows(self) -> Rows:
        return self.data.rows

    @property
    def properties(self) -> LossProperties:
        return self.data.properties

    @property
    def scaling(self) -> Scaling:
        return self.own_scaling or self.data.scaling

    @cached_property
    def model(self) -> LinearModel:
        spec = self.spec
        needs_pilot = spec.layout.n_outputs > 1 or (spec.penalties.l2 is not None and not spec.convex)
        properties = self.properties if needs_pilot else LossProperties()
        model = linear_model(spec, self.scaling, properties, cost_model.hessian_cost(spec, self.data.costs))
        sum_to_zero = model.sum_to_zero if self.sums_to_zero else None
        return replace(model, ridge=model.ridge + self.holding_ridge, sum_to_zero=sum_to_zero)

    def objective(self, form: Form = Form.MATRIX, smoothing: bool = False) -> HostObjective:
        return HostObjective(replace(self.model, smoothing=True) if smoothing else self.model, self.rows, form=form)

    def looped_objective(self, most_cells: int = 0, smoothing: bool = False) -> HostObjective | CompiledObjective:
        """For a run of many steps. On small data, or dense data of `most_cells`, a compiled loop repays its cost."""
        X = self.spec.data.X
        objective = self.objective(smoothing=smoothing)
        is_plain = self.spec.rows is None and not self.spec.is_on_device and not is_sparse(X)
        may_compile = self.spec.penalties.constraints is None  # their subproblem is solved on the host
        if may_compile and (self.rows.small or (is_plain and X.size <= most_cells)):
            return CompiledObjective(objective.model, self.data.one_block)
        return objective

    def examiner(self) -> LinearExaminer:
        """Return the examiner that only reports doubts."""
        sizes = self.spec.layout.per_column(self.scaling.inv_scale / self.data.scaling.inv_scale, 1)
        watched = self.spec.parameters_without_kinks()
        return LinearExaminer(self.model, self.properties, watched, sizes, is_warm_start=self.spec.init is not None)

    def started(self, init: np.ndarray | None) -> "Problem":
        return replace(self, spec=replace(self.spec, init=init))

    def standardised(self) -> "Problem":
        """Return it centred and scaled by all the rows, which solvers that see no Hessian rely on."""
        penalties = self.spec.penalties
        mean, deviation = self.data.moments()
        if not self.spec.layout.intercept:
            deviation = np.hypot(mean, deviation)
            mean = np.zeros_like(mean)
        if penalties.l2 is not None:
            deviation = np.sqrt(deviation**2 + penalties.l2 / self.properties.curvature)
        inv_scale = 1 / np.where(deviation > 0, deviation, 1)
        if penalties.bounds is not None or penalties.custom is not None:
            inv_scale = np.exp2(np.round(np.log2(inv_scale)))  # or a bound or a kink would not map back exactly
        return replace(self, own_scaling=Scaling(mean, inv_scale), warm_hessian=None)

    def first_bandwidth(self, x: Array) -> float:
        """Return how far a row is from its kink, on average; 0 if the loss cannot be smoothed."""
        target = np.asarray(jax.tree.leaves(self.spec.data.y)[0])
        with np.errstate(all="ignore"):
            spread = np.std(target, dtype=float, where=np.isfinite(target))
            return float(pilot.sample_bandwidth(self.model, pilot.sample(self.spec.data), x, spread))

    def start(self, intercept: float | None = None) -> np.ndarray:
        level = self.properties.intercept if intercept is None else intercept
        return np.asarray(first_point(self.spec, self.model, level))

    def to_user(self, x: np.ndarray) -> np.ndarray:
        return to_user(self.model, x)

    def run_to_user(self, run: Run) -> Run:
        if run.path is None:
            return run._replace(params=self.to_user(run.params))
        path = self.to_user(run.path)
        return run._replace(params=path[-1].copy(), records=np.hstack([run.records[:, :2], path]))
