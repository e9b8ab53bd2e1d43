"""A function minimised on mini-batches of the rows of its arguments."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Evaluation, Query, Traits
from jaxgd._core.result import Status, has_failed
from jaxgd._core.tiered import tiered
from jaxgd._fitting.first_order import with_batch_rate
from jaxgd._fitting.messages import explain_learning_rate
from jaxgd._objectives.flat import Flat
from jaxgd._objectives.function import FunctionObjective
from jaxgd._objectives.shuffle import Shuffle
from jaxgd._solvers.gradient_descent import GradientDescent
from jaxgd._solvers.loop import NEVER, run_steps
from jaxgd._solvers.optax_adapter import as_solver
from jaxgd._solvers.run import Run, Settings


@pytree
class _Batches(Evaluable):
    of_batch: FunctionObjective  # its arrays that have rows are placeholders
    by_row: dict[int, Array]  # those arrays whole, by their place
    shuffle: Shuffle
    first: Array | np.int32  # the number of the first batch
    compiled = True

    @property
    def traits(self) -> Traits:
        return self.of_batch.traits

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        chosen = self.shuffle.rows(self.first + query.number)
        function = self.of_batch.function
        arrays = [
            self.by_row[place][chosen] if place in self.by_row else each for place, each in enumerate(function.arrays)
        ]
        return replace(self.of_batch, function=replace(function, arrays=arrays)).evaluate(query, False)


def descend_in_batches(
    objective: FunctionObjective,
    traced_for: Callable[[list[Array]], Flat],
    start: np.ndarray,
    settings: Settings,
    batches: GradientDescent,
    first: int,
) -> Run:
    """Take exactly `max_steps` steps, from the batch numbered `first`.

    `traced_for` gives the function for other arrays. `batches` has the size and the seed, and is the default solver.
    """
    assert batches.batch_size is not None
    solver = as_solver(settings.solver or batches, objective.function.packing)
    if solver.rescalable and not isinstance(solver, GradientDescent):
        raise InputError("batch_size needs GradientDescent or an optax optimiser; a line search cannot compare batches")
    if settings.max_steps is None:
        raise InputError("mini-batches never settle at the minimum, so give max_steps too")
    arrays = objective.function.arrays
    n_rows = max((len(array) for array in arrays if array.ndim), default=0)
    if not n_rows:
        raise InputError("batch_size draws rows from the arrays in args, but there are none")
    shuffle = Shuffle.of(n_rows, batches.batch_size, batches.seed)
    by_row = {place: array for place, array in enumerate(arrays) if array.shape[:1] == (n_rows,)}
    examples = [
        array[shuffle.order[: shuffle.size]] if place in by_row else array for place, array in enumerate(arrays)
    ]
    of_batch = replace(objective, function=traced_for(examples))
    if isinstance(solver, GradientDescent):
        solver = with_batch_rate(replace(solver, batch_size=shuffle.size), of_batch, start)

    estimate = jax.device_put(_Batches(of_batch, by_row, shuffle, np.int32(first)))
    with ProgressBar(settings.progress, settings.max_steps) as bar:
        state = settings.first_state(solver, start)
        state, pieces = run_steps(solver, estimate, state, settings.max_steps, NEVER, bar, settings.monitor)
    x = np.asarray(state.params)
    records = np.concatenate(pieces)
    status = Status(int(state.status))
    if not has_failed(status):
        records[-1, 0] = _whole_value(objective, x)
        return Run(
            x, float(records[-1, 0]), Status.MAX_STEPS, records, solver.name, cause="Mini-batches are not judged."
        )
    failed = Run(x, float(records[-1, 0]), status, records, solver.name)
    return explain_learning_rate(
        failed, of_batch, solver, start, objective.function.packing.name, "rescale the parameters"
    )


@tiered
def _whole_value(objective: FunctionObjective, x: Array) -> Array:
    return objective.smooth_value(x) + objective.traits.penalty.value(x)
