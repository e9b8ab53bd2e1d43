"""A `Spec`'s objective and start in the solver's coordinates, and the way back."""

import numpy as np

from jaxgd.arrays import is_traced
from jaxgd.design.frame import Frame
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.survey import Traits
from jaxgd.objective.linear import LinearGoal, LinearModel
from jaxgd.penalties import L1, Bounds, GroupLasso, OnCoefficients, Penalty, Term
from jaxgd.xp import Array, namespace


def linear_model(spec: Spec, frame: Frame, traits: Traits) -> LinearModel:
    layout = spec.layout
    ridge = np.zeros(layout.size) if spec.l2 is None else layout.per_column(spec.l2 * frame.unit**2)
    gauge = None
    if layout.outputs > 1:
        strength = traits.shift_free * traits.curvature / layout.outputs
        gauge = np.append(True, spec.smooth_columns(groups_too=True)) * strength
    cost = np.float64(spec.costs.hessian / (4 if spec.total else 1))  # reading is then most of a pass
    return LinearModel(
        spec.loss, frame, LinearGoal(_penalty(spec, frame.unit), cost, ridge * traits.convex, layout), ridge, gauge
    )


def _penalty(spec: Spec, unit: Array) -> Penalty:
    layout, terms = spec.layout, list[Term]()
    if spec.penalty is not None:
        terms.append(OnCoefficients(spec.penalty, unit.repeat(layout.outputs), layout.coef.start, spec.penalty_code))
    if spec.l1 is not None and spec.groups is None:
        terms.append(L1(layout.per_column(spec.l1 * unit)))
    if spec.bounds is not None:
        sides = (
            layout.join(np.full(layout.outputs, far), side / unit[:, None], np.full(layout.extras, far))
            for side, far in zip(spec.bounds, (-np.inf, np.inf), strict=True)
        )
        terms.append(Bounds(*sides))
    if spec.l1 is not None and spec.groups is not None:
        sizes = np.bincount(spec.groups, None if is_traced(spec.l1) else spec.l1 > 0)[spec.groups]
        terms.append(GroupLasso(layout.per_column(spec.l1 * unit * np.sqrt(sizes)), layout.per_column(spec.groups)))
    return Penalty(tuple(terms))


def first_point(spec: Spec, model: LinearModel, level: Array) -> Array:
    """Where the solver starts. Unless `init` gives it, the intercept puts a typical eta at `level`."""
    layout = spec.layout
    if spec.init is None:
        x = layout.join(np.zeros(layout.outputs) + level, np.zeros((layout.width, layout.outputs)), spec.extras)
    else:
        x = enter(model, spec.init)
        x = namespace(x, level).nan_to_num(x, nan=level)
    return model.goal.penalty.feasible(x)


def enter(model: LinearModel, params: Array) -> Array:
    """The user's flat parameters as the solver's."""
    intercept, coef, extras = model.layout.split(params)
    return model.layout.join(*model.frame.enter(intercept, coef), extras)


def leave(model: LinearModel, x: np.ndarray) -> np.ndarray:
    """The solver's flat parameters as the user's. Leading axes are kept."""
    layout, frame = model.layout, model.frame
    if frame.basis is None and not frame.centre.any() and (frame.unit == 1).all():
        return x
    # A basis cancels heavily on the way out.
    intercept, coef, extras = layout.split(x if frame.basis is None else x.astype(np.longdouble))
    with np.errstate(invalid="ignore", over="ignore"):
        return layout.join(*frame.restore(intercept, coef), extras).astype(np.float64, copy=False)
