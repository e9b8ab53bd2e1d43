"""Subsampled Newton: a first answer and a Hessian for tall data, both from a sample of the blocks.

The sample only saves time. Newton goes on with the gradient of all the rows. With a convex loss every
row adds curvature, so H >= s H_s for the Hessian H_s of a fraction s of the rows. The gap that H_s predicts
can therefore be too small by 1 / s at most, and the test of convergence multiplies it by that.
If progress is slow, the Hessian of all the rows is taken.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.progress import QUIET
from jaxgd._core.protocols import Query, evaluate
from jaxgd._fitting import cost_model
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.evaluators import HostObjective
from jaxgd._objectives.linear import Curvature, Form, LinearModel
from jaxgd._solvers.base import Diagnostics
from jaxgd._solvers.curvature_check import newton_at
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Run, Settings, run_second_order

_LOOSE = Settings(None, None, tol=0.2, progress=False)  # the sample's own error dwarfs what is left
_FIRST_STEPS = 12
_FURTHER_STEPS = 6
_FURTHER_RUNS = 10
# A weak ridge keeps the sample's answer finite where it has no events for some level. A dense column's is
# this share of one row's curvature. Rare levels are what sparse columns are made of, so each gets a whole row's.
_DENSE_PRIOR = 1e-3
# Times that ridge: for a parameter's curvature, and for its pivot.
_CLEAR_OF_PRIOR = 20
_FAR_ABOVE_PRIOR = 1e5
# To trust; each is three digits or more above its rounding.
_LEAST_PIVOT = 1e-7
_LEAST_FLOAT32_PIVOT = 1e-4


class WarmStart(NamedTuple):
    """Where Newton's method starts."""

    objective: HostObjective  # of all the rows, with any Hessian that it may use at first
    x: Array
    is_subsampled: bool  # that is a sample's, of full rank. Columns that are independent there are so in all the rows


class _SampleFit(NamedTuple):
    x: Array
    value: float
    curvature: Curvature | None
    least_pivot: float  # relative to its parameter's curvature; negative if some parameter has none


def warm_start(problem: Problem, strides: list[int], form: Form) -> WarmStart:
    """Return a start from the samples of these strides, or the user's own with the last sample's Hessian."""
    objective = problem.objective(form)
    start = problem.start()
    is_given = problem.spec.init is not None
    if is_given and problem.warm_hessian and problem.warm_hessian.uses < cost_model.HESSIAN_REUSES:
        return WarmStart(replace(objective, lagged=problem.warm_hessian.curvature), start, False)
    if not strides:
        return WarmStart(objective, start, False)
    found = _fit_samples(problem, strides[-1:] if is_given else strides)
    sampled = replace(objective, lagged=found.curvature)
    if not is_given:
        # A wild row that the sample missed can make its answer far worse than no answer at all.
        value = sampled.evaluate(Query.first(found.x), hessian=True).value
        if not value <= found.value + abs(found.value) and not value <= evaluate(objective, start).value:
            return WarmStart(objective, start, False)
    return WarmStart(sampled, found.x, found.curvature is not None)


def _fit_samples(problem: Problem, strides: list[int]) -> _SampleFit:
    """Return the fit to the last sample, with no Hessian if that cannot be trusted."""
    single_precision = bool(problem.model.traits.hessian_cost > cost_model.FLOAT32_HESSIAN_COST)
    found = _SampleFit(problem.start(), np.nan, None, -1)
    for stride in strides:
        x = found.x
        if found.curvature is not None:  # a Hessian is worth far more when taken nearer the optimum
            larger = HostObjective(_for_a_sample(problem), problem.rows, stride, lagged=found.curvature)
            x = newton_at(larger, x, 0, refresh=False).query.params
        found = _fit_sample(problem, x, stride, single_precision)
        if single_precision and 0 <= found.least_pivot < _LEAST_FLOAT32_PIVOT:
            single_precision = False
            found = _fit_sample(problem, found.x, stride, single_precision)
        if found.least_pivot < _LEAST_PIVOT:
            found = found._replace(curvature=None)
    return found


def _for_a_sample(problem: Problem) -> LinearModel:
    """Return the model for a few evaluations, in blocks whose size no other has."""
    return replace(problem.model, loss=replace(problem.model.loss, is_hot=np.False_))


def _fit_sample(problem: Problem, x: Array, stride: int, single_precision: bool) -> _SampleFit:
    spec = problem.spec
    prior = np.full(spec.layout.n_features, problem.properties.curvature * stride / spec.n_samples)
    prior[problem.data.dense_columns] *= _DENSE_PRIOR
    prior = spec.layout.per_column(prior)
    model = replace(_for_a_sample(problem), ridge=problem.model.ridge + prior)
    sample = HostObjective(model, problem.rows, stride, single_precision)
    if spec.init is not None:
        run = run_second_order(sample, Newton(), Newton().init(x), 0, _LOOSE, QUIET)
    else:
        start = problem.start()
        run = _run_on(sample, x)
        if not np.array_equal(x, start) and not run.value <= evaluate(sample, start).value:
            return _fit_sample(problem, start, stride, single_precision)  # the smaller sample misled
        if not run.converged:
            return _SampleFit(start, run.value, None, 0 if single_precision else -1)
        x = run.params
    assert run.diagnostics is not None and sample.lagged is not None
    hessian = problem.model.with_penalty_hessian(sample.lagged.hessian, x)
    return _SampleFit(
        x, run.value, sample.lagged, _least_pivot(run.diagnostics, hessian, prior, spec.parameters_without_kinks())
    )


def _run_on(sample: HostObjective, x: Array) -> Run:
    run = run_second_order(sample, Newton(), Newton().init(x), _FIRST_STEPS, _LOOSE, QUIET)
    # The last step is taken unseen. A long one, as for a rare level, can land far from the sample's answer.
    for _ in range(_FURTHER_RUNS):
        assert run.state is not None and run.diagnostics is not None
        if not run.converged or np.abs(run.diagnostics.step).max() < 1:
            break
        run = run_second_order(sample, Newton(), run.state, int(run.state.query.number) + _FURTHER_STEPS, _LOOSE, QUIET)
    return run


def _least_pivot(found: Diagnostics, hessian_without_prior: Array, prior: Array, watched: Array) -> float:
    pivots, peak, prior = (np.asarray(each)[watched] for each in (found.pivots, found.peak, prior))
    if not (peak > _CLEAR_OF_PRIOR * prior).all():
        return -1
    if (pivots < _FAR_ABOVE_PRIOR * prior).any():  # the ridge may be all that holds these up
        scaled = hessian_without_prior[watched][:, watched] / np.sqrt(np.outer(peak, peak))
        return max(0, np.linalg.eigvalsh(scaled)[0])
    return float(np.min(pivots / peak, initial=1))
