"""jaxgd: write the loss once, and get the true optimum fast."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxgd._core.errors import ConvergenceError, FitWarning, InputError, JaxgdError, NoOptimumError
from jaxgd._core.forks import watch_for_forks

if TYPE_CHECKING:
    from jaxgd import datasets, losses, penalties
    from jaxgd._api.curve import fit_curve
    from jaxgd._api.fit import fit, fit_batches, fit_formula
    from jaxgd._api.gradient_check import check_gradient
    from jaxgd._api.many_curves import CurveFits, fit_curves
    from jaxgd._api.minimize import minimize
    from jaxgd._api.path import Path, fit_path
    from jaxgd._core.arrays import pytree
    from jaxgd._core.result import Result, Status
    from jaxgd._core.summary import Summary
    from jaxgd._design.matrix import DesignMatrix
    from jaxgd._solvers.base import Solver, SolverState
    from jaxgd._solvers.gradient_descent import GradientDescent
    from jaxgd._solvers.lbfgs import LBFGS
    from jaxgd._solvers.newton import Newton
    from jaxgd.losses import Loss, positive
    from jaxgd.model import CurveFit, Minimization, Model, load
    from jaxgd.penalties import Penalty

watch_for_forks()

__version__ = "0.4.0"
__all__ = [
    "LBFGS",
    "ConvergenceError",
    "CurveFit",
    "CurveFits",
    "DesignMatrix",
    "FitWarning",
    "GradientDescent",
    "InputError",
    "JaxgdError",
    "Loss",
    "Minimization",
    "Model",
    "Newton",
    "NoOptimumError",
    "Path",
    "Penalty",
    "Result",
    "Solver",
    "SolverState",
    "Status",
    "Summary",
    "check_gradient",
    "datasets",
    "fit",
    "fit_batches",
    "fit_curve",
    "fit_curves",
    "fit_formula",
    "fit_path",
    "load",
    "losses",
    "minimize",
    "penalties",
    "positive",
    "pytree",
]

# Imported on first use, so that `jaxgd --help` does not wait for JAX.
_SUBMODULES = ("datasets", "losses", "penalties", "plot", "sklearn", "targets")
_HOMES = {
    "fit": "_api.fit",
    "fit_batches": "_api.fit",
    "fit_formula": "_api.fit",
    "fit_path": "_api.path",
    "Path": "_api.path",
    "Summary": "_core.summary",
    "load": "model",
    "check_gradient": "_api.gradient_check",
    "Penalty": "penalties",
    "DesignMatrix": "_design.matrix",
    "Solver": "_solvers.base",
    "SolverState": "_solvers.base",
    "pytree": "_core.arrays",
    "Loss": "losses",
    "positive": "losses",
    "minimize": "_api.minimize",
    "fit_curve": "_api.curve",
    "fit_curves": "_api.many_curves",
    "CurveFits": "_api.many_curves",
    "CurveFit": "model",
    "Minimization": "model",
    "Model": "model",
    "Result": "_core.result",
    "Status": "_core.result",
    "GradientDescent": "_solvers.gradient_descent",
    "LBFGS": "_solvers.lbfgs",
    "Newton": "_solvers.newton",
}


def __getattr__(name: str) -> Any:  # noqa: ANN401 (a module, a class or a function)
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxgd.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxgd' has no attribute {name!r}")
    home = importlib.import_module(f"jaxgd.{_HOMES[name]}")
    value = getattr(home, name)
    globals()[name] = value  # so that later uses do not come here
    return value


def __dir__() -> list[str]:
    return __all__
