"""A `Spec`'s objective and start in the solver's coordinates, and the way back."""

import numpy as np

from jaxgd._core.backend import Array, Scalar, namespace
from jaxgd._design.scaling import Scaling
from jaxgd._fitting.pilot import LossProperties
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.linear import LinearModel, LinearTraits
from jaxgd._solvers.quadratic_program import nearest_feasible


def linear_model(spec: Spec, scaling: Scaling, properties: LossProperties, hessian_cost: float = 0.0) -> LinearModel:
    """Return the objective but for its data, as a function of the coefficients of the scaled columns."""
    layout = spec.layout
    penalties = spec.penalties
    ridge = (
        np.zeros(layout.n_params) if penalties.l2 is None else layout.per_column(penalties.l2 * scaling.inv_scale**2)
    )
    sum_to_zero = None
    if layout.n_outputs > 1 and layout.is_shared:
        # A ridge and a group lasso are least where the sum is zero anyway. Other penalties choose for themselves.
        columns = penalties.unbounded_columns(layout.n_features) & penalties.untouched_by_custom(layout.n_features)
        if penalties.l1 is not None and penalties.groups is None:
            columns = columns & (penalties.l1 == 0)
        strength = properties.is_shift_invariant * properties.curvature / layout.n_outputs
        sum_to_zero = namespace(columns).append(np.True_, columns) * strength
    strong_convexity = ridge * (properties.is_convex & penalties.is_convex)
    traits = LinearTraits(
        penalties.nonsmooth(layout, scaling.inv_scale), np.float64(hessian_cost), strong_convexity, layout
    )
    return LinearModel(spec.loss, scaling, traits, ridge, sum_to_zero, penalties.custom)


def first_point(spec: Spec, model: LinearModel, intercept: Scalar) -> Array:
    """Return where the solver starts. `intercept` is for the centred columns, and serves unless `init` has one."""
    layout = spec.layout
    if spec.init is None:
        coef = np.zeros((layout.n_features, layout.n_outputs))
        x = layout.join(np.zeros(layout.n_outputs) + intercept, coef, spec.extras)
    else:
        x = namespace(spec.init, intercept).nan_to_num(to_solver(model, spec.init), nan=intercept)
    penalty = model.traits.penalty
    within_bounds = penalty.project_on_domain(x)
    return within_bounds if penalty.polyhedron is None else nearest_feasible(np.asarray(within_bounds), penalty)


def to_solver(model: LinearModel, params: Array) -> Array:
    """Return the user's flat parameters as the solver's."""
    intercept, coef, extras = model.layout.split(params)
    return model.layout.join(*model.scaling.enter(intercept, coef), extras)


def to_user(model: LinearModel, x: np.ndarray) -> np.ndarray:
    """Return the solver's flat parameters as the user's. Leading axes are kept."""
    scaling = model.scaling
    if scaling.basis is None and not scaling.centre.any() and (scaling.inv_scale == 1).all():
        return x
    # A basis cancels heavily on the way out.
    intercept, coef, extras = model.layout.split(x if scaling.basis is None else x.astype(np.longdouble))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(model.layout.join(*scaling.restore(intercept, coef), extras), np.float64)
