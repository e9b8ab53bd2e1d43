"""A linear model joined to its data. These objectives differ only in how the blocks are summed."""

from dataclasses import dataclass, replace
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core import devices
from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, Scalar, to_host
from jaxgd._core.jit import jit
from jaxgd._core.protocols import Evaluable, Evaluation, Objective, Query
from jaxgd._design.blocks import Block, Data, Kernel, Rows, Sums
from jaxgd._design.device_rows import DeviceRows
from jaxgd._design.xla_rows import XlaRows
from jaxgd._objectives.linear import Curvature, EvaluationKernel, Form, LinearModel, LinearTraits
from jaxgd._objectives.shuffle import Shuffle


class LinearObjective(Objective, Protocol):
    """An objective that can also sum any other function of its rows."""

    @property
    def model(self) -> LinearModel: ...

    @property
    def form(self) -> Form: ...

    def sum_blocks(self, kernel: Kernel) -> Sums: ...


@pytree
class CompiledObjective(Objective):
    """It is evaluated inside the solver's compiled loop."""

    model: LinearModel
    rows: XlaRows | DeviceRows
    block: Block | None = None  # all the rows, scaled, if they are one block
    form: Form = static(default=Form.MATRIX)
    compiled = True

    @property
    def traits(self) -> LinearTraits:
        return self.model.traits

    @property
    def is_hot(self) -> bool:
        return bool(self.model.loss.is_hot)

    def hoisted(self) -> "CompiledObjective":
        if self.block is not None or not (isinstance(self.rows, XlaRows) and self.rows.single_block):
            return self
        return replace(self, block=self.rows.segments[0].block(0, self.model.scaling))

    def sum_blocks(self, kernel: Kernel) -> Sums:
        return self.rows.total(kernel, self.model.scaling) if self.block is None else kernel(self.block).reduced()

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        kernel = EvaluationKernel(self.model, query.params, query.bandwidth, self.form if hessian else Form.NONE)
        return self.model.evaluation(query.params, self.sum_blocks(kernel))[0]

    @jit
    def hvp(self, params: Array, direction: Array) -> Array:
        sums = self.sum_blocks(Partial(LinearModel.block_hvp, self.model, params, direction))
        return self.model.hvp(params, direction, sums)


@dataclass
class HostObjective(Objective):
    """It is evaluated from Python, a pass over the rows at a time.

    On large data it keeps its last Hessian, and computes another only on request. It belongs to one fit.
    """

    model: LinearModel
    rows: Rows
    stride: int = 1  # above 1, it is the objective of a sample of the blocks
    single_precision: bool = False  # its Hessians need only float32's accuracy
    lagged: Curvature | None = None
    form: Form = Form.MATRIX
    compiled = False
    _last: tuple[bytes, Evaluation] | None = None

    @property
    def traits(self) -> LinearTraits:
        return self.model.traits

    def sum_blocks(self, kernel: Kernel) -> Sums:
        return self.rows.sum_blocks(kernel, self.model.scaling, self.stride)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        is_cheap = self.rows.small or self.form is Form.DIAGONAL
        if not hessian or is_cheap or self.model.smoothing:
            return self._evaluate(query, self.form if hessian else Form.NONE)[0]
        return self._with_lagged_hessian(query)

    def _with_lagged_hessian(self, query: Query) -> Evaluation:
        is_fresh = self.lagged is None or bool(query.refresh)
        point = query.params.tobytes()
        if is_fresh or self._last is None or self._last[0] != point:
            evaluation, self.lagged = self._evaluate(query, Form.MATRIX if is_fresh else Form.NONE, self.lagged)
            assert self.lagged is not None
            self._last = (point, evaluation._replace(is_fresh=np.bool_(is_fresh), hessian_point=self.lagged.point))
        return self._last[1]

    def _evaluate(
        self, query: Query, form: Form, lagged: Curvature | None = None
    ) -> tuple[Evaluation, Curvature | None]:
        single_precision = self.single_precision and form is Form.MATRIX
        sums = self.sum_blocks(EvaluationKernel(self.model, query.params, query.bandwidth, form, single_precision))
        with np.errstate(all="ignore"):
            evaluation, curvature = self.model.evaluation(query.params, sums, lagged)
            if curvature is not None:
                evaluation = evaluation._replace(sample_fraction=curvature.weight / sums.by_row["weight"])
        return evaluation, curvature

    def hvp(self, params: Array, direction: Array) -> Array:
        sums = self.sum_blocks(Partial(LinearModel.block_hvp, self.model, params, direction))
        return self.model.hvp(params, direction, sums)


@pytree
class MiniBatches(Evaluable):
    """Each evaluation sees the next few rows."""

    model: LinearModel
    data: Data
    shuffle: Shuffle  # of the rows that count
    mean_weight: Scalar
    compiled = True

    @classmethod
    def of(cls, model: LinearModel, data: Data, size: int, seed: int) -> "MiniBatches":
        weights = to_host(data.weights)
        shuffle = Shuffle.of(len(data.X) if weights is None else np.flatnonzero(weights), size, seed)
        mean_weight = 1.0 if weights is None else weights[shuffle.order].mean()
        data, shuffle = devices.upload(
            (data, shuffle), data.X.device if devices.is_resident(data.X) else devices.host()
        )
        return cls(model, data, shuffle, mean_weight)

    @property
    def traits(self) -> LinearTraits:
        return self.model.traits

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        x = query.params
        chosen = self.shuffle.rows(query.number)
        X, y, weights, offset = jax.tree.map(lambda array: array[chosen].astype(x.dtype).T, self.data)
        block = Block(
            self.model.scaling.apply(X.T, 0), y, jnp.ones(len(chosen)) if weights is None else weights, offset
        )
        sums = self.model.block_sums(x, query.bandwidth, block, Form.NONE).reduced()
        # Dividing by the batch's own weight would bias the gradient.
        return self.model.evaluation(x, sums._replace(by_row=sums.by_row | {"weight": len(chosen) * self.mean_weight}))[
            0
        ]
