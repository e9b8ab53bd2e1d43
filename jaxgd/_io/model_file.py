"""A model as JSON. Reading a file builds numbers, text and listed transforms from it, and nothing else."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from jaxgd import losses
from jaxgd._core.errors import InputError
from jaxgd._core.files import replacing
from jaxgd._core.result import Status
from jaxgd._core.summary import COLUMNS, Summary
from jaxgd._io.tables.encoding import Cells, Encoding, Source, Term, Variable
from jaxgd.losses import MEANS

FORMAT, VERSION = "jaxgd model", 2
LARGEST = 1 << 31  # bytes
_LARGE = ("covariance", "draws")  # of a summary


def write(path: str | os.PathLike, model: Any, summary: Summary | None) -> None:
    classes, encoding = model.classes, model.encoding
    content = _plain({
        "loss": {"name": model.loss.name, "built_in": model.loss.is_built_in, "mean": _mean_name(model)}
        | {"mean_values": mean_values(model) if _mean_name(model) == "own" else None},
        "coef": model.coef,
        "outputs": np.shape(model.intercept),
        "intercept": model.intercept if model.has_intercept else None,
        "extra": [[name, value] for name, value in model.extra.items()],
        "classes": None if classes is None else {
            "type": classes.dtype.str, "labels": classes.astype(str) if classes.dtype.kind in "SmM" else classes
        },
        "has_offset": model.has_offset,
        "shares_offset": model.shares_offset,
        "encoding": encoding and {
            "variables": [
                {**each.source._asdict(), "levels": each.levels, "parts": each.parts, "shrunk": each.shrunk}
                for each in encoding.variables
            ],
            "terms": [term._asdict() for term in encoding.terms],
            "state": encoding.state,
            "offset": encoding.offset and encoding.offset._asdict(),
            "cells": [cells._asdict() for cells in encoding.cells],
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


def read(path: str | os.PathLike) -> tuple[dict[str, Any], Summary | None]:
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
    if version not in (1, VERSION) or content.pop("checksum", None) != _checksum(content):
        raise InputError(f"{path} is damaged: it has changed since it was saved")
    try:
        content = _from_version_1(content) if version == 1 else content
        return _model_fields(content), content["summary"] and _summary(content["summary"])
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 added a single offset to every output, and did not record empty cells or the values of a mean."""
    encoding, summary = content["encoding"], content["summary"]
    if summary:
        resamples = re.search(r"bootstrap, ([\d,]+) resamples", " ".join(summary["notes"]))
        floor = 2 / (int(resamples[1].replace(",", "")) + 1) if resamples else None
        summary = summary | {"pvalue_is_bound": [pvalue == floor for pvalue in summary["pvalue"]]}
    return content | {
        "loss": content["loss"] | {"mean_values": None},
        "shares_offset": True,
        "encoding": encoding and encoding | {"cells": []},
        "summary": summary,
    }


def _summary(saved: dict[str, Any]) -> Summary:
    arrays: dict[str, Any] = {name: np.array(saved[name], float) for name in COLUMNS}
    arrays["pvalue_is_bound"] = np.array(saved["pvalue_is_bound"], bool)
    return Summary(**saved | arrays)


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
        "shares_offset": bool(content["shares_offset"]),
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
    cells = [Cells(tuple(each["variables"]), np.array(each["seen"], np.int64)) for each in saved["cells"]]
    return Encoding(variables, terms, _with_number_keys(saved["state"]), offset, cells)


def _name(saved: Any) -> Any:
    return tuple(saved) if isinstance(saved, list) else saved


def _with_number_keys(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {int(key) if key.isdigit() else key: _with_number_keys(value) for key, value in state.items()}


@dataclass(frozen=True, eq=False)
class _AbsentMean:
    """Stands for a mean of the user's own, whose code no file holds."""

    values: np.ndarray | None  # see `mean_values`

    def __call__(self, eta: Any) -> NoReturn:
        raise InputError(
            "this model's loss has a mean of its own, and a file holds no code. Open it with "
            "jaxgd.load(path, jaxgd.Loss(function, mean=...)), or use linear_predictor"
        )


def mean_values(model: Any) -> Any:
    """Return the model's mean at a few fixed etas, by which to recognise it; None if it has none, or is not known."""
    mean, shape = model.loss.mean, np.shape(model.intercept)
    if mean is None or isinstance(mean, _AbsentMean):
        return mean and mean.values
    etas = np.add.outer([-2.5, -0.25, 0.5, 3.0], np.arange(np.prod(shape)).reshape(shape) / 8)
    return model.mean_of(etas)


def _mean_name(model: Any) -> str | None:
    mean = model.loss.mean
    if mean is None:
        return None
    return "own" if isinstance(mean, _AbsentMean) else losses.mean_name(mean, np.shape(model.intercept)) or "own"


def _loss(name: str, built_in: bool, mean: str | None, mean_values: list | None) -> losses.Loss:
    def absent(*args: Any, **named: Any) -> NoReturn:
        raise InputError(f"a saved model does not hold the code of its loss, {name}; give it to jaxgd.load(path, loss)")

    absent.__name__ = str(name)
    loss = losses.resolve(str(name)) if built_in else losses.Loss(absent)
    if mean == "own":
        return replace(loss, mean=_AbsentMean(None if mean_values is None else np.array(mean_values, float)))
    return loss.with_mean(None if mean is None else MEANS[mean])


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
