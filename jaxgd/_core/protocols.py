"""The contract between objectives and solvers: a query goes in, an evaluation comes out."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxgd._core.backend import Array, to_host
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Penalty


class Query(NamedTuple):
    """What a solver wants evaluated next."""

    params: Array
    count: Array  # evaluations so far
    refresh: Array  # the Hessian is worth computing again, even if that is dear
    width: Array  # how far to smooth a loss with kinks

    @classmethod
    def first(cls, params: Array, width: Array = 0) -> "Query":
        return cls(params, np.int32(0), np.False_, params.dtype.type(0) + width)


class Evaluation(NamedTuple):
    value: Array  # with the penalty
    gradient: Array  # without it
    noise: Array  # how much of the value may be rounding
    hessian: Array | None = None
    # An objective may hand back an older Hessian, or one of some rows only. None means exact.
    fresh: Array | None = None
    coverage: Array | None = None
    inexact: Array = 0.0  # the value's further error, when it is a quadrature
    details: Any = None  # for the objective's own `Goal`, and for smoothing


class Goal(Protocol):
    """The light part of an objective. A solver's compiled step takes this and not the data."""

    @property
    def penalty(self) -> Penalty: ...

    @property
    def hessian_cost(self) -> Array:
        """In evaluations."""

    @property
    def convex(self) -> bool:
        """Whether saddles need no looking for."""

    @property
    def wary(self) -> bool:
        """Whether a long step may lower the value and still do harm, by landing on a plateau."""

    @property
    def least_curvature(self) -> Array | None:
        """Per parameter, what a ridge adds to a convex objective's; None if it may not be convex."""

    def room(self, params: Array, evaluation: Evaluation, curve: Callable[[Array], Array]) -> Array:
        """The change in value that tolerances are relative to. `curve` multiplies by the Hessian."""


class Evaluable(Protocol):
    """Enough to run a solver on. Its evaluations may be estimates.

    If they share work, a method `hoisted` may return the same objective with that done.
    """

    @property
    def goal(self) -> Goal: ...

    @property
    def compiled(self) -> bool:
        """Whether this is a pytree that compiled code can evaluate. If not, Python drives it."""

    def evaluate(self, query: Query, hessian: bool) -> Evaluation: ...


class Objective(Evaluable, Protocol):
    def curve(self, params: Array, direction: Array) -> Array:
        """The Hessian times a vector."""


def evaluate(objective: Objective, params: Array, hessian: bool = False, width: float = 0) -> Evaluation:
    """One exact evaluation, as NumPy arrays."""
    query = Query.first(params, width)._replace(refresh=np.True_)
    found = _compiled(objective, query, hessian) if objective.compiled else objective.evaluate(query, hessian)
    return to_host(found)


@partial(jit, static_argnums=2)
def _compiled(objective: Objective, query: Query, hessian: bool) -> Evaluation:
    return objective.evaluate(query, hessian)
