"""Solving a request, and the solution as the `Model` that a user gets."""

from dataclasses import replace

import numpy as np

from jaxgd._api.request import Request
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import listed
from jaxgd._fitting.messages import describe, require_success
from jaxgd._fitting.planner import solve
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._inference.linear_data import LinearTrainingData
from jaxgd._io.types import MATRIX_NDIM
from jaxgd._objectives.pointwise import name_extras
from jaxgd._objectives.row_loss import outputs_are_alike
from jaxgd._solvers.run import Settings
from jaxgd.model import Model
from jaxgd.targets import Target

_MOST_OTHERS_NAMED = 3  # of the columns that a redundant one depends on


def parameters(request: Request, spec: Spec, target: Target, flat: Array) -> dict[str, PyTree]:
    """Return the fields of a `Model` that do not depend on how it was solved."""
    params = spec.natural(flat)
    own = params.copy()
    intercept, _, extras = spec.layout.split(own)
    return {
        "params": params,
        "coef": spec.user_coef(own),
        "intercept": intercept[0] if spec.loss.outputs is None else intercept,
        "extra": name_extras(spec.loss.extras, extras, lambda value: value),
        "classes": target.classes,
        "loss": request.loss.with_mean(spec.mean),
        "has_offset": spec.data.offset is not None,
        "shares_offset": _shares_offset(request, spec),
        "has_intercept": spec.layout.intercept,
        "encoding": request.encoding,
    }


def _shares_offset(request: Request, spec: Spec) -> bool:
    """Return whether one offset per row may serve all the outputs in a prediction."""
    return outputs_are_alike(request.loss, spec.loss.outputs) and np.ndim(spec.data.offset) < MATRIX_NDIM


def model_of(request: Request, spec: Spec, target: Target, solution: Solution) -> Model:
    """Return the solution as a user gets it."""
    run = solution.run
    remarks = [remark for remark in (str(request.dropped), notes(spec, solution)) if remark]
    training_data = LinearTrainingData(
        request.loss,
        run._replace(params=run.params.copy(), state=None, diagnostics=None),
        remarks,
        spec=replace(spec, init=None, copy=None),
        dependent=dict(solution.dependent),
        unbounded=list(solution.unbounded),
        encoding=request.encoding,
        checksum=spec.checksum,
        classes=target.classes,
        table=request.table,
        dropped=request.dropped.rows,
    )
    return Model(
        **parameters(request, spec, target, run.params),
        value=run.value,
        status=run.status,
        message=" ".join([describe(run), *remarks]),
        method=run.method,
        multipliers=run.multipliers,
        steps=len(run.records) - 1,
        history=run.history(spec.natural),
        unbounded=spec.layout.columns(list(solution.unbounded)),
        dependent=sorted(solution.dependent),
        training_data=training_data,
    )


def notes(spec: Spec, solution: Solution) -> str:
    """Return sentences on the columns that are redundant or unbounded; "" if none is."""
    found = []
    if solution.dependent:
        described = (_with_dependencies(spec, column, others) for column, others in solution.dependent.items())
        found.append(
            f"These columns are constant or depend on others: {listed(described)}. "
            "The fit is optimal, but other coefficients fit as well; drop them or add l2."
        )
    linear = [i for i in solution.unbounded if i < spec.layout.coef.stop]
    if linear:
        named = listed(map(spec.column, spec.layout.columns(linear))) or "the intercept"
        found.append(
            f"No finite value is best for {named}, because some rows can be predicted perfectly. "
            "The fit is the limit, and the other coefficients are right."
        )
    if extras := dict.fromkeys(map(spec.parameter, solution.unbounded[len(linear) :])):
        found.append(f"The best {listed(extras)} is at the end of its range; the fit is that limit.")
    return " ".join(found)


def _with_dependencies(spec: Spec, column: int, others: list[int]) -> str:
    """Return the name of a redundant column, with those that it depends on."""
    if not others:
        return spec.column(column)
    return f"{spec.column(column)} (on {listed(map(spec.column, others), _MOST_OTHERS_NAMED)})"


def solved(request: Request, spec: Spec, target: Target, settings: Settings) -> Model:
    """Return the model, with a warning of anything that was found; or raise."""
    problem = Problem.of(spec, request.options.standardize)
    spec = problem.spec
    solution = solve(problem, settings)
    model = model_of(request, spec, target, solution)
    require_success(model, settings)
    request.warn(notes(spec, solution) if model.converged else "")
    return model
