"""`jaxgd fit`: from options to a printed, and perhaps saved, model."""

import json
import math
import runpy
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import jaxgd
from jaxgd import losses
from jaxgd._core.errors import InputError
from jaxgd._core.jit import double_precision
from jaxgd._core.summary import COLUMNS, Summary, printable
from jaxgd._inference.estimation import KINDS, MOST_PARAMETERS
from jaxgd._io.tables.columns import Table
from jaxgd._io.tables.expressions import expression
from jaxgd._io.tables.formula import parse_formula
from jaxgd._io.tables.model_spec import is_expression, source_of
from jaxgd.cli.cells import Cells
from jaxgd.cli.files import Files

_PASSED_ON = ("l2", "intercept", "standardize", "max_steps", "tol", "weights", "offset", "missing", "categorical")


def run(config: dict[str, Any]) -> None:
    loss, formula = read_loss(config.get("loss", "squared")), config.get("formula")
    if ("target" in config) == (formula is not None):
        raise InputError("name the column to predict with --target, or give a --formula; one of the two")
    if config.get("cov") not in (None, "none", *KINDS):
        raise InputError(f"cov must be one of: {', '.join(KINDS)}, none")
    target = formula or config["target"]
    first, mentioned = _named_columns(config)
    files = Files(config["data"], first, mentioned, config.get("encoding"))
    if "out" in config:
        files.require_other(config["out"])
    names, factors, stateful = _columns(files, config)
    categorical, clusters = config.get("categorical", []), config.get("clusters")
    cells = Cells(config.get("decimal"), config.get("thousands"), config.get("na", []))
    cells.labels = {*categorical, *factors, *([clusters] if clusters and clusters not in names else [])}
    cells.classes = set(first if loss.classifies else ())

    options = {key: config[key] for key in _PASSED_ON if key in config} | {"solver": _solver(config.get("solver"))}
    groups, chosen, handpicked = None, None, "features" in config
    if files.large and not (stateful or clusters or "cv" in config):
        model = jaxgd.fit_batches(
            lambda: (Table(batch, handpicked) for batch in files.batches(names, cells)),
            loss,
            target=target,
            l1=config.get("l1", 0),
            checkpoint=config.get("checkpoint"),
            **options,
        )
    else:
        table = files.whole(list(dict.fromkeys([*names, clusters] if clusters else names)), cells)
        table, groups = Table(table.select(names), handpicked), table[clusters] if clusters else None
        if "cv" not in config:
            model = jaxgd.fit(
                table, target, loss, l1=config.get("l1", 0), checkpoint=config.get("checkpoint"), **options
            )
        elif "l1" in config or "checkpoint" in config:
            raise InputError("cv chooses l1, and takes no checkpoint; leave out one or the other")
        else:
            path = jaxgd.fit_path(table, target, loss, cv=config["cv"], clusters=groups, **options)
            model, chosen = path.best, path.best_l1  # type: ignore[assignment]

    too_many = len(model.params) > MOST_PARAMETERS and "cov" not in config
    summary = model.summary("none" if too_many else config.get("cov"), groups)
    if "out" in config:
        model.save(config["out"])
    if config.get("json"):
        print(json.dumps(_as_object(model, summary, chosen), allow_nan=False))
        return
    print(summary)
    if too_many:
        print(f"There are no standard errors above {MOST_PARAMETERS:,} parameters.")
    if chosen is not None:
        print(f"Cross-validation chose l1 = {chosen:.6g}.")
    print(f"Objective {model.value:.10g}. {printable(model.message).split('. ')[0].rstrip('.')}.")


def _named_columns(config: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the names that the target may refer to, and those that the other options do."""
    others = [name for key in ("features", "drop", "categorical") for name in config.get(key, ())]
    for key in config.keys() & {"weights", "offset", "clusters"}:
        others += possible_columns(config[key])
    if "formula" not in config:
        return possible_columns(config["target"]), others
    plan = parse_formula(config["formula"], [])
    return [name for source in plan.targets for name in source.columns], [*others, *plan.inputs, *plan.named]


def possible_columns(text: str) -> list[str]:
    """Text such as "price (net)" may be a column's name or an expression, and only the file can tell."""
    try:
        return list(dict.fromkeys([text, *source_of(text, []).columns]))
    except InputError:
        return [text]


def _columns(files: Files, config: dict[str, Any]) -> tuple[list[str], set[str], bool]:
    """Those to read, those used only inside C(...), and whether a transform needs all the rows at once."""
    files.require([name for key in ("features", "drop", "categorical") for name in config.get(key, ())])
    texts = [config[key] for key in ("target", "weights", "offset") if key in config]
    files.require([text for text in texts if not is_expression(text)])
    taken = [name for text in texts for name in source_of(text, files.names).columns]
    if config.get("target") in config.get("features", ()):
        raise InputError(f"the target {config['target']!r} is also listed under features")
    aside = {*taken, *config.get("drop", ()), config.get("clusters"), *files.index_columns}
    features = config.get("features", [name for name in files.names if name not in aside])
    if "formula" not in config:
        return list(dict.fromkeys([*features, *taken])), set(), False
    plan = parse_formula(config["formula"], features)
    files.require([name for source in plan.targets for name in source.columns])
    taken += [name for source in plan.targets for name in source.columns] + config.get("categorical", [])
    uses = Counter([*taken, *(name for source in plan.sources for name in source.columns)])
    factors = Counter(filter(None, (expression(source.name).category_of for source in plan.sources if source.computed)))
    stateful = any(source.computed and expression(source.name).stateful for source in plan.sources)
    return (
        list(dict.fromkeys([*plan.inputs, *taken])),
        {name for name, count in factors.items() if count == uses[name]},
        stateful,
    )


def read_loss(text: str) -> losses.Loss:
    """A built-in one, or "file.py:name" for a function or a `jaxgd.Loss` in that file."""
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


def _solver(settings: dict[str, Any] | None) -> Any:
    if settings is None:
        return None
    kinds = {"gradient_descent": jaxgd.GradientDescent, "newton": jaxgd.Newton, "lbfgs": jaxgd.LBFGS}
    return kinds[settings["name"]](**{key: value for key, value in settings.items() if key != "name"})


def _as_object(model: jaxgd.Model, summary: Summary, l1: float | None) -> dict[str, Any]:
    def listed(values: Any) -> list:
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
        **({} if l1 is None else {"l1": l1}),
    }
