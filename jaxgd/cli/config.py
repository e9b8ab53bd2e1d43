"""The config file of `jaxgd fit`."""

import tomllib
from pathlib import Path
from typing import Any

from jaxgd._core.errors import InputError, suggestion

_NUMBER = (int, float)
_KINDS = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    _NUMBER: "a number",
    list: "a list",
    dict: "a table",
}
KEYS: dict[str, Any] = {
    "data": str,
    "target": str,
    "formula": str,
    "features": list,
    "drop": list,
    "categorical": list,
    "weights": str,
    "offset": str,
    "missing": str,
    "encoding": str,
    "decimal": str,
    "thousands": str,
    "na": list,
    "loss": str,
    "l1": _NUMBER,
    "l2": _NUMBER,
    "intercept": bool,
    "standardize": bool,
    "max_steps": int,
    "tol": _NUMBER,
    "solver": dict,
    "cv": int,
    "cov": str,
    "clusters": str,
    "checkpoint": str,
    "out": str,
    "json": bool,
}
SOLVER_KEYS: dict[str, dict[str, Any]] = {
    "gradient_descent": {"learning_rate": _NUMBER, "momentum": _NUMBER, "batch_size": int, "seed": int},
    "newton": {},
    "lbfgs": {"pairs": int},
}


def read_config(path: Path) -> dict[str, Any]:
    """The checked settings, with each path taken from the config's own folder."""
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}") from None
    _check(config, KEYS, str(path))
    if "data" not in config:
        raise InputError(f"{path} lacks the key 'data'")
    if "solver" in config:
        name = config["solver"].get("name")
        if not isinstance(name, str) or name not in SOLVER_KEYS:
            raise InputError(f"[solver] in {path} needs a name, one of: {', '.join(SOLVER_KEYS)}")
        _check(config["solver"], {"name": str} | SOLVER_KEYS[name], f"[solver] of {path}")
    for key in config.keys() & {"features", "drop", "categorical", "na"}:
        config[key] = list(map(str, config[key]))
    for key in config.keys() & {"data", "out", "checkpoint", "loss"}:
        if config[key] != "boston" and (key != "loss" or ".py:" in config[key]):
            config[key] = str(path.parent / Path(config[key]).expanduser())
    return config | {"data": [config["data"]]}


def _check(table: dict[str, Any], allowed: dict[str, Any], where: str) -> None:
    for key, value in table.items():
        if key not in allowed:
            raise InputError(f"unknown key {key!r} in {where}; {suggestion(key, list(allowed))}")
        if not isinstance(value, allowed[key]) or (isinstance(value, bool) and allowed[key] is not bool):
            raise InputError(f"{key} in {where} must be {_KINDS[allowed[key]]}, not {value!r}")
