"""`jaxgd fit`: from options to a printed, and perhaps saved, model."""

import json
import math
import runpy
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import jaxgd
from jaxgd import losses
from jaxgd._core.errors import InputError
from jaxgd._core.jit import double_precision
from jaxgd._core.summary import COLUMNS, Summary, printable
from jaxgd._inference.estimation import KINDS, MOST_PARAMETERS
from jaxgd._io.tables.columns import Table
from jaxgd._io.tables.formula import parse_formula
from jaxgd._io.tables.model_spec import ModelSpec, columns_of, is_expression, source_of
from jaxgd.cli.cells import Cells
from jaxgd.cli.config import Config
from jaxgd.cli.files import Files

_PASSED_ON = ("l2", "intercept", "standardize", "max_steps", "tol", "weights", "offset", "missing", "categorical")


class _Columns(NamedTuple):
    """What a fit needs of the files."""

    names: list[str]  # to read
    factors: set[str]  # those used only inside C(...)
    needs_all_rows: bool  # a transform learns from all the rows at once


class _Fit(NamedTuple):
    model: jaxgd.Model
    clusters: pa.ChunkedArray | None = None
    chosen_l1: float | None = None  # by cross-validation


def run(config: Config) -> None:
    """Fit a model, save it if asked to, and print its summary."""
    loss = read_loss(config.get("loss", "squared"))
    if ("target" in config) == ("formula" in config):
        raise InputError("name the column to predict with --target, or give a --formula; one of the two")
    if config.get("cov") not in (None, "none", *KINDS):
        raise InputError(f"cov must be one of: {', '.join(KINDS)}, none")
    targets, mentioned = _named_columns(config)
    files = Files(config["data"], targets, mentioned, config.get("encoding"))
    if "out" in config:
        files.require_other(config["out"])
    columns = _columns(files, config)
    cells = _cells(config, columns, classes=targets if loss.classifies else [])
    fit = _fit(config, loss, files, columns, cells)

    too_many = len(fit.model.params) > MOST_PARAMETERS and "cov" not in config
    summary = fit.model.summary("none" if too_many else config.get("cov"), fit.clusters)
    if "out" in config:
        fit.model.save(config["out"])
    if config.get("json"):
        print(json.dumps(_as_object(fit, summary), allow_nan=False))
    else:
        _print_text(fit, summary, too_many)


def _cells(config: Config, columns: _Columns, classes: list[str]) -> Cells:
    labels = {*config.get("categorical", []), *columns.factors}
    clusters = config.get("clusters")
    if clusters and clusters not in columns.names:
        labels.add(clusters)
    return Cells(config.get("decimal"), config.get("thousands"), config.get("na", []), labels, set(classes))


def _fit(config: Config, loss: losses.Loss, files: Files, columns: _Columns, cells: Cells) -> _Fit:
    """Fit in batches if the files are large and nothing needs all their rows at once; else in memory."""
    target = config["formula"] if "formula" in config else config["target"]
    options = {key: config[key] for key in _PASSED_ON if key in config}
    options["solver"] = _solver(config.get("solver"))
    l1 = config.get("l1", 0)
    checkpoint = config.get("checkpoint")
    handpicked = "features" in config
    needs_all_rows = columns.needs_all_rows or config.get("clusters") or "cv" in config

    def batches() -> Iterator[Table]:
        return (Table(batch, handpicked) for batch in files.batches(columns.names, cells))

    if files.large and not needs_all_rows:
        return _Fit(jaxgd.fit_batches(batches, loss, target=target, l1=l1, checkpoint=checkpoint, **options))
    whole, clusters = _read_whole(files, columns.names, config.get("clusters"), cells)
    table = Table(whole, handpicked)
    if "cv" not in config:
        return _Fit(jaxgd.fit(table, target, loss, l1=l1, checkpoint=checkpoint, **options), clusters)
    if config.keys() & {"l1", "checkpoint"}:
        raise InputError("cv chooses l1, and takes no checkpoint; leave out one or the other")
    path = jaxgd.fit_path(table, target, loss, cv=config["cv"], clusters=clusters, **options)
    assert path.best is not None
    return _Fit(path.best, clusters, path.best_l1)


def _read_whole(
    files: Files, names: list[str], clusters: str | None, cells: Cells
) -> tuple[pa.Table, pa.ChunkedArray | None]:
    """Return the named columns, and that of the clusters if there is one."""
    if not clusters:
        return files.whole(names, cells).select(names), None
    table = files.whole(_distinct([*names, clusters]), cells)
    return table.select(names), table[clusters]


def _print_text(fit: _Fit, summary: Summary, too_many: bool) -> None:
    print(summary)
    if too_many:
        print(f"There are no standard errors above {MOST_PARAMETERS:,} parameters.")
    if fit.chosen_l1 is not None:
        print(f"Cross-validation chose l1 = {fit.chosen_l1:.6g}.")
    first_sentence = printable(fit.model.message).split(". ")[0].rstrip(".")
    print(f"Objective {fit.model.value:.10g}. {first_sentence}.")


def _listed_columns(config: Config) -> list[str]:
    return [name for key in ("features", "drop", "categorical") for name in config.get(key, ())]


def _named_columns(config: Config) -> tuple[list[str], list[str]]:
    """Return the names that the target may refer to, and those that the other options do."""
    others = _listed_columns(config)
    for key in config.keys() & {"weights", "offset", "clusters"}:
        others += possible_columns(config[key])
    if "formula" not in config:
        return possible_columns(config["target"]), others
    spec = parse_formula(config["formula"], [])
    return columns_of(spec.targets), [*others, *spec.inputs, *spec.named]


def possible_columns(text: str) -> list[str]:
    """Return both readings of text such as "price (net)": a column's name, and the columns of an expression."""
    try:
        return _distinct([text, *source_of(text, []).columns])
    except InputError:
        return [text]


def _distinct(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _columns(files: Files, config: Config) -> _Columns:
    files.require(_listed_columns(config))
    arguments = _argument_columns(files, config)
    if config.get("target") in config.get("features", ()):
        raise InputError(f"the target {config['target']!r} is also listed under features")
    aside = {*arguments, *config.get("drop", ()), config.get("clusters"), *files.index_columns}
    features = config.get("features", [name for name in files.names if name not in aside])
    if "formula" not in config:
        return _Columns(_distinct([*features, *arguments]), factors=set(), needs_all_rows=False)
    spec = parse_formula(config["formula"], features)
    targets = columns_of(spec.targets)
    files.require(targets)
    others = [*arguments, *targets, *config.get("categorical", [])]
    needs_all_rows = any(source.is_stateful for source in spec.sources)
    return _Columns(_distinct([*spec.inputs, *others]), _used_only_as_factors(spec, others), needs_all_rows)


def _argument_columns(files: Files, config: Config) -> list[str]:
    """Return the columns that the target, the weights and the offset use."""
    texts = [config[key] for key in ("target", "weights", "offset") if key in config]
    files.require([text for text in texts if not is_expression(text)])
    return columns_of(source_of(text, files.names) for text in texts)


def _used_only_as_factors(spec: ModelSpec, other_uses: list[str]) -> set[str]:
    """Return the columns whose every use is as the argument of C(...)."""
    uses = Counter([*other_uses, *columns_of(spec.sources)])
    categories = (source.expression.category_of for source in spec.sources if source.computed)
    uses_as_factor = Counter(filter(None, categories))
    return {name for name, count in uses_as_factor.items() if count == uses[name]}


def read_loss(text: str) -> losses.Loss:
    """Return a built-in loss by its name, or for "file.py:name" the function or `jaxgd.Loss` in that file."""
    path, _, name = text.rpartition(":")
    if not path.endswith(".py"):
        return losses.resolve(text.strip())
    if not Path(path).is_file():
        raise InputError(f"there is no file {path} for the loss")
    sys.path.append(str(Path(path).resolve().parent))
    try:
        with redirect_stdout(sys.stderr), double_precision():
            found = runpy.run_path(path).get(name)
    except Exception as error:
        raise InputError(f"{path} failed with {type(error).__name__}: {error}") from None
    if not callable(found):
        raise InputError(f"{path} defines no function {name!r}")
    return losses.resolve(found)


def _solver(settings: Config | None) -> jaxgd.GradientDescent | jaxgd.Newton | jaxgd.LBFGS | None:
    if settings is None:
        return None
    kinds = {"gradient_descent": jaxgd.GradientDescent, "newton": jaxgd.Newton, "lbfgs": jaxgd.LBFGS}
    return kinds[settings["name"]](**{key: value for key, value in settings.items() if key != "name"})


def _as_object(fit: _Fit, summary: Summary) -> dict[str, object]:
    """Return what --json prints, with null for a number that is not finite."""
    model = fit.model

    def listed(values: np.ndarray) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in values.tolist()]

    return {
        "names": summary.names,
        **{name: listed(getattr(summary, name)) for name in COLUMNS},
        "pvalue_is_bound": summary.pvalue_is_bound.tolist(),
        "value": float(model.value),
        "converged": bool(model.converged),
        "message": model.message,
        **{name: getattr(summary, name) for name in ("cov", "rows", "dropped", "loglik", "aic", "r2")},
        **{name: getattr(summary, name) for name in ("r2_about_zero", "dispersion", "notes")},
        **({} if fit.chosen_l1 is None else {"l1": fit.chosen_l1}),
    }
