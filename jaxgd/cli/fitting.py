"""`jaxgd fit`: from a config to printed coefficients."""

import re
from importlib.resources import as_file, files
from typing import Any

import numpy as np

import jaxgd
from jaxgd import losses, targets
from jaxgd.cli.output import named, print_table
from jaxgd.cli.table import Table
from jaxgd.errors import InputError

_PASSED_ON = ("l1", "l2", "intercept", "standardize", "max_steps", "tol")


def run(config: dict[str, Any]) -> None:
    loss, solver = _loss(config.get("loss", "squared")), _solver(config.get("solver"))
    with as_file(files("jaxgd") / "data" / "boston.csv") as boston:
        table = Table(boston if config["data"] == "boston" else config["data"], config.get("decimal"))
    classifies = loss.target in (targets.two_classes, targets.many_classes)
    y = (table.labels if classifies else table.numbers)(config["target"])
    per_row: dict[str, Any] = {key: table.numbers(config[key]) for key in ("weights", "offset") if key in config}
    taken = [config[key] for key in ("target", *per_row)]
    names = [str(name) for name in config.get("features", [name for name in table.names if name not in taken])]
    if config["target"] in names:
        raise InputError(f"the target {config['target']!r} is also listed under features")
    X = named(np.array([table.numbers(name) for name in names]).reshape(len(names), len(y)).T, names)

    options = {key: config[key] for key in _PASSED_ON if key in config}
    model = jaxgd.fit(X, y, loss, solver=solver, **per_row, **options)
    rows = [("Intercept", model.intercept)] * config.get("intercept", True)
    rows += [*zip(names, model.coef, strict=True), *model.extra.items()]
    heads = ["coefficient"] if model.coef.ndim == 1 else [str(label) for label in model.classes]  # type: ignore
    print_table(["", *heads], [[name, *(f"{value + 0:.8g}" for value in np.ravel(values))] for name, values in rows])
    print(f"{len(y):,} rows; objective {model.value:.10g}. {model.message}")
    if model.classes is not None and model.coef.ndim == 1:
        print(f"Positive coefficients favour {model.classes.tolist()[1]!r}.")


def _loss(text: str) -> losses.Loss:
    """A name, or a name with its constant, as in "quantile(0.9)"."""
    name, constant = re.fullmatch(r"\s*(.*?)\s*(?:\((.*)\))?\s*", text, re.DOTALL).groups()  # type: ignore
    if name in losses.NAMED and constant is None:
        return losses.NAMED[name]
    try:
        make, value = losses.FACTORIES[name], float(constant)
    except (KeyError, TypeError, ValueError):
        choices = ", ".join([*losses.NAMED, *(f"{name}(NUMBER)" for name in losses.FACTORIES)])
        raise InputError(f"unknown loss {text!r}; choose from: {choices}") from None
    return make(value)


def _solver(settings: dict[str, Any] | None) -> Any:
    if settings is None:
        return None
    kinds = {"gradient_descent": jaxgd.GradientDescent, "newton": jaxgd.Newton, "lbfgs": jaxgd.LBFGS}
    return kinds[settings["name"]](**{key: value for key, value in settings.items() if key != "name"})
