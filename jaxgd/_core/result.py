"""What a run gives back."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core.backend import Array, Flag, PyTree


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
    INFEASIBLE = 9  # the constraints cannot be met
    STOPPED = 10  # by a callback

    def __str__(self) -> str:
        return self.name.lower()


def has_converged(status: Status | Array) -> Flag:
    """Return whether a status, which may be traced, says that the point is optimal."""
    return np.False_ | (status == Status.CONVERGED) | (status == Status.LOCAL_MINIMUM) | (status == Status.LIMIT)


def has_failed(status: Status | Array) -> Flag:
    """Return whether a status, which may be traced, says that the run left no point to go on from."""
    return np.False_ | ((status >= Status.DIVERGED) & (status <= Status.INFEASIBLE))


class History(NamedTuple):
    """Row 0 is the start, and row k the state after k steps."""

    value: np.ndarray
    optimality: np.ndarray  # the relative gap for Newton; the gradient's norm for the other solvers
    params: PyTree  # None when there are too many to keep


class Minimum(NamedTuple):
    """One of the distinct minima that several starts found."""

    params: PyTree
    value: float
    starts: list[int]  # the starts that reached it, as indices into `Result.runs`


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of a minimisation. Inside a JAX transformation its numbers are arrays, with no history."""

    params: PyTree
    value: float
    status: Status
    message: str
    steps: int
    history: History | None = field(repr=False)
    method: str = field(default="", kw_only=True)  # the route that was taken, in words
    # For each row of the constraints in turn, such that the gradient plus their sum with the rows' gradients is zero.
    multipliers: np.ndarray | None = field(default=None, repr=False, kw_only=True)
    # With many starts: the distinct minima, lowest first, and each start's own run.
    minima: list[Minimum] = field(default_factory=list, repr=False, kw_only=True)
    runs: list["Result"] = field(default_factory=list, repr=False, kw_only=True)

    @property
    def converged(self) -> bool | Array:
        """Whether `params` is optimal, to a tolerance that does not depend on units."""
        converged = has_converged(self.status)
        return bool(converged) if isinstance(converged, np.bool_) else converged


def register(cls: type, *fixed: str, omitted: tuple[str, ...] = ()) -> None:
    """Let a result leave `jit` and `vmap`. The `fixed` fields are not arrays, and pass as they are."""
    arrays = [each.name for each in fields(cls) if each.name not in (*fixed, *omitted)]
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

    values: dict[str, object] = field(compare=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.values))


register(Result, "message", "method", "minima", "runs")
