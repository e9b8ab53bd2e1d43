"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxgd._core.errors import FitWarning, JaxgdError

app = typer.Typer(
    help="Write the loss once; get the true optimum.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    _keep_compiled_code()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    # Searching all of JAX's objects for garbage, while importing and at exit, would take a third of a short run.
    gc.set_threshold(100_000)
    try:
        app(prog_name="jaxgd")
    finally:
        gc.freeze()


def _exit_on_signal(number: int, frame: object) -> None:
    """Unwind, as Ctrl-C does, so that an output that is half in place is removed."""
    sys.exit(128 + number)


def _keep_compiled_code() -> None:
    """In a folder that only this user can write to, because JAX runs what it finds there."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not hasattr(os, "getuid"):
        return
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxgd"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = folder.lstat()
        if facts.st_uid == os.getuid() and not facts.st_mode & 0o077:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _say(kind: str, message: Any) -> None:
    text = "".join(char if char.isprintable() else " " for char in str(message))
    typer.echo(f"{kind}: {text}", err=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """One line on stderr in place of a traceback."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", FitWarning)
            yield
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(1) from None
    except Exception as error:  # a user's loss can raise anything
        expected = isinstance(error, JaxgdError | OSError | ImportError)
        _say("error", error if expected else f"{type(error).__name__}: {str(error)[:500]}")
        raise typer.Exit(1) from None
    for warning in caught:
        _say("warning", warning.message)


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


Data = Annotated[list[str], typer.Argument(metavar="FILE...", help="CSV, TSV or Parquet files, or a glob of them.")]
Encoding = Annotated[str | None, _text("NAME", "That of a text file, as in cp1252 or utf-16; else UTF-8.")]
Decimal = Annotated[str | None, _text("MARK", "The file's decimal mark: . or ,")]
Thousands = Annotated[str | None, _text("MARK", "The file's thousands mark.")]
Na = Annotated[list[str] | None, _text("WORD", "A further word for a missing value. May be repeated.")]
Missing = Annotated[str | None, _text("drop|raise", "What to do with a row that has a missing value.")]
Offset = Annotated[str | None, _text("COLUMN", "Added to the linear predictor: a column, or as in log(exposure).")]


def _names(given: list[str] | None) -> list[str] | None:
    return None if not given else [name.strip() for each in given for name in each.split(",") if name.strip()]


@app.command()
def demo(
    plot: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write pictures to this folder.")] = None,
) -> None:
    """Fit the Boston housing data by gradient descent, and compare with other methods."""
    from jaxgd.cli.demo import run

    with _plain_errors():
        if plot is not None:
            from jaxgd.cli import pictures  # before the demo, so that a missing matplotlib is reported at once
        run()
        for path in [] if plot is None else pictures.write(plot):
            print(f"wrote {path}")


@app.command()
def fit(
    data: Data,
    target: Annotated[str | None, _text("COLUMN", "The column to predict.")] = None,
    formula: Annotated[str | None, _text("'Y ~ A + B'", "In place of --target and --features.")] = None,
    features: Annotated[list[str] | None, _text("A,B", "The columns to use; by default, all the others.")] = None,
    drop: Annotated[list[str] | None, _text("A,B", "Columns to leave out.")] = None,
    categorical: Annotated[list[str] | None, _text("A,B", "Columns that are categories, whatever they hold.")] = None,
    weights: Annotated[str | None, _text("COLUMN", "A weight for each row.")] = None,
    offset: Offset = None,
    loss: Annotated[
        str | None, _text("NAME", "As in logistic, quantile(0.9) or file.py:function; else squared.")
    ] = None,
    l1: Annotated[float | None, _text("NUMBER", "The lasso penalty.")] = None,
    l2: Annotated[float | None, _text("NUMBER", "The ridge penalty.")] = None,
    cv: Annotated[int | None, _text("FOLDS", "Choose l1 by cross-validation.")] = None,
    standardize: Annotated[bool | None, typer.Option(help="Penalise on the columns' standard deviations.")] = None,
    intercept: Annotated[bool | None, typer.Option(help="Fit an intercept, as is the default.")] = None,
    cov: Annotated[str | None, _text("KIND", "Standard errors: classical, robust, cluster, bootstrap or none.")] = None,
    clusters: Annotated[str | None, _text("COLUMN", "Rows that share its value are not independent.")] = None,
    missing: Missing = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    na: Na = None,
    max_steps: Annotated[int | None, _text("COUNT", "Stop after this many steps.")] = None,
    tol: Annotated[float | None, _text("NUMBER", "The share of the achievable improvement that may be left.")] = None,
    checkpoint: Annotated[str | None, _text("FILE", "Record each pass here, and resume from it.")] = None,
    out: Annotated[str | None, _text("FILE", "Save the model, for jaxgd predict.")] = None,
    json: Annotated[bool | None, typer.Option("--json", help="Print one JSON object.")] = None,
) -> None:
    """Fit a model and print its summary. FILE may be a TOML config with these options as keys; flags override it."""
    features, drop, categorical = _names(features), _names(drop), _names(categorical)
    given = {name: value for name, value in locals().items() if value is not None}
    with _plain_errors():
        from jaxgd.cli.config import read_config

        if len(data) == 1 and data[0].lower().endswith(".toml"):
            config = read_config(Path(data[0]))
            given = config | given | {"data": config["data"]}
        from jaxgd.cli.fitting import run

        run(given)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A file from jaxgd fit --out, or Model.save.")],
    data: Data,
    out: Annotated[Path | None, _text("FILE", "Write the CSV here, not to the screen.")] = None,
    keep: Annotated[list[str] | None, _text("A,B", "Columns to copy to the output, such as an id.")] = None,
    offset: Offset = None,
    unseen: Annotated[
        str, _text("error|reference|nan", "For a level, or a spline's value, that the fit did not see.")
    ] = "error",
    missing: Missing = None,
    loss: Annotated[str | None, _text("FILE.PY:NAME", "Needed only for a loss with a mean of its own.")] = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    na: Na = None,
) -> None:
    """Write a prediction for each row, as CSV."""
    with _plain_errors():
        from jaxgd.cli.predicting import run

        marks = {"decimal": decimal, "thousands": thousands, "na": na or []}
        run(model, data, out, _names(keep) or [], offset, loss, unseen, missing, encoding, **marks)
