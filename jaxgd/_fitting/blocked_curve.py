"""A curve through very many points, a block at a time on all cores, from a sample's answer.

That is valid only if each prediction depends on its own x alone, which nothing promises. So the
answer stands only if the function, called on all the points at once, gives the same objective.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, to_host
from jaxgd._core.jit import jit
from jaxgd._core.parallel import on_accelerator
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluation, Query
from jaxgd._design.blocks import Block, Data, Sums
from jaxgd._design.scaling import Scaling
from jaxgd._design.xla_rows import XlaRows, compiled_rows
from jaxgd._fitting.nonlinear import FEW, values_at
from jaxgd._objectives.curve import CurveGoal, CurveObjective
from jaxgd._objectives.function import Flat
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Outcome, Settings, run_newton

MANY_POINTS = 60_000
SAMPLE_BLOCKS = 24


@dataclass
class _Swept:
    block_objective: CurveObjective  # its function is traced for one block, and its data is a placeholder
    rows: XlaRows
    stride: int = 1
    compiled = False

    @property
    def goal(self) -> CurveGoal:
        return self.block_objective.goal

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        sums = self.rows.sum_blocks(
            Partial(_block_sums, self.block_objective, query.params), Scaling.identity(1), self.stride
        )
        return to_host(_finish(self.block_objective, query.params, sums))


def _block_sums(objective: CurveObjective, params: Array, block: Block) -> Sums:
    y, inputs = block.y
    function = replace(objective.function, arrays=[array.T for array in inputs])
    totals, by_row = replace(objective, function=function, y=y, weights=block.weights).sums(params, 0, hessian=True)
    return Sums(totals, by_row | {"weight": block.weights})


@jit
def _finish(objective: CurveObjective, params: Array, sums: Sums) -> Evaluation:
    return objective.finish(params, jax.tree.map(lambda total: total / sums.by_row["weight"], sums))


def fit_in_blocks(
    objective: CurveObjective, fun: Callable[..., Any], x: Any, start: np.ndarray, settings: Settings
) -> Outcome | None:
    """None if this route does not apply, or does not end at a plain minimum."""
    inputs, first = objective.function.arrays, jax.tree.leaves(objective.y)[0]
    count = len(first)
    by_point = all(each.dtype == np.float64 and each.shape[:1] == (count,) and each.ndim <= 2 for each in inputs)
    defaults = settings.solver is None and settings.max_steps is None
    if (
        count < MANY_POINTS
        or len(start) > FEW
        or not (by_point and defaults and objective.squared)
        or on_accelerator(first)
    ):
        return None
    weights = objective.weights if np.ndim(objective.weights) else None
    rows = compiled_rows(Data(first[:, None], (objective.y, inputs), weights))
    size = rows.segments[0].size
    try:
        params = objective.function.packing.unpack(start)
        function, _ = Flat.of("fun", fun, params, (jax.tree.map(lambda array: array[:size], x),))
    except Exception:  # it holds arrays of the full length, say
        return None
    if np.prod(function.traced.shape) != size:
        return None
    blocks = replace(objective, function=replace(function, arrays=[]), y=None, weights=None)

    with ProgressBar(settings.progress, 100) as bar:
        if (stride := rows.blocks // SAMPLE_BLOCKS) > 2:
            single_precision = replace(settings, tol=1e-4)
            found = run_newton(_Swept(blocks, rows, stride), Newton(), Newton().init(start), 100, single_precision, bar)
            start = found.params if found.converged and _is_plain(found) else start
        found = run_newton(_Swept(blocks, rows), Newton(), Newton().init(start), 100, settings, bar)
    if not (found.converged and _is_plain(found)):
        return None
    noise = found.state.memory.gauges.noise
    return found if abs(np.asarray(values_at(objective, found.params[None]))[0] - found.value) <= 100 * noise else None


def _is_plain(outcome: Outcome) -> bool:
    """Whether every parameter kept an effect of its own."""
    return bool(outcome.state.memory.owns(1e-9).all())
