"""A `Spec`'s objective and start in the solver's coordinates, and the way back."""

import numpy as np

from jaxgd._core.backend import Array, namespace
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import L1, Bounds, GroupLasso, OnCoefficients, Penalty, Term
from jaxgd._design.scaling import Scaling
from jaxgd._fitting.pilot import LossProperties
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.linear import LinearGoal, LinearModel


def linear_model(spec: Spec, scaling: Scaling, properties: LossProperties) -> LinearModel:
    layout = spec.layout
    ridge = np.zeros(layout.n_params) if spec.l2 is None else layout.per_column(spec.l2 * scaling.inv_scale**2)
    gauge = None
    if layout.n_outputs > 1:
        strength = properties.shift_free * properties.curvature / layout.n_outputs
        gauge = np.append(True, spec.smooth_columns(groups_too=True)) * strength
    cost = np.float64(spec.costs.hessian / (4 if spec.total else 1))  # reading is then most of a pass
    return LinearModel(
        spec.loss,
        scaling,
        LinearGoal(_penalty(spec, scaling.inv_scale), cost, ridge * properties.convex, layout),
        ridge,
        gauge,
    )


def _penalty(spec: Spec, inv_scale: Array) -> Penalty:
    layout, terms = spec.layout, list[Term]()
    if spec.penalty is not None:
        terms.append(
            OnCoefficients(spec.penalty, inv_scale.repeat(layout.n_outputs), layout.coef.start, spec.penalty_code)
        )
    if spec.l1 is not None and spec.groups is None:
        terms.append(L1(layout.per_column(spec.l1 * inv_scale)))
    if spec.bounds is not None:
        sides = (
            layout.join(np.full(layout.n_outputs, far), side / inv_scale[:, None], np.full(layout.n_extras, far))
            for side, far in zip(spec.bounds, (-np.inf, np.inf), strict=True)
        )
        terms.append(Bounds(*sides))
    if spec.l1 is not None and spec.groups is not None:
        sizes = np.bincount(spec.groups, None if is_traced(spec.l1) else spec.l1 > 0)[spec.groups]
        terms.append(
            GroupLasso(layout.per_column(spec.l1 * inv_scale * np.sqrt(sizes)), layout.per_column(spec.groups))
        )
    return Penalty(tuple(terms))


def first_point(spec: Spec, model: LinearModel, level: Array) -> Array:
    """Where the solver starts. Unless `init` gives it, the intercept puts a typical eta at `level`."""
    layout = spec.layout
    if spec.init is None:
        x = layout.join(
            np.zeros(layout.n_outputs) + level, np.zeros((layout.n_features, layout.n_outputs)), spec.extras
        )
    else:
        x = enter(model, spec.init)
        x = namespace(x, level).nan_to_num(x, nan=level)
    return model.goal.penalty.feasible(x)


def enter(model: LinearModel, params: Array) -> Array:
    """The user's flat parameters as the solver's."""
    intercept, coef, extras = model.layout.split(params)
    return model.layout.join(*model.scaling.enter(intercept, coef), extras)


def leave(model: LinearModel, x: np.ndarray) -> np.ndarray:
    """The solver's flat parameters as the user's. Leading axes are kept."""
    layout, scaling = model.layout, model.scaling
    if scaling.basis is None and not scaling.centre.any() and (scaling.inv_scale == 1).all():
        return x
    # A basis cancels heavily on the way out.
    intercept, coef, extras = layout.split(x if scaling.basis is None else x.astype(np.longdouble))
    with np.errstate(invalid="ignore", over="ignore"):
        return layout.join(*scaling.restore(intercept, coef), extras).astype(np.float64, copy=False)
