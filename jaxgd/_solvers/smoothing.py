"""Newton's method for a loss with kinks: solve it smoothed, then narrow the smoothing."""

from typing import ClassVar, NamedTuple

import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array, cond, namespace
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status
from jaxgd._solvers.base import Solver, State, Task
from jaxgd._solvers.newton import Gauges, Memory, Newton
from jaxgd._solvers.subproblem import Region, propose

NARROWING = 0.3
STAGE_ACCURACY = 0.03  # the gap to reach at each width, as a share of what that width costs


class Stage(NamedTuple):
    newton: Memory
    room: Array
    bias: Array
    drift: Array


@pytree
class Smoothing(Solver):
    """Its optimality bounds the gap of the loss itself: that of the smoothed loss, plus the bias."""

    width: Array
    room: Array = np.float64(0)  # what an earlier, wider run has learnt of it
    uses_hessian: ClassVar[bool] = True
    runs_on_host: ClassVar[bool] = True
    chunk: ClassVar[int] = 32
    default_steps: ClassVar[int] = 10_000

    def init(self, params: Array) -> State:
        zero = params.dtype.type(0)
        stage = Stage(Newton().init(params).memory, zero + self.room, zero, np.zeros(params.shape, params.dtype))
        return State.first(params, stage, self.width)

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        xp = namespace(evaluation.gradient)
        stage, details, width = state.memory, evaluation.details, state.query.width
        inner = Newton().step(state._replace(memory=stage.newton), evaluation, task)
        gauges = inner.memory.gauges
        accepted = gauges.rejections == 0
        bias = xp.where(accepted, details.bias, stage.bias)
        drift = xp.where(accepted, details.drift, stage.drift)
        # The room is an estimate, and a penalty may allow the smoothed loss far more than the loss itself.
        caution = 200 if task.goal.penalty else 2
        # Narrow smoothing has vast curvature, which says nothing of the loss's scale; wide does.
        solved = (gauges.gap <= xp.maximum(STAGE_ACCURACY * bias, task.threshold * stage.room / (4 * caution))) | (
            (inner.status == Status.CONVERGED) | (inner.status == Status.STALLED)
        )
        room = xp.maximum(stage.room, xp.where(solved, gauges.room, 0))
        left = caution * (gauges.gap + bias)
        optimality = xp.where(left == 0, 0, left / xp.where(room > 0, room, gauges.room))
        finest = width * NARROWING < 16 * details.resolution
        result = inner._replace(optimality=optimality, memory=Stage(inner.memory, room, bias, drift))
        at_limit = finest & solved & (gauges.gap <= xp.maximum(bias, gauges.noise))
        result = result._replace(status=xp.where(at_limit, Status.CONVERGED, inner.status).astype(np.int32))

        def narrow() -> State:
            # The optimum moves in a straight line while the same rows sit on their kinks.
            memory = inner.memory
            gradient = memory.gradient + drift * width * (NARROWING - 1)
            ahead = propose(
                inner.params,
                gradient,
                memory.hessian,
                memory.metric,
                Region(memory.metric, gauges.radius),
                task.goal.penalty,
                gauges.noise,
            )
            restart = xp.array(Gauges(radius=gauges.radius, bent=gauges.bent), width.dtype)
            query = inner.query._replace(params=ahead.target, width=width * NARROWING)
            memory = Stage(memory._replace(packed=restart), room, bias, drift)
            return result._replace(query=query, status=np.int32(Status.RUNNING), memory=memory)

        proceed = solved & ~finest & (optimality > task.threshold) & (inner.status <= Status.STALLED)
        return cond(proceed, narrow, lambda: result)
