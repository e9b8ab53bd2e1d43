"""What jaxgd raises and warns of."""

import os
import warnings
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
        warnings.warn(message, FitWarning, skip_file_prefixes=(os.path.dirname(__file__),))  # type: ignore
    except TypeError:  # Python 3.11
        warnings.warn(message, FitWarning, stacklevel=2)
