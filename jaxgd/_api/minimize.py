"""The public `minimize`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import jax
import numpy as np

from jaxgd._api.nonlinear import read_starts, running_on, solved, whole_params
from jaxgd._core import devices, tolerances
from jaxgd._core.backend import Array, PyTree, to_host
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision, standard_promotion
from jaxgd._core.partition import Partition
from jaxgd._core.result import Result, Status
from jaxgd._core.tiered import tiered
from jaxgd._fitting.descent import descend
from jaxgd._fitting.messages import INSIDE_TRANSFORMATION, require_success, result_of
from jaxgd._fitting.mini_batches import descend_in_batches
from jaxgd._fitting.nonlinear_inputs import Restrictions
from jaxgd._fitting.planner import device_for
from jaxgd._fitting.traced import minimize_traced
from jaxgd._fitting.validation import GivenPenalty
from jaxgd._inference.function_data import FunctionData
from jaxgd._objectives.flat import Flat, with_arrays
from jaxgd._objectives.function import FunctionObjective, FunctionTraits
from jaxgd._solvers.base import Solver
from jaxgd._solvers.gradient_descent import GradientDescent, batch_size_of
from jaxgd._solvers.monitor import Monitor, StopRun
from jaxgd._solvers.optax_adapter import Optimiser, is_optax
from jaxgd._solvers.run import Run, Settings
from jaxgd.model import LOST, Minimization, Resumption, constant

_SAME_VALUE = 1e-12  # relatively, for a function to count as the one that an earlier run was on


def minimize(
    fun: Callable[..., PyTree],
    init: PyTree,
    *,
    args: tuple = (),
    has_aux: bool = False,
    bounds: PyTree = None,
    fixed: PyTree = None,
    constraints: object | Sequence = None,
    l1: PyTree = None,
    penalty: GivenPenalty = None,
    starts: PyTree = None,
    batch_size: int | None = None,
    seed: int | None = None,
    callback: Callable[[Minimization], object] | None = None,
    solver: Solver | Optimiser | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Minimization:
    """Minimise `fun(params, *args)` from `init`, which may be any pytree, or an earlier result to go on from.

    Args:
        init: an earlier result brings its solver, bounds, constraints, penalties and batches, unless others are given.
        has_aux: `fun` returns `(value, aux)`, and the result has `aux` at its parameters.
        bounds: `(lower, upper)`; each None, a number, or shaped like `init`.
        fixed: names, or a mask shaped like `init`. These parameters keep their starting values.
        constraints: SciPy's `LinearConstraint`, of the flattened parameters; its `NonlinearConstraint`, with a JAX
            function of `params`; or a list of them.
        l1: adds l1 * |params|_1. It is a number, or shaped like `init`.
        penalty: adds any other, as a function of `params` or a `jaxgd.Penalty`.
        starts: how many starting points to try (placed by `seed`), or a list of them.
        batch_size: take each gradient from so many rows of the arrays in `args`, shuffled by `seed`.
        callback: it is given the result so far, every few steps. Returning True stops the run.
        solver, max_steps, tol, progress: as for `fit`.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda p: (p["a"] - 1) ** 2 + (p["b"] - p["a"]) ** 2, {"a": 0.0, "b": 5.0})
    >>> round(float(run.params["b"]), 9), run.converged
    (1.0, True)
    """
    earlier = init.resumption if isinstance(init, Minimization) else Resumption()
    given = Restrictions(bounds, fixed, constraints, l1, penalty)._asdict() | {"batch_size": batch_size, "seed": seed}
    earlier = _with_options(earlier, solver, given)
    settings = Settings.of(earlier.solver, max_steps, tol, progress, tolerances.FUNCTION_GAP)
    restrictions = Restrictions(*map(earlier.options.get, Restrictions._fields))
    seed = earlier.options.get("seed", 0)
    batches = _read_batches(settings.solver, earlier.options.get("batch_size"), seed)
    is_training = batches is not None or is_optax(settings.solver)
    partition, params = Partition.of(init.params if isinstance(init, Result) else init, is_training)
    call = _Call(fun, args if isinstance(args, tuple) else (args,), has_aux, partition, params)
    outside_only = {"starts": starts, "batch_size": batches, "callback": callback}
    if inside_transformation():
        _refuse(outside_only | {"constraints": restrictions.constraints or None}, "inside a JAX transformation")
        with standard_promotion():
            return _inside(call, restrictions, settings)
    if starts is not None:
        _refuse({"batch_size": batches, "callback": callback}, "with starts")
    if batches is not None:
        _refuse({"constraints": restrictions.constraints or None}, "with batch_size")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of the result so far, not {type(callback).__name__}")

    training = _Training(earlier, batches, callback, jax.enable_x64.value)
    with double_precision():
        function, start = call.traced()
        device = device_for(function)
        many_starts = read_starts(function, partition, starts, seed)
        with running_on(device):
            placed = function if device is None else devices.upload(function, device)
            objective, start = _objective(placed, start, partition, restrictions)
            start = np.asarray(start)
            if starts is not None:
                best, run = solved(objective, partition, start, many_starts, settings)
                result = call.finished(objective, best, run, earlier._replace(state=None))
            else:
                result = _from_one_start(call, objective, start, settings, training)
    require_success(result, settings)
    return replace(result, find_aux=jax.tree_util.Partial(constant, result.aux))


def _with_options(earlier: Resumption, solver: PyTree, given: dict[str, PyTree]) -> Resumption:
    """Return what an earlier run had, with what is given now in its place. A line search takes no batches."""
    searches = isinstance(solver, Solver) and not isinstance(solver, GradientDescent)
    options = {name: value for name, value in earlier.options.items() if not (searches and name == "batch_size")}
    options |= {name: value for name, value in given.items() if value is not None}
    solver = earlier.solver if solver is None else solver
    for name, value in (*options.items(), ("solver", solver)):
        if value is LOST:
            raise InputError(
                f"pickling has left out the earlier result's {name}; give that again, or start from its params"
            )
    return earlier._replace(solver=solver, options=options)


def _value_alone(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    found = fun(*args)
    match found:
        case tuple([value, _]) | list([value, _]):
            return value
    raise InputError(f"with has_aux, fun must return a pair (value, aux), not {type(found).__name__}")


@dataclass(frozen=True)
class _Call:
    """The user's function, with what it is called on."""

    fun: Callable[..., PyTree]
    args: tuple
    has_aux: bool
    partition: Partition
    params: PyTree

    def traced(self, arrays: list[Array] | None = None) -> tuple[Flat, Array]:
        """Return the function of the flat parameters, and the start. `arrays` replace those of `args`."""
        fun = partial(_value_alone, self.fun) if self.has_aux and callable(self.fun) else self.fun
        args = self.args if arrays is None else with_arrays(self.args, arrays)
        is_narrow = bool(self.partition.types)
        function, start = Flat.of("fun", self.partition.of_parameters(fun), self.params, args, is_narrow)
        function.require_scalar()
        return function, start

    def finished(self, objective: FunctionObjective, result: Result, run: Run, resumption: Resumption) -> Minimization:
        """Return the result with all that `minimize` adds to one."""

        def find_aux() -> PyTree:
            with jax.enable_x64(not objective.function.traced.program.is_narrow):
                return to_host(self.fun(jax.tree.map(_as_jax, result.params), *self.args)[1]) if self.has_aux else None

        data = FunctionData(objective, run._replace(records=run.records[:0], state=None))
        return Minimization(**vars(result), training_data=data, find_aux=cache(find_aux), resumption=resumption)


def _as_jax(leaf: PyTree) -> PyTree:
    return jax.numpy.asarray(leaf[...]) if isinstance(leaf, np.ndarray | np.generic) else leaf


@dataclass(frozen=True)
class _Training:
    earlier: Resumption
    batches: GradientDescent | None  # for its size and seed
    callback: Callable[[Minimization], object] | None
    has_x64: bool  # the caller's setting, which the callback runs under


def _read_batches(solver: object, batch_size: int | None, seed: int) -> GradientDescent | None:
    if batch_size is not None:
        return GradientDescent(batch_size=batch_size, seed=seed)
    return solver if isinstance(solver, GradientDescent) and batch_size_of(solver) else None


def _refuse(options: dict[str, object], where: str) -> None:
    for name, value in options.items():
        if value is not None:
            advice = "; vmap over init instead" if name == "starts" else ""
            raise InputError(f"{name} does not work {where}{advice}")


def _objective(
    function: Flat, start: Array, partition: Partition, restrictions: Restrictions
) -> tuple[FunctionObjective, Array]:
    """Return the objective, and the start moved within the bounds."""
    penalty, added, _ = restrictions.read(function.packing, partition, start)
    start = penalty.project_on_domain(start)
    return FunctionObjective(function, FunctionTraits(penalty, start, _value(function, start)), added), start


@tiered
def _value(function: Flat, params: Array) -> Array:
    return function(params).reshape(())


def _inside(call: _Call, restrictions: Restrictions, settings: Settings) -> Minimization:
    objective, start = _objective(*call.traced(), call.partition, restrictions)
    run = minimize_traced(objective, start, settings)
    params = whole_params(objective.function.packing, call.partition, run.params)
    fields = {name: getattr(run, name) for name in ("value", "status", "steps", "method")}
    find_aux = jax.tree_util.Partial(constant, call.fun(params, *call.args)[1] if call.has_aux else None)
    return Minimization(params, message=INSIDE_TRANSFORMATION, history=None, find_aux=find_aux, **fields)


def _from_one_start(
    call: _Call, objective: FunctionObjective, start: np.ndarray, settings: Settings, training: _Training
) -> Minimization:
    earlier = training.earlier
    monitor = Monitor(earlier=earlier.state if _may_resume(earlier, objective, settings) else None)
    unpack = partial(whole_params, objective.function.packing, call.partition)

    def finished(run: Run) -> Minimization:
        state = to_host(monitor.state_at(run.params))
        steps = earlier.steps + len(run.records) - 1
        resumption = earlier._replace(state=state, steps=steps, value=run.value)
        return call.finished(objective, result_of(run, unpack), run, resumption)

    def so_far(status: Status) -> Minimization:
        assert monitor.latest is not None
        records = np.concatenate(monitor.records)
        return finished(Run(np.asarray(monitor.latest.params), float(records[-1, 0]), status, records, monitor.method))

    def call_back() -> object:
        assert training.callback is not None
        result = so_far(Status.RUNNING)
        with jax.enable_x64(training.has_x64):
            return training.callback(result)

    monitor.callback = None if training.callback is None else call_back
    monitored = replace(settings, monitor=monitor)
    try:
        if training.batches is None:
            return finished(descend(objective, start, monitored))
        return finished(
            descend_in_batches(
                objective, lambda arrays: call.traced(arrays)[0], start, monitored, training.batches, earlier.steps
            )
        )
    except StopRun:
        return so_far(Status.STOPPED)


def _may_resume(earlier: Resumption, objective: FunctionObjective, settings: Settings) -> bool:
    """A line search remembers values of the function, so its state serves only while that is the same."""
    solver = settings.solver
    if earlier.state is None or not (solver is None or (isinstance(solver, Solver) and solver.rescalable)):
        return True
    return math.isclose(objective.traits.start_value, earlier.value, rel_tol=_SAME_VALUE)
