"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from jaxgd.errors import FitWarning, JaxgdError

app = typer.Typer(
    help="Write the loss once; get the true optimum.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """One line on stderr in place of a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)  # the model's message repeats it
            yield
    except (JaxgdError, OSError, ImportError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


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
def fit(config: Annotated[Path, typer.Argument(help="A TOML file that names the data, target and loss.")]) -> None:
    """Fit the model that a config file describes, and print its coefficients."""
    from jaxgd.cli.config import read_config
    from jaxgd.cli.fitting import run

    with _plain_errors():
        run(read_config(config))
