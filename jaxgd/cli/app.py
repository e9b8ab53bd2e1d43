"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import gc
import os
import signal
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from jaxgd._core.errors import FitWarning, JaxgdError

_ALLOCATIONS_PER_COLLECTION = 100_000  # of Python's garbage collector; far above its default, so that it seldom runs
_SIGNAL_EXIT_BASE = 128  # a shell reports death by signal n as the status 128 + n
_LONGEST_MESSAGE = 500  # characters, of an error that is not jaxgd's own

app = typer.Typer(
    help="Write the loss once; get the true optimum.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    """Run the command line."""
    _keep_compiled_code()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    # Searching all of JAX's objects for garbage, while importing and at exit, would take a third of a short run.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        app(prog_name="jaxgd")
    finally:
        gc.freeze()


def _exit_on_signal(number: int, frame: object) -> None:
    """Unwind, as Ctrl-C does, so that an output that is half in place is removed."""
    sys.exit(_SIGNAL_EXIT_BASE + number)


def _keep_compiled_code() -> None:
    """Turn on JAX's compilation cache, in a folder private to this user because JAX runs what it finds there."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not hasattr(os, "getuid"):
        return
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxgd"
        folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
        facts = folder.lstat()
        is_open_to_others = facts.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if facts.st_uid == os.getuid() and not is_open_to_others:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _say(kind: str, message: object) -> None:
    text = "".join(char if char.isprintable() else " " for char in str(message))
    typer.echo(f"{kind}: {text}", err=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Print one line on stderr in place of a traceback."""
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
        _say("error", error if expected else f"{type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]}")
        raise typer.Exit(1) from None
    for warning in caught:
        _say("warning", warning.message)


def _option(metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=help, show_default=False)


Data = Annotated[list[str], typer.Argument(metavar="FILE...", help="CSV, TSV or Parquet files, or a glob of them.")]
Encoding = Annotated[str | None, _option("NAME", "That of a text file, as in cp1252 or utf-16; else UTF-8.")]
Decimal = Annotated[str | None, _option("MARK", "The file's decimal mark: . or ,")]
Thousands = Annotated[str | None, _option("MARK", "The file's thousands mark.")]
Na = Annotated[list[str] | None, _option("WORD", "A further word for a missing value. May be repeated.")]
Missing = Annotated[str | None, _option("drop|raise", "What to do with a row that has a missing value.")]
Offset = Annotated[str | None, _option("COLUMN", "Added to the linear predictor: a column, or as in log(exposure).")]


def _names(given: list[str] | None) -> list[str] | None:
    """Return the names in an option that may be repeated, or hold several between commas."""
    if not given:
        return None
    return [name.strip() for each in given for name in each.split(",") if name.strip()]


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
        if plot is not None:
            for path in pictures.write(plot):
                print(f"wrote {path}")


@app.command()
def fit(
    data: Data,
    target: Annotated[str | None, _option("COLUMN", "The column to predict.")] = None,
    formula: Annotated[str | None, _option("'Y ~ A + B'", "In place of --target and --features.")] = None,
    features: Annotated[list[str] | None, _option("A,B", "The columns to use; by default, all the others.")] = None,
    drop: Annotated[list[str] | None, _option("A,B", "Columns to leave out.")] = None,
    categorical: Annotated[list[str] | None, _option("A,B", "Columns that are categories, whatever they hold.")] = None,
    weights: Annotated[str | None, _option("COLUMN", "A weight for each row.")] = None,
    offset: Offset = None,
    loss: Annotated[
        str | None, _option("NAME", "As in logistic, quantile(0.9) or file.py:function; else squared.")
    ] = None,
    l1: Annotated[float | None, _option("NUMBER", "The lasso penalty.")] = None,
    l2: Annotated[float | None, _option("NUMBER", "The ridge penalty.")] = None,
    cv: Annotated[int | None, _option("FOLDS", "Choose l1 by cross-validation.")] = None,
    standardize: Annotated[bool | None, typer.Option(help="Penalise on the columns' standard deviations.")] = None,
    intercept: Annotated[bool | None, typer.Option(help="Fit an intercept, as is the default.")] = None,
    cov: Annotated[
        str | None, _option("KIND", "Standard errors: classical, robust, cluster, bootstrap or none.")
    ] = None,
    clusters: Annotated[str | None, _option("COLUMN", "Rows that share its value are not independent.")] = None,
    missing: Missing = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    na: Na = None,
    max_steps: Annotated[int | None, _option("COUNT", "Stop after this many steps.")] = None,
    tol: Annotated[float | None, _option("NUMBER", "The share of the achievable improvement that may be left.")] = None,
    checkpoint: Annotated[str | None, _option("FILE", "Record each pass here, and resume from it.")] = None,
    out: Annotated[str | None, _option("FILE", "Save the model, for jaxgd predict.")] = None,
    json: Annotated[bool | None, typer.Option("--json", help="Print one JSON object.")] = None,
) -> None:
    """Fit a model and print its summary. FILE may be a TOML config with these options as keys; flags override it."""
    features = _names(features)
    drop = _names(drop)
    categorical = _names(categorical)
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
    out: Annotated[Path | None, _option("FILE", "Write the CSV here, not to the screen.")] = None,
    keep: Annotated[list[str] | None, _option("A,B", "Columns to copy to the output, such as an id.")] = None,
    offset: Offset = None,
    unseen: Annotated[
        str, _option("error|reference|nan", "For a level, or a spline's value, that the fit did not see.")
    ] = "error",
    missing: Missing = None,
    loss: Annotated[str | None, _option("FILE.PY:NAME", "Needed only for a loss with a mean of its own.")] = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    na: Na = None,
) -> None:
    """Write a prediction for each row, as CSV."""
    with _plain_errors():
        from jaxgd.cli.predicting import run

        run(
            model,
            data,
            out=out,
            keep=_names(keep) or [],
            offset=offset,
            loss=loss,
            unseen=unseen,
            missing=missing or "drop",
            file_encoding=encoding,
            decimal=decimal,
            thousands=thousands,
            na=na or [],
        )
