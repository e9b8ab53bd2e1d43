"""What a run gives back."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from jaxgd.arrays import Array


class Status(IntEnum):
    """Why a run ended."""

    RUNNING = 0
    CONVERGED = 1
    LOCAL_MINIMUM = 2  # converged, on an objective that was seen not to be convex
    LIMIT = 3  # converged, but for coefficients whose best value is infinite
    MAX_STEPS = 4
    STALLED = 5
    DIVERGED = 6
    UNBOUNDED = 7
    BAD_START = 8

    def __str__(self) -> str:
        return self.name.lower()


class History(NamedTuple):
    """Row 0 is the start, and row k the state after k steps."""

    value: Array
    optimality: Array  # the relative gap for Newton; the gradient's norm for the other solvers
    params: Any  # None when there are too many to keep


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of a minimisation."""

    params: Any
    value: float
    status: Status
    message: str
    steps: int
    history: History = field(repr=False)

    @property
    def converged(self) -> bool:
        """Whether `params` is optimal, to a tolerance that does not depend on units."""
        return (self.status >= Status.CONVERGED) & (self.status <= Status.LIMIT)
