"""What is reported of a point, whichever route proposed it.

`judge` is pure, and is written for `backend.namespace`, so it gives the same verdict on the host and
inside `jit`. It reads a solver's `Diagnostics`. Most points pass on those alone. A doubtful one is
examined further: a linear model's for separation, and any other function's for a plateau.
"""

from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from jaxgd._core.backend import Array, Flag, Scalar, namespace
from jaxgd._core.result import Status
from jaxgd._solvers.base import Diagnostics


class Finding(Enum):
    """Something that is wrong with a point, or in doubt."""

    BAD_START = auto()  # the objective is not finite there
    UNFINISHED = auto()  # the gap is still too large
    LOW_CURVATURE = auto()  # some parameter has little curvature of its own
    SINGULAR = auto()  # or none that the Hessian resolves: the columns are collinear, or nearly
    STALE_HESSIAN = auto()  # the gap was measured with a Hessian from too far away
    UNSETTLED = auto()  # the gap is small, but the steps are long or shrink slowly
    FADED_AT_START = auto()  # a warm start lay where some curvature had already gone
    SEPARATION = auto()  # some rows can be predicted perfectly, so some parameters are best infinite
    COMPLETE_SEPARATION = auto()  # all can
    UNBOUNDED = auto()  # the objective falls, or at least never stops falling, as the parameters move off
    LOWER_POINT = auto()  # the point is an inflection
    PLATEAU = auto()  # some parameter has no effect there
    CANCELLATION = auto()  # the parameters have run off along a valley, until their effects cancel beyond resolving
    NO_DERIVATIVE = auto()  # some parameter acts only through jumps


_NO_OPTIMUM = (Finding.COMPLETE_SEPARATION, Finding.UNBOUNDED)
_NO_MINIMUM = (Finding.LOWER_POINT, Finding.PLATEAU, Finding.CANCELLATION, Finding.NO_DERIVATIVE)


class Candidate(NamedTuple):
    """A point that a route proposes, in the solver's coordinates."""

    x: Array
    value: Scalar
    status: Status | Array  # CONVERGED if its gap passed `convergence.is_optimal`; else why the solver stopped
    diagnostics: Diagnostics

    @property
    def is_optimal(self) -> Flag:
        return np.True_ & (self.status == Status.CONVERGED)


class Examination(NamedTuple):
    """What was found at a candidate."""

    findings: dict[Finding, Flag]
    parameters: Array  # marks those that a separation, a plateau or the like concerns
    restart: Array  # the point to go on from, after SEPARATION or LOWER_POINT
    is_convex: Flag  # as far as was seen
    is_at_limit: Flag  # separation has been proved, now or before


class Examiner(Protocol):
    """The checks that suit a kind of objective."""

    def examine(self, candidate: Candidate) -> Examination: ...


class Verdict(NamedTuple):
    """The status to report if nothing more is done, and the reasons."""

    status: Array
    examination: Examination

    def has(self, *findings: Finding) -> Flag:
        """Return whether any of these was found."""
        found: Flag = np.False_
        for finding in findings:
            found = found | self.examination.findings.get(finding, np.False_)
        return found

    @property
    def is_clean(self) -> Flag:
        """Whether the point is optimal with nothing in doubt."""
        return ~self.has(*Finding)


def judge(candidate: Candidate, examiner: Examiner) -> Verdict:
    """Return the verdict on a candidate."""
    xp = namespace(candidate.x, candidate.status)
    examination = examiner.examine(candidate)
    status = xp.asarray(candidate.status, np.int32)
    findings = {
        Finding.BAD_START: status == Status.BAD_START,
        Finding.UNFINISHED: (status == Status.MAX_STEPS) | (status == Status.STALLED),
    }
    verdict = Verdict(status, examination._replace(findings=findings | examination.findings))

    if_optimal = xp.where(examination.is_convex, Status.CONVERGED, Status.LOCAL_MINIMUM)
    if_optimal = xp.where(examination.is_at_limit, Status.LIMIT, if_optimal)
    status = xp.where(candidate.is_optimal, if_optimal, status)
    status = xp.where(verdict.has(*_NO_MINIMUM), Status.STALLED, status)
    status = xp.where(verdict.has(*_NO_OPTIMUM), Status.UNBOUNDED, status)
    return verdict._replace(status=status.astype(np.int32))
