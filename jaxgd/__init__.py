"""jaxgd: write the loss once, and get the true optimum fast."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxgd.errors import ConvergenceError, FitWarning, InputError, JaxgdError, NoOptimumError
from jaxgd.forks import watch_for_forks

if TYPE_CHECKING:
    from jaxgd import datasets, losses, penalties
    from jaxgd.api.fit import fit, fit_batches, fit_formula
    from jaxgd.api.path import Path, fit_path
    from jaxgd.gradient_check import check_gradient
    from jaxgd.losses import Loss, positive
    from jaxgd.model import CurveFit, Model, load
    from jaxgd.nonlinear.api import fit_curve, minimize
    from jaxgd.result import Result, Status
    from jaxgd.solvers.gradient_descent import GradientDescent
    from jaxgd.solvers.lbfgs import LBFGS
    from jaxgd.solvers.newton import Newton
    from jaxgd.summary import Summary

watch_for_forks()

__version__ = "0.4.0"
__all__ = [
    "LBFGS",
    "ConvergenceError",
    "CurveFit",
    "FitWarning",
    "GradientDescent",
    "InputError",
    "JaxgdError",
    "Loss",
    "Model",
    "Newton",
    "NoOptimumError",
    "Path",
    "Result",
    "Status",
    "Summary",
    "check_gradient",
    "datasets",
    "fit",
    "fit_batches",
    "fit_curve",
    "fit_formula",
    "fit_path",
    "load",
    "losses",
    "minimize",
    "penalties",
    "positive",
]

# Imported on first use, so that `jaxgd --help` does not wait for JAX.
_SUBMODULES = ("datasets", "losses", "penalties", "plot", "sklearn")
_HOMES = {
    "fit": "api.fit",
    "fit_batches": "api.fit",
    "fit_formula": "api.fit",
    "fit_path": "api.path",
    "Path": "api.path",
    "Summary": "summary",
    "load": "model",
    "check_gradient": "gradient_check",
    "Loss": "losses",
    "positive": "losses",
    "minimize": "nonlinear.api",
    "fit_curve": "nonlinear.api",
    "CurveFit": "model",
    "Model": "model",
    "Result": "result",
    "Status": "result",
    "GradientDescent": "solvers.gradient_descent",
    "LBFGS": "solvers.lbfgs",
    "Newton": "solvers.newton",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxgd.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxgd' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxgd.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
