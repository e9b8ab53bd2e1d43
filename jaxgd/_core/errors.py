"""What jaxgd raises and warns of."""

import difflib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxgd._core.result import Result

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_CHOICES = 30  # that a message lists, when none is close to what was asked for


class JaxgdError(Exception):
    """The base of every error that jaxgd raises on purpose."""


class InputError(JaxgdError, ValueError):
    """An argument cannot be used. The message names it, with the row and column at fault."""


class NoOptimumError(JaxgdError):
    """The objective has no finite minimum, so there is nothing to estimate."""


class ConvergenceError(JaxgdError):
    """The solver diverged, stalled or ran out of steps. `result` holds the run up to there."""

    def __init__(self, message: str, result: "Result | None" = None) -> None:
        super().__init__(message)
        self.result = result


class FitWarning(UserWarning):
    """The fit is optimal, but some coefficients cannot be read in the usual way."""


def warn(message: str) -> None:
    """Warn at the user's line."""
    warnings.warn(message, FitWarning, skip_file_prefixes=(_PACKAGE_FOLDER,))


@contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Wrap the import of an optional library, so that a failure says which extra to install."""
    try:
        yield
    except ImportError as error:
        library = (error.name or extra).split(".")[0]
        raise ImportError(f'{feature} needs {library}: pip install "jaxgd[{extra}]"') from None


def listed(items: Iterable[str], most: int = 12) -> str:
    """Return the first few items with commas between, and the number of the others."""
    items = list(items)
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def suggestion(word: object, known: Iterable[object]) -> str:
    """Return the end of a message about an unknown name: the closest known one, or else a list of them."""
    by_lower = {str(name).lower(): name for name in known}
    if close := difflib.get_close_matches(str(word).lower(), by_lower, 1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"there are: {listed(map(str, by_lower.values()), _MOST_CHOICES)}"
