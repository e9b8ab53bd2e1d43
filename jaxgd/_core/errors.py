"""What jaxgd raises and warns of."""

import difflib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class JaxgdError(Exception):
    """The base of every error that jaxgd raises on purpose."""


class InputError(JaxgdError, ValueError):
    """An argument cannot be used. The message names it, with the row and column at fault."""


class NoOptimumError(JaxgdError):
    """The objective has no finite minimum, so there is nothing to estimate."""


class ConvergenceError(JaxgdError):
    """The solver diverged, stalled or ran out of steps. `result` holds the run up to there."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class FitWarning(UserWarning):
    """The fit is optimal, but some coefficients cannot be read in the usual way."""


def warn(message: str) -> None:
    """Warn at the user's line, where Python lets a library skip its own frames."""
    try:
        warnings.warn(message, FitWarning, skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)),))  # type: ignore
    except TypeError:  # Python 3.11
        warnings.warn(message, FitWarning, stacklevel=2)


@contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Around the import of an optional library."""
    try:
        yield
    except ImportError as error:
        library = (error.name or extra).split(".")[0]
        raise ImportError(f'{feature} needs {library}: pip install "jaxgd[{extra}]"') from None


def listed(items: Iterable[str], most: int = 12) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def suggestion(word: Any, known: Iterable) -> str:
    by_lower = {str(name).lower(): name for name in known}
    if close := difflib.get_close_matches(str(word).lower(), by_lower, 1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"there are: {listed(map(str, by_lower.values()), 30)}"
