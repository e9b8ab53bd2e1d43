"""Solving a request, and the solution as the `Model` that a user gets."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxgd._api.request import Request
from jaxgd._core.backend import Array
from jaxgd._core.errors import listed
from jaxgd._fitting.planner import solve_spec
from jaxgd._fitting.problem import Solution
from jaxgd._fitting.spec import Spec
from jaxgd._inference.linear_data import LinearTrainingData
from jaxgd._objectives.observations import outputs_are_alike
from jaxgd._objectives.pointwise import name_extras
from jaxgd._solvers.run import Settings, describe, require_success
from jaxgd.model import Model
from jaxgd.targets import Target


def parameters(request: Request, spec: Spec, target: Target, flat: Array) -> dict[str, Any]:
    params = spec.natural(flat)
    intercept, coef, extras = spec.layout.split(params.copy())
    scalar = spec.loss.outputs is None
    return {
        "params": params,
        "coef": coef[:, 0] if scalar else coef,
        "intercept": intercept[0] if scalar else intercept,
        "extra": name_extras(spec.loss.extras, extras, lambda value: value),
        "classes": target.classes,
        "loss": request.loss.with_mean(spec.mean),
        "has_offset": spec.data.offset is not None,
        "shares_offset": _shares_offset(request, spec),
        "has_intercept": spec.layout.intercept,
        "encoding": request.encoding,
    }


def _shares_offset(request: Request, spec: Spec) -> bool:
    return outputs_are_alike(request.loss, spec.loss.outputs) and np.ndim(spec.data.offset) < 2


def model_of(request: Request, spec: Spec, target: Target, solution: Solution) -> Model:
    outcome = solution.outcome
    remarks = [remark for remark in (str(request.dropped), notes(spec, solution)) if remark]
    training_data = LinearTrainingData(
        request.loss,
        outcome._replace(params=outcome.params.copy(), state=None),
        remarks,
        spec=spec if spec.init is None else replace(spec, init=None),
        dependent=solution.dependent,
        unbounded=solution.unbounded,
        encoding=request.encoding,
        checksum=spec.checksum,
        classes=target.classes,
        table=request.table,
        dropped=request.dropped.rows,
    )
    return Model(
        **parameters(request, spec, target, outcome.params),
        value=outcome.value,
        status=outcome.status,
        message=" ".join([describe(outcome), *remarks]),
        steps=len(outcome.records) - 1,
        history=outcome.history(spec.natural),
        unbounded=spec.layout.columns(solution.unbounded),
        dependent=sorted(solution.dependent),
        training_data=training_data,
    )


def notes(spec: Spec, solution: Solution) -> str:
    found = []
    if solution.dependent:
        described = (
            spec.column(column) + (f" (on {listed(map(spec.column, others), 3)})" if others else "")
            for column, others in solution.dependent.items()
        )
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


def solved(request: Request, spec: Spec, target: Target, settings: Settings) -> Model:
    spec, solution = solve_spec(spec, request.options.standardize, settings)
    model = model_of(request, spec, target, solution)
    require_success(model, settings)
    request.warn(notes(spec, solution) if model.converged else "")
    return model
