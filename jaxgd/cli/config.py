"""The config file of `jaxgd fit`."""

import tomllib
from pathlib import Path
from typing import Any

from jaxgd.errors import InputError, suggestion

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
    "features": list,
    "weights": str,
    "offset": str,
    "decimal": str,
    "loss": str,
    "l1": _NUMBER,
    "l2": _NUMBER,
    "intercept": bool,
    "standardize": bool,
    "max_steps": int,
    "tol": _NUMBER,
    "solver": dict,
}
SOLVER_KEYS: dict[str, dict[str, Any]] = {
    "gradient_descent": {"learning_rate": _NUMBER, "momentum": _NUMBER, "batch_size": int, "seed": int},
    "newton": {},
    "lbfgs": {"pairs": int},
}


def read_config(path: Path) -> dict[str, Any]:
    """The checked settings, with `data` as a path unless it is the word "boston"."""
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}") from None
    _check(config, KEYS, str(path))
    for key in ("data", "target"):
        if key not in config:
            raise InputError(f"{path} lacks the key {key!r}")
    if "solver" in config:
        name = config["solver"].get("name")
        if not isinstance(name, str) or name not in SOLVER_KEYS:
            raise InputError(f"[solver] in {path} needs a name, one of: {', '.join(SOLVER_KEYS)}")
        _check(config["solver"], {"name": str} | SOLVER_KEYS[name], f"[solver] of {path}")
    if config.get("decimal", ".") not in (".", ","):
        raise InputError(f'decimal in {path} must be "." or ","')
    if config["data"] != "boston":
        config["data"] = path.parent / Path(config["data"]).expanduser()
    return config


def _check(table: dict[str, Any], allowed: dict[str, Any], where: str) -> None:
    for key, value in table.items():
        if key not in allowed:
            raise InputError(f"unknown key {key!r} in {where}; {suggestion(key, list(allowed))}")
        if not isinstance(value, allowed[key]) or (isinstance(value, bool) and allowed[key] is not bool):
            raise InputError(f"{key} in {where} must be {_KINDS[allowed[key]]}, not {value!r}")
