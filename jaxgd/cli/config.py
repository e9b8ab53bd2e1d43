"""The config file of `jaxgd fit`."""

import tomllib
from pathlib import Path

from jaxgd._core.errors import InputError, suggestion
from jaxgd._io.types import Json

type Config = dict[str, Json]  # the options that were given, each of the type in KEYS; but data is a list
type _Kind = type | tuple[type, ...]

_NUMBER = (int, float)
_KINDS: dict[_Kind, str] = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    _NUMBER: "a number",
    list: "a list",
    dict: "a table",
}
KEYS: dict[str, _Kind] = {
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
SOLVER_KEYS: dict[str, dict[str, _Kind]] = {
    "gradient_descent": {"learning_rate": _NUMBER, "momentum": _NUMBER, "batch_size": int, "seed": int},
    "newton": {},
    "lbfgs": {"pairs": int},
}


def read_config(path: Path) -> Config:
    """Return the checked settings, with each path taken from the config's own folder."""
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}") from None
    _check(config, KEYS, str(path))
    if "data" not in config:
        raise InputError(f"{path} lacks the key 'data'")
    if "solver" in config:
        _check_solver(config["solver"], path)
    for key in config.keys() & {"features", "drop", "categorical", "na"}:
        config[key] = list(map(str, config[key]))
    for key in config.keys() & {"data", "out", "checkpoint", "loss"}:
        if _is_path(key, config[key]):
            config[key] = str(path.parent / Path(config[key]).expanduser())
    return config | {"data": [config["data"]]}


def _is_path(key: str, value: str) -> bool:
    """Return whether a value names a file, rather than the built-in data or a built-in loss."""
    return ".py:" in value if key == "loss" else value != "boston"


def _check_solver(solver: Config, path: Path) -> None:
    name = solver.get("name")
    if not isinstance(name, str) or name not in SOLVER_KEYS:
        raise InputError(f"[solver] in {path} needs a name, one of: {', '.join(SOLVER_KEYS)}")
    _check(solver, {"name": str, **SOLVER_KEYS[name]}, f"[solver] of {path}")


def _check(table: Config, allowed: dict[str, _Kind], where: str) -> None:
    for key, value in table.items():
        if key not in allowed:
            raise InputError(f"unknown key {key!r} in {where}; {suggestion(key, list(allowed))}")
        if not isinstance(value, allowed[key]) or (isinstance(value, bool) and allowed[key] is not bool):
            raise InputError(f"{key} in {where} must be {_KINDS[allowed[key]]}, not {value!r}")
