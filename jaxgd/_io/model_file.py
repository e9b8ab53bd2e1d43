"""A model as JSON. Reading a file builds numbers, text and listed transforms from it, and nothing else."""

import hashlib
import json
import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import jax
import numpy as np

from jaxgd import losses
from jaxgd._core.errors import InputError
from jaxgd._core.files import replacing
from jaxgd._core.result import Status
from jaxgd._core.summary import COLUMNS, Summary
from jaxgd._io.tables.encoding import Encoding, SeenCells, Source, Term, Variable
from jaxgd._io.tables.model_spec import columns_of
from jaxgd._io.types import Json
from jaxgd.losses import MEANS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

FORMAT = "jaxgd model"
VERSION = 2
_LARGEST_GB = 2  # a file is read whole, so a larger one is refused unopened
_LARGEST_BYTES = _LARGEST_GB << 30
_CHECKSUM_DIGITS = 16
_UNSAVED = ("covariance", "draws")  # the fields of a summary that are too large
# A user's mean is recognised by its values here, with each output a step further on. Files hold those values.
_PROBE_ETAS = (-2.5, -0.25, 0.5, 3.0)
_PROBE_STEP = 0.125


class SavedModel(Protocol):
    """The parts of a `jaxgd.Model` that a file holds, besides `value`, `message` and the like, which go by name."""

    @property
    def loss(self) -> losses.Loss: ...
    @property
    def coef(self) -> np.ndarray: ...
    @property
    def intercept(self) -> "ArrayLike": ...
    @property
    def extra(self) -> Mapping[str, object]: ...
    @property
    def classes(self) -> np.ndarray | None: ...
    @property
    def encoding(self) -> Encoding | None: ...
    @property
    def status(self) -> Status: ...
    @property
    def has_intercept(self) -> bool: ...
    @property
    def has_offset(self) -> bool: ...
    @property
    def shares_offset(self) -> bool: ...
    def mean_of(self, eta: np.ndarray) -> np.ndarray: ...


def write(path: str | os.PathLike, model: SavedModel, summary: Summary | None) -> None:
    """Save a model as one JSON object, with an entry on each line."""
    fit = {
        name: getattr(model, name)
        for name in ("value", "message", "method", "steps", "unbounded", "dependent", "multipliers")
    }
    content = _as_json(
        {
            "loss": _loss_entry(model),
            "coef": model.coef,
            "outputs": np.shape(model.intercept),
            "intercept": model.intercept if model.has_intercept else None,
            "extra": list(model.extra.items()),
            "classes": None if model.classes is None else _classes_entry(model.classes),
            "has_offset": model.has_offset,
            "shares_offset": model.shares_offset,
            "encoding": None if model.encoding is None else _encoding_entry(model.encoding),
            "fit": fit | {"status": str(model.status)},
            "summary": None if summary is None else _summary_entry(summary),
        }
    )
    entries = {"format": FORMAT, "version": VERSION, "checksum": _checksum(content), **content}
    with replacing(path) as file:
        lines = (f" {json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in entries.items())
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def _loss_entry(model: SavedModel) -> dict[str, object]:
    mean = _mean_name(model)
    return {
        "name": model.loss.name,
        "built_in": model.loss.is_built_in,
        "mean": mean,
        "mean_values": mean_values(model) if mean == "own" else None,
    }


def _classes_entry(classes: np.ndarray) -> dict[str, object]:
    is_bytes_or_time = classes.dtype.kind in "SmM"
    return {"type": classes.dtype.str, "labels": classes.astype(str) if is_bytes_or_time else classes}


def _encoding_entry(encoding: Encoding) -> dict[str, object]:
    return {
        "variables": [
            {**each.source._asdict(), "levels": each.levels, "parts": each.parts} for each in encoding.variables
        ],
        "terms": [term._asdict() for term in encoding.terms],
        "state": encoding.state,
        "offset": None if encoding.offset is None else encoding.offset._asdict(),
        "cells": [cells._asdict() for cells in encoding.cells],
        "outputs": encoding.outputs,
    }


def _summary_entry(summary: Summary) -> dict[str, object]:
    return {each.name: getattr(summary, each.name) for each in fields(summary) if each.name not in _UNSAVED}


def read(path: str | os.PathLike) -> tuple[dict[str, Any], Summary | None]:
    """Return the fields of a `Model`, and the summary that was saved with it."""
    content, version = _verified_content(path)
    try:
        if version == 1:
            content = _from_version_1(content)
        return _model_fields(content), content["summary"] and _summary(content["summary"])
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _verified_content(path: str | os.PathLike) -> tuple[Json, int]:
    """Return the entries of a file whose checksum matches them, and the version of its format."""
    if Path(path).stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path} is over {_LARGEST_GB} GB, which is too large for a jaxgd model")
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
    checksum = content.pop("checksum", None)
    if version not in (1, VERSION) or checksum != _checksum(content):
        raise InputError(f"{path} is damaged: it has changed since it was saved")
    return content, version


def _from_version_1(content: Json) -> Json:
    """Return the entries in today's format.

    Version 1 added a single offset to every output, and did not record empty cells or the values of a mean.
    """
    encoding = content["encoding"]
    summary = content["summary"]
    if summary:
        resamples = re.search(r"bootstrap, ([\d,]+) resamples", " ".join(summary["notes"]))
        least_pvalue = 2 / (int(resamples[1].replace(",", "")) + 1) if resamples else None
        summary = summary | {"pvalue_is_bound": [pvalue == least_pvalue for pvalue in summary["pvalue"]]}
    return content | {
        "loss": content["loss"] | {"mean_values": None},
        "fit": content["fit"] | {"method": ""},
        "shares_offset": True,
        "encoding": encoding and encoding | {"cells": []},
        "summary": summary,
    }


def _summary(saved: Json) -> Summary:
    arrays = {name: np.array(saved[name], float) for name in COLUMNS}
    arrays["pvalue_is_bound"] = np.array(saved["pvalue_is_bound"], bool)
    return Summary(**saved | arrays)


def _model_fields(content: Json) -> dict[str, object]:
    shape = tuple(content["outputs"])
    classes = content["classes"]
    encoding = content["encoding"] and _encoding(content["encoding"])
    per_column = () if encoding and encoding.outputs else shape
    coef = np.array(content["coef"], float).reshape(-1, *per_column)
    has_intercept = content["intercept"] is not None
    intercept = np.array(content["intercept"], float).reshape(shape) if has_intercept else np.zeros(shape)
    extra = {str(name): np.array(value, float)[()] for name, value in content["extra"]}
    if encoding and sum(encoding.widths) != len(coef):
        raise ValueError("its columns and its coefficients differ in number")
    params = [coef, *extra.values()]
    if has_intercept:
        params.insert(0, intercept)
    fit = content["fit"]
    return {
        "params": np.concatenate(list(map(np.ravel, params))),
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
        **{name: fit[name] for name in ("message", "method", "steps", "unbounded", "dependent")},
        "value": float(fit["value"]),
        "multipliers": None if fit.get("multipliers") is None else np.array(fit["multipliers"], float),
        "status": Status[fit["status"].upper()],
    }


def _encoding(saved: Json) -> Encoding:
    variables = [
        Variable(Source(_name(each["name"]), each["computed"]), each["levels"], each["parts"])
        for each in saved["variables"]
    ]
    terms = [_term(term, saved["variables"]) for term in saved["terms"]]
    offset = saved["offset"] and Source(**saved["offset"])
    sources = [variable.source for variable in variables]
    if offset:
        sources.append(offset)
    columns_of(sources)  # parses each expression, and so refuses now one that is not allowed
    cells = [SeenCells(tuple(each["variables"]), np.array(each["seen"], np.int64)) for each in saved["cells"]]
    return Encoding(variables, terms, _with_number_keys(saved["state"]), offset, cells, tuple(saved.get("outputs", ())))


def _term(saved: Json, variables: Json) -> Term:
    """Return a term. A file that has no "penalised" says it of each variable, as "shrunk"."""
    penalised = saved.get("penalised", [index for index in saved["variables"] if variables[index].get("shrunk")])
    output = saved.get("output", 0)
    return Term(tuple(saved["variables"]), tuple(saved["reduced"]), saved["owner"], output, tuple(penalised))


def _name(saved: Json) -> Hashable:
    """Return a column's name. That of a pandas MultiIndex is a tuple, which JSON holds as a list."""
    return tuple(saved) if isinstance(saved, list) else saved


def _with_number_keys(state: Json) -> Json:
    """Return a transform's state with the integer keys that JSON turned into text."""
    if not isinstance(state, dict):
        return state
    return {int(key) if key.isdigit() else key: _with_number_keys(value) for key, value in state.items()}


@dataclass(frozen=True, eq=False)
class _AbsentMean:
    """A stand-in for a mean of the user's own, whose code no file holds."""

    values: np.ndarray | None  # see `mean_values`

    def __call__(self, eta: object) -> NoReturn:
        raise InputError(
            "this model's loss has a mean of its own, and a file holds no code. Open it with "
            "jaxgd.load(path, jaxgd.Loss(function, mean=...)), or use linear_predictor"
        )


def mean_values(model: SavedModel) -> np.ndarray | None:
    """Return the model's mean at a few fixed etas, by which to recognise it; None if it has none, or is not known."""
    mean = model.loss.mean
    if mean is None:
        return None
    if isinstance(mean, _AbsentMean):
        return mean.values
    shape = np.shape(model.intercept)
    shifts = _PROBE_STEP * np.arange(np.prod(shape)).reshape(shape)
    return model.mean_of(np.add.outer(_PROBE_ETAS, shifts))


def _mean_name(model: SavedModel) -> str | None:
    """Return the name of a built-in mean, "own" for any other, and None if the loss has none."""
    mean = model.loss.mean
    if mean is None:
        return None
    if isinstance(mean, _AbsentMean):
        return "own"
    return losses.mean_name(mean, np.shape(model.intercept)) or "own"


def _loss(name: str, built_in: bool, mean: str | None, mean_values: list | None) -> losses.Loss:
    def absent(*args: object, **named: object) -> NoReturn:
        raise InputError(f"a saved model does not hold the code of its loss, {name}; give it to jaxgd.load(path, loss)")

    absent.__name__ = str(name)
    loss = losses.resolve(str(name)) if built_in else losses.Loss(absent)
    if mean == "own":
        return replace(loss, mean=_AbsentMean(None if mean_values is None else np.array(mean_values, float)))
    return loss.with_mean(None if mean is None else MEANS[mean])


def _as_json(value: object) -> Json:
    """Return nested containers and arrays as JSON holds them."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array: np.ndarray = np.asarray(value)
        value = array.tolist()
        if array.dtype.kind == "f" and np.isfinite(array).all():  # spares a call for each entry
            return value
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return _as_json_scalar(value)


def _as_json_scalar(value: object) -> str | int | float | None:
    if isinstance(value, float) and not np.isfinite(value):  # JSON has no NaN or infinity
        return str(value)
    if value is not None and not isinstance(value, str | int | float):
        raise InputError(f"a saved model cannot hold {value!r}; name the table's columns with text")
    return value


def _checksum(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:_CHECKSUM_DIGITS]
