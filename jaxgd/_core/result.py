"""What a run gives back."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NamedTuple

import jax

from jaxgd._core.backend import Array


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


class Minimum(NamedTuple):
    params: Any
    value: float
    starts: list[int]  # the starts that reached it, as indices into `Result.runs`


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of a minimisation. Inside a JAX transformation its numbers are arrays, with no history."""

    params: Any
    value: float
    status: Status
    message: str
    steps: int
    history: Any = field(repr=False)
    # With many starts: the distinct minima, lowest first, and each start's own run.
    minima: list[Minimum] = field(default_factory=list, repr=False, kw_only=True)
    runs: list["Result"] = field(default_factory=list, repr=False, kw_only=True)

    @property
    def converged(self) -> bool:
        """Whether `params` is optimal, to a tolerance that does not depend on units."""
        return (self.status >= Status.CONVERGED) & (self.status <= Status.LIMIT)


def register(cls: type, *fixed: str, omitted: str = "") -> None:
    """Let a result leave `jit` and `vmap`. The `fixed` fields are not arrays, and pass as they are."""
    arrays = [each.name for each in fields(cls) if each.name not in (*fixed, omitted)]
    jax.tree_util.register_pytree_node(
        cls,
        lambda result: (
            [getattr(result, name) for name in arrays],
            _Fixed({name: getattr(result, name) for name in fixed}),
        ),
        lambda others, values: cls(**dict(zip(arrays, values, strict=True)), **others.values),
    )


@dataclass(frozen=True)
class _Fixed:
    """Compared by their text, because lists and arrays of labels cannot be hashed."""

    values: dict[str, Any] = field(compare=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.values))


register(Result, "message", "minima", "runs")
