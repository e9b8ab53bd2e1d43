"""A curve through very many points, a block at a time on all cores, from a sample's answer.

That is valid only if each prediction depends on its own x alone, which nothing promises. So the
answer stands only if the function, called on all the points at once, gives the same objective.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, PyTree, Scalar, to_host
from jaxgd._core.devices import on_accelerator
from jaxgd._core.jit import jit
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Evaluation, Query
from jaxgd._core.result import Status
from jaxgd._design.blocks import Block, Data, Sums
from jaxgd._design.scaling import Scaling
from jaxgd._design.xla_rows import XlaRows, compiled_rows
from jaxgd._fitting import cost_model
from jaxgd._fitting.plateau import FunctionExaminer
from jaxgd._fitting.supervisor import candidate_of
from jaxgd._fitting.verdict import judge
from jaxgd._objectives.curve import CurveObjective, CurveTraits
from jaxgd._objectives.flat import Flat
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Run, Settings, run_second_order

_MOST_STEPS = 100  # a fit that needs more needs the supervisor too
_SAMPLE_GAP = 1e-4  # the sample's own error is about as large
_SHORTEST_STRIDE = 3  # a larger sample saves less than its own steps cost
_SAME_VALUE = 100  # times its rounding, since the sums are taken in another order


@dataclass
class _BlockedCurve(Evaluable):
    of_block: CurveObjective  # its function is traced for one block, and its data is a placeholder
    rows: XlaRows
    stride: int = 1
    compiled = False

    @property
    def traits(self) -> CurveTraits:
        return self.of_block.traits

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        sums = self.rows.sum_blocks(Partial(_block_sums, self.of_block, query.params), Scaling.identity(1), self.stride)
        return to_host(_evaluation(self.of_block, query.params, sums))


def _block_sums(objective: CurveObjective, params: Array, block: Block) -> Sums:
    y, inputs = block.y
    function = replace(objective.function, arrays=[array.T for array in inputs])
    totals, by_row = replace(objective, function=function, y=y, weights=block.weights).sums(params, 0, hessian=True)
    return Sums(totals, by_row | {"weight": block.weights})


@jit
def _evaluation(objective: CurveObjective, params: Array, sums: Sums) -> Evaluation:
    return objective.evaluation(params, jax.tree.map(lambda total: total / sums.by_row["weight"], sums))


@jit
def _value(objective: CurveObjective, params: Array) -> Scalar:
    return objective.evaluate(Query.first(params), False).value


def suits_blocks(objective: CurveObjective, n_params: int, settings: Settings) -> bool:
    """Return whether this is least squares on a CPU, with so many points that blocks pay, and an x for each."""
    y = jax.tree.leaves(objective.y)[0]
    is_large = len(y) >= cost_model.BLOCKED_CURVE_POINTS and n_params <= cost_model.AUTODIFF_HESSIAN_LIMIT
    is_by_point = all(
        each.dtype == np.float64 and each.shape[:1] == (len(y),) and not each.shape[2:]
        for each in objective.function.arrays
    )
    is_plain = objective.squared and objective.whitening is None and objective.added.lagrangian is None
    return is_large and is_by_point and is_plain and settings.are_defaults and not on_accelerator()


def fit_in_blocks(
    objective: CurveObjective, fun: Callable[..., PyTree], x: PyTree, start: np.ndarray, settings: Settings
) -> Run | None:
    """Return the run; or None, if the function does not work by blocks or the verdict is not clean."""
    y = jax.tree.leaves(objective.y)[0]
    weights = objective.weights if np.ndim(objective.weights) else None
    rows = compiled_rows(Data(y[:, None], (objective.y, objective.function.arrays), weights))
    function = _for_one_block(objective.function, fun, start, x, rows.segments[0].size)
    if function is None:
        return None
    blocks = _BlockedCurve(replace(objective, function=function, y=None, weights=0.0), rows)

    with ProgressBar(settings.progress, _MOST_STEPS) as bar:

        def solve(evaluated: _BlockedCurve, first: np.ndarray, tol: float) -> Run | None:
            run = run_second_order(
                evaluated, Newton(), Newton().init(first), _MOST_STEPS, replace(settings, tol=tol), bar
            )
            verdict = judge(candidate_of(run), FunctionExaminer(objective, probes=False))
            return run._replace(status=Status(int(verdict.status))) if run.converged and verdict.is_clean else None

        stride = rows.blocks // cost_model.CURVE_SAMPLE_BLOCKS
        sampled = solve(replace(blocks, stride=stride), start, _SAMPLE_GAP) if stride >= _SHORTEST_STRIDE else None
        run = solve(blocks, start if sampled is None else sampled.params, settings.tol)
    if run is None or run.diagnostics is None:
        return None
    is_same = abs(np.asarray(_value(objective, run.params)) - run.value) <= _SAME_VALUE * run.diagnostics.rounding
    return run._replace(method="Levenberg-Marquardt in blocks") if is_same else None


def _for_one_block(whole: Flat, fun: Callable[..., PyTree], start: np.ndarray, x: PyTree, size: int) -> Flat | None:
    """Return `fun` traced for so many points. That takes a tenth of a fit, so the last such trace is kept."""
    kept = _kept_trace(whole.traced.program, whole.packing, size)
    if kept:
        return kept[0]
    try:
        function, _ = Flat.of("fun", fun, whole.packing.unpack(start), (jax.tree.map(lambda array: array[:size], x),))
    except Exception:  # it holds arrays of the full length, say
        return None
    if np.prod(function.traced.shape) != size or function.traced.program.result is not None:
        return None
    function = replace(function, arrays=[])
    if not function.traced.constants:  # which may change, while the code stays the same
        kept.append(function)
    return function


@lru_cache(maxsize=1)
def _kept_trace(*key: Hashable) -> list[Flat]:
    return []
