"""A model as JSON. Reading a file builds numbers, text and listed transforms from it, and nothing else."""

import hashlib
import json
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from jaxgd import losses
from jaxgd.errors import InputError
from jaxgd.files import replacing
from jaxgd.losses import MEANS
from jaxgd.result import Status
from jaxgd.summary import COLUMNS, Summary
from jaxgd.tables.encoding import Encoding, Source, Term, Variable

FORMAT, VERSION = "jaxgd model", 1
LARGEST = 1 << 31  # bytes
_LARGE = ("covariance", "draws")  # of a summary


def write(path: str | os.PathLike, model: Any, summary: Summary | None) -> None:
    classes, encoding = model.classes, model.encoding
    content = _plain({
        "loss": {"name": model.loss.name, "built_in": model.loss.is_built_in, "mean": _mean_name(model)},
        "coef": model.coef,
        "outputs": np.shape(model.intercept),
        "intercept": model.intercept if model.has_intercept else None,
        "extra": [[name, value] for name, value in model.extra.items()],
        "classes": None if classes is None else {
            "type": classes.dtype.str, "labels": classes.astype(str) if classes.dtype.kind in "SmM" else classes
        },
        "has_offset": model.has_offset,
        "encoding": encoding and {
            "variables": [
                {**each.source._asdict(), "levels": each.levels, "parts": each.parts, "shrunk": each.shrunk}
                for each in encoding.variables
            ],
            "terms": [term._asdict() for term in encoding.terms],
            "state": encoding.state,
            "offset": encoding.offset and encoding.offset._asdict(),
        },
        "fit": {name: getattr(model, name) for name in ("value", "message", "steps", "unbounded", "dependent")}
        | {"status": str(model.status)},
        "summary": summary and {
            each.name: getattr(summary, each.name) for each in fields(summary) if each.name not in _LARGE
        },
    })  # fmt: skip
    entries = {"format": FORMAT, "version": VERSION, "checksum": _checksum(content), **content}
    with replacing(path) as file:
        lines = (f" {json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in entries.items())
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def read(path: str | os.PathLike, loss: Any) -> tuple[dict[str, Any], Summary | None]:
    """The fields of a `Model`, and the summary that was saved with it."""
    if Path(path).stat().st_size > LARGEST:
        raise InputError(f"{path} is over {LARGEST >> 30} GB, which is too large for a jaxgd model")
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a jaxgd model: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise InputError(f"{path} is not a jaxgd model")
    version = content.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{path} is from a newer jaxgd (format version {version}; this reads {VERSION}); upgrade jaxgd"
        )
    if version != VERSION or content.pop("checksum", None) != _checksum(content):
        raise InputError(f"{path} is damaged: it has changed since it was saved")
    try:
        found, summary = _model_fields(content), content["summary"]
        summary = summary and Summary(**summary | {name: np.array(summary[name], float) for name in COLUMNS})
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    return found if loss is None else found | {"loss": losses.resolve(loss)}, summary


def _model_fields(content: dict[str, Any]) -> dict[str, Any]:
    shape, classes = tuple(content["outputs"]), content["classes"]
    coef = np.array(content["coef"], float).reshape(-1, *shape)
    has_intercept = content["intercept"] is not None
    intercept = np.array(content["intercept"], float).reshape(shape) if has_intercept else np.zeros(shape)
    extra = {str(name): np.array(value, float)[()] for name, value in content["extra"]}
    encoding = content["encoding"] and _encoding(content["encoding"])
    if encoding and sum(encoding.widths) != len(coef):
        raise ValueError("its columns and its coefficients differ in number")
    fit = content["fit"]
    return {
        "params": np.concatenate([np.ravel(each) for each in [intercept, coef, *extra.values()][not has_intercept :]]),
        "coef": coef,
        "intercept": intercept[()],
        "extra": extra,
        "classes": classes and np.array(classes["labels"], np.dtype(classes["type"])),
        "loss": _loss(**content["loss"]),
        "has_offset": bool(content["has_offset"]),
        "has_intercept": has_intercept,
        "encoding": encoding,
        "history": None,
        **{name: fit[name] for name in ("message", "steps", "unbounded", "dependent")},
        "value": float(fit["value"]),
        "status": Status[fit["status"].upper()],
    }


def _encoding(saved: dict[str, Any]) -> Encoding:
    variables = [
        Variable(Source(_name(each["name"]), each["computed"]), each["levels"], each["parts"], each["shrunk"])
        for each in saved["variables"]
    ]
    terms = [Term(tuple(term["variables"]), tuple(term["reduced"]), term["owner"]) for term in saved["terms"]]
    offset = saved["offset"] and Source(**saved["offset"])
    for source in [*(variable.source for variable in variables), *([offset] if offset else [])]:
        _ = source.columns  # which refuses an expression that is not on the list
    return Encoding(variables, terms, _with_number_keys(saved["state"]), offset)


def _name(saved: Any) -> Any:
    return tuple(saved) if isinstance(saved, list) else saved


def _with_number_keys(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {int(key) if key.isdigit() else key: _with_number_keys(value) for key, value in state.items()}


def _mean_name(model: Any) -> str | None:
    mean = model.loss.mean
    return mean and ((mean is not _absent_mean and losses.mean_name(mean, np.shape(model.intercept))) or "own")


def _loss(name: str, built_in: bool, mean: str | None) -> losses.Loss:
    def absent(*args: Any, **named: Any) -> NoReturn:
        raise InputError(f"a saved model does not hold the code of its loss, {name}; give it to jaxgd.load(path, loss)")

    absent.__name__ = str(name)
    loss = losses.resolve(str(name)) if built_in else losses.Loss(absent)
    return replace(loss, mean=mean and (_absent_mean if mean == "own" else MEANS[mean]))  # type: ignore


def _absent_mean(eta: Any) -> NoReturn:
    raise InputError(
        "this model's loss has a mean of its own, and a file holds no code. "
        "Open it with jaxgd.load(path, loss), or use linear_predictor"
    )


def _plain(value: Any) -> Any:
    """As JSON holds it, which has no NaN or infinity."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array: Any = np.asarray(value)
        value = array.tolist()
        if array.dtype.kind == "f" and np.isfinite(array).all():
            return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is not None and not isinstance(value, str | int | float):
        raise InputError(f"a saved model cannot hold {value!r}; name the table's columns with text")
    return value


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
