"""A linear model joined to its data. The objectives differ only in how blocks are summed."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.jit import jit
from jaxgd._core.protocols import Evaluation, Query
from jaxgd._design.blocks import Block, Data, Rows
from jaxgd._design.xla_rows import XlaRows
from jaxgd._objectives.linear import Curvature, Derivatives, LinearGoal, LinearModel


@pytree
class CompiledObjective:
    """Evaluated inside the solver's compiled loop."""

    model: LinearModel
    rows: XlaRows
    block: Block | None = None
    compiled = True

    @property
    def goal(self) -> LinearGoal:
        return self.model.goal

    def hoisted(self) -> "CompiledObjective":
        if self.block is not None or not self.rows.single_block:
            return self
        return replace(self, block=self.rows.segments[0].block(0, self.model.scaling))

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        kernel = Derivatives(self.model, query.params, query.width, hessian)
        sums = self.rows.total(kernel, self.model.scaling) if self.block is None else kernel(self.block).reduced()
        return self.model.finish(query.params, sums)[0]

    @jit
    def curve(self, params: Array, direction: Array) -> Array:
        kernel = Partial(LinearModel.block_curve, self.model, params, direction)
        return self.model.finish_curve(direction, self.rows.total(kernel, self.model.scaling))


@dataclass
class HostObjective:
    """Evaluated from Python, a sweep over the rows at a time, with a Hessian only on request."""

    model: LinearModel
    rows: Rows
    stride: int = 1  # above 1, the objective of a sample of the blocks
    single_precision: bool = False  # its Hessians need only float32's accuracy
    held: Curvature | None = None
    compiled = False
    _last: tuple[bytes, Evaluation] | None = None

    @property
    def goal(self) -> LinearGoal:
        return self.model.goal

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        always = self.model.smoothing or self.rows.small
        fresh = hessian and (always or self.held is None or bool(query.refresh))
        key = query.params.tobytes()
        if hessian and not fresh and self._last is not None and self._last[0] == key:
            return self._last[1]
        kernel = Derivatives(self.model, query.params, query.width, fresh, fresh and self.single_precision)
        sums = self.rows.sum_blocks(kernel, self.model.scaling, self.stride)
        with np.errstate(all="ignore"):
            evaluation, curvature = self.model.finish(query.params, sums, self.held if hessian and not fresh else None)
            if curvature is None or always:
                return evaluation
            coverage = curvature.weight / sums.by_row["weight"]
        self.held, self._last = curvature, (key, evaluation._replace(fresh=np.bool_(fresh), coverage=coverage))
        return self._last[1]

    def curve(self, params: Array, direction: Array) -> Array:
        kernel = Partial(LinearModel.block_curve, self.model, params, direction)
        return self.model.finish_curve(direction, self.rows.sum_blocks(kernel, self.model.scaling, self.stride))


@pytree
class MiniBatches:
    """Each evaluation sees the next few rows. An epoch visits every row once, in a new order."""

    model: LinearModel
    data: Data
    order: Array  # the rows that count, shuffled
    shuffles: Array  # per epoch, a and b with a coprime to the row count: position i takes a i + b
    mean_weight: Array
    size: int = static()
    compiled = True

    @classmethod
    def of(cls, model: LinearModel, data: Data, size: int, seed: int) -> "MiniBatches":
        random = np.random.default_rng(seed)
        order = random.permutation(len(data.X) if data.weights is None else np.flatnonzero(data.weights))
        shuffles = random.integers(1, len(order) + 1, (1024, 2))
        shuffles[np.gcd(shuffles[:, 0], len(order)) > 1, 0] = 1
        mean_weight = 1.0 if data.weights is None else data.weights[order].mean()
        data, order, shuffles = jax.device_put((data, order, shuffles))
        return cls(model, data, order, shuffles, mean_weight, min(size, len(order)))

    @property
    def goal(self) -> LinearGoal:
        return self.model.goal

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        x, count = query.params, len(self.order)
        epoch, position = jnp.divmod(query.count.astype(int) * self.size + jnp.arange(self.size), count)
        factor, shift = self.shuffles[epoch % len(self.shuffles)].T
        chosen = self.order[(factor * position + shift) % count]
        X, y, weights, offset = jax.tree.map(lambda array: array[chosen].astype(x.dtype).T, self.data)
        block = Block(self.model.scaling.apply(X.T, 0), y, jnp.ones(self.size) if weights is None else weights, offset)
        sums = self.model.block_sums(x, query.width, block, hessian).reduced()
        # Dividing by the batch's own weight would bias the gradient.
        return self.model.finish(x, sums._replace(by_row=sums.by_row | {"weight": self.size * self.mean_weight}))[0]
