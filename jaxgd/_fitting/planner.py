"""The one place where a route is chosen.

`plan` lists the routes to try, in order. A route only proposes a point, or declines by returning
None. What is reported of that point is for `verdict` to say. The last route of a plan never declines.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import jax

from jaxgd._core import devices
from jaxgd._core.errors import InputError
from jaxgd._core.parallel import one_blas_thread
from jaxgd._design.placement import device_copy
from jaxgd._fitting import cost_model, lasso_path, single_kink
from jaxgd._fitting.cost_model import CHEAP_HESSIAN, DENSE_LIMIT, NEWTON_LIMIT
from jaxgd._fitting.damped_newton import by_damped_newton
from jaxgd._fitting.first_order import by_first_order, by_lbfgs
from jaxgd._fitting.linear_remedies import by_newton, by_newton_cg
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.row_space import in_row_space
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.working_sets import by_working_sets
from jaxgd._objectives.flat import Flat
from jaxgd._solvers.base import Solver
from jaxgd._solvers.cholesky import NUMPY_SIZE
from jaxgd._solvers.lbfgs import LBFGS
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings

type Route = Callable[[Problem, Settings], Solution | None]


def placed(spec: Spec, accelerator: jax.Device | None, n_fits: int = 1) -> Spec:
    """Return the problem as so many fits of it are quickest: with X on the accelerator, and its loss compiled, or not.

    This choice comes first.
    """
    spec = replace(spec, loss=replace(spec.loss, is_hot=cost_model.loss_is_hot(spec, n_fits)))
    if spec.rows is not None or spec.copy is not None:
        return spec
    return replace(spec, copy=device_copy(spec.data.X, accelerator, n_fits))


def device_for(function: Flat, n_starts: int = 1) -> jax.Device | None:
    """Return the device to minimise a user's function on; None to leave that to JAX.

    The function may need a GPU whatever its size, so a default device that the user has named is kept.
    """
    holders = {device for leaf in jax.tree.leaves(function) if devices.is_resident(leaf) for device in leaf.devices()}
    if len(holders) > 1 or not (holders or devices.on_accelerator()):
        return None
    is_large = function.cells() * n_starts >= cost_model.ACCELERATED_FUNCTION_CELLS
    if is_large or (jax.default_device.value is not None and devices.on_accelerator()):
        return next(iter(holders), devices.default())
    return devices.host()


def solve(problem: Problem, settings: Settings) -> Solution:
    """Return the solution of a linear model, by the quickest route that gives one."""
    keep_threads = cost_model.blas_threads_help(problem.spec)
    with nullcontext() if keep_threads else one_blas_thread(with_scipy=problem.spec.layout.n_params > NUMPY_SIZE):
        return _follow(plan, problem, settings)


def _follow(planner: Callable[[Problem, Settings], list[Route]], problem: Problem, settings: Settings) -> Solution:
    solutions = (route(problem, settings) for route in planner(problem, settings))
    return next(solution for solution in solutions if solution is not None)


def plan(problem: Problem, settings: Settings) -> list[Route]:
    """List the routes for any problem. A wide one is first reduced to one with fewer columns."""
    spec = problem.spec
    if spec.penalties.constraints is not None:
        _require_newton(spec, settings)
        return [trust_region]
    if settings.solver is not None and not isinstance(settings.solver, Newton):
        return [by_first_order]
    if spec.is_streamed:  # the reductions copy columns
        return _plan_all_columns(problem, settings)
    if spec.penalties.is_smooth:
        general = _plan_row_space(spec, settings) or _plan_all_columns(problem, settings)
        return [single_kink.by_interior_point, *general] if single_kink.applies(problem, settings) else general
    return _plan_working_sets(problem, settings) or _plan_all_columns(problem, settings)


def _require_newton(spec: Spec, settings: Settings) -> None:
    """Only Newton's subproblem heeds a polyhedron."""
    if settings.solver is not None and not isinstance(settings.solver, Newton):
        raise InputError("constraints and monotone need Newton's method, so leave solver=None")
    if spec.layout.n_params > DENSE_LIMIT:
        raise InputError(
            f"constraints and monotone take up to {DENSE_LIMIT:,} parameters, not {spec.layout.n_params:,}"
        )


def _plan_working_sets(problem: Problem, settings: Settings) -> list[Route]:
    """With kinks or bounds on many columns, most stay at zero, and only the others need fitting."""
    spec = problem.spec
    is_wide = spec.layout.n_features > spec.n_counted
    if spec.layout.n_params <= (CHEAP_HESSIAN if is_wide else 2 * CHEAP_HESSIAN):
        return []
    working_sets = partial(by_working_sets, solve=partial(_follow, _plan_all_columns))
    if is_wide and spec.init is None and lasso_path.applies(problem, settings):
        return [lasso_path.by_homotopy, working_sets]
    return [working_sets]


def _plan_row_space(spec: Spec, settings: Settings) -> list[Route]:
    """With more columns than rows, the solution lies in the span of the rows."""
    layout = spec.layout
    penalties = spec.penalties
    n_spanned = spec.n_counted * layout.n_outputs
    is_wide = layout.is_shared and spec.n_counted < layout.n_features
    if not is_wide or n_spanned > DENSE_LIMIT or penalties.custom is not None:
        return []
    if layout.n_params <= CHEAP_HESSIAN and penalties.l2 is not None:
        return []
    row_space = partial(in_row_space, solve=partial(_follow, _plan_newton))
    if n_spanned > 2 * CHEAP_HESSIAN and penalties.has_full_ridge and settings.are_defaults:
        return [partial(_try_lbfgs, steps=cost_model.row_space_in_gradients(spec, n_spanned)), row_space]
    return [row_space]


def _plan_all_columns(problem: Problem, settings: Settings) -> list[Route]:
    """Use Newton's method where a Hessian is affordable or needed, and a matrix-free method elsewhere."""
    spec = problem.spec
    n_params = spec.layout.n_params
    if n_params <= (DENSE_LIMIT if spec.penalties.is_smooth else cost_model.NONSMOOTH_NEWTON_LIMIT):
        return _plan_products_first(problem, settings) + _plan_newton(problem, settings)
    if problem.properties.is_piecewise_linear or settings.solver is not None:
        if n_params > NEWTON_LIMIT:
            raise InputError(
                f"{'A loss with a kink' if problem.properties.is_piecewise_linear else 'Newton()'} needs a Hessian, "
                f"which is limited to {NEWTON_LIMIT:,} parameters, not {n_params:,}. "
                "Use an l1 that leaves fewer, or a smooth loss and solver=None"
            )
        return [trust_region]
    is_working_set = not spec.penalties.is_smooth and n_params <= DENSE_LIMIT + spec.layout.n_outputs
    if is_working_set and settings.max_steps is None:
        return [_lbfgs_then_newton]
    return _plan_matrix_free(spec, settings)


def _plan_products_first(problem: Problem, settings: Settings) -> list[Route]:
    """Where a Hessian costs many products with it, let Newton-CG spend as much as forming a few would."""
    spec = problem.spec
    if not (settings.are_defaults and spec.penalties.is_smooth and spec.layout.n_params > cost_model.CHEAP_HESSIAN):
        return []
    products = cost_model.products_before_hessian(spec, problem.data.costs)
    is_smooth_fit = bool(products) and not problem.properties.is_piecewise_linear and problem.properties.is_convex
    return [partial(_try_newton_cg, most_products=products)] if is_smooth_fit else []


def _plan_matrix_free(spec: Spec, settings: Settings) -> list[Route]:
    """Use L-BFGS, whose steps are cheapest, unless only Newton's can show collinearity and separation."""
    if not (spec.penalties.is_smooth and spec.has_unshrunk_columns):
        return [by_lbfgs]
    if spec.layout.n_params <= NEWTON_LIMIT and settings.max_steps is None:
        return [partial(_try_newton_cg, most_products=cost_model.PRODUCTS_BEFORE_HESSIAN), trust_region]
    return [by_newton_cg]


def _plan_newton(problem: Problem, settings: Settings) -> list[Route]:
    spec = problem.spec
    penalties = spec.penalties
    is_unpenalised = not penalties.shrinks and penalties.bounds is None
    widest = max(len(block.columns) for block in spec.layout.blocks)
    is_singular = is_unpenalised and widest + spec.layout.intercept >= spec.n_samples
    if settings.are_defaults and not settings.progress and cost_model.is_small_fit(spec) and not is_singular:
        return [by_damped_newton, trust_region]
    return [trust_region]


def trust_region(problem: Problem, settings: Settings) -> Solution:
    """Take trust-region Newton steps, from the answer and the Hessian of a sample of the rows if that pays."""
    rows = problem.rows
    strides = [] if rows.small else cost_model.sample_strides(problem.spec, problem.data.costs, rows.blocks)
    return by_newton(problem, settings, strides)


def _try_newton_cg(problem: Problem, settings: Settings, most_products: int) -> Solution | None:
    solution = by_newton_cg(problem, settings, most_products)
    return solution if solution.run.converged else None


def _try_lbfgs(problem: Problem, settings: Settings, steps: int) -> Solution | None:
    solution = by_lbfgs(problem, replace(settings, max_steps=steps))
    return solution if solution.run.converged else None


def _lbfgs_then_newton(problem: Problem, settings: Settings) -> Solution:
    """Spend about as much on gradients first as Newton's factorisations would cost."""
    steps = problem.spec.layout.n_params // cost_model.PARAMS_PER_LBFGS_STEP
    solution = by_lbfgs(problem, replace(settings, max_steps=steps))
    return solution if solution.run.converged else trust_region(problem.started(solution.run.params), settings)


def default_solver(n_params: int, is_linear: bool) -> tuple[Solver, bool]:
    """Return the solver for a compiled loop, and whether its Hessians are affordable."""
    is_dense = n_params <= (DENSE_LIMIT if is_linear else cost_model.AUTODIFF_HESSIAN_LIMIT)
    return Newton() if is_dense else LBFGS(), is_dense
