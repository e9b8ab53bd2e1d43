"""From one start to a minimum of a function or a curve: which supervised searches to make, and which to report."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core.progress import QUIET
from jaxgd._core.result import Status, has_failed
from jaxgd._fitting.augmented_lagrangian import Nonlinear, descend_within_constraints
from jaxgd._fitting.cost_model import AUTODIFF_HESSIAN_LIMIT
from jaxgd._fitting.nonlinear_remedies import supervised
from jaxgd._fitting.verdict import Finding, Verdict
from jaxgd._fitting.zero_counts import descend_with_barrier, needs_barrier
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.function import FunctionObjective
from jaxgd._solvers.lbfgs import LBFGS
from jaxgd._solvers.loop import run_steps
from jaxgd._solvers.run import Run, Settings

_GRADIENT_STEPS = 300  # of L-BFGS, in a further attempt
_LAST_STEPS = 10_000  # of Newton's method after it. Its loop is compiled by then, so a long valley costs little
_SAME_VALUE = 1e-9  # relatively, at the ends of two attempts
_DEGENERATE_PIVOT = 1e-6
_NEGLIGIBLE_VALUE = 1e-20  # of that at the start


def descend(objective: Nonlinear, start: np.ndarray, settings: Settings) -> Run:
    """Return the run from `start` to a minimum, or to the reason that there is none."""
    if isinstance(objective, CurveObjective) and needs_barrier(objective, settings):
        return descend_with_barrier(objective, start, settings, _to_minimum)
    return _to_minimum(objective, start, settings)


def _to_minimum(objective: Nonlinear, start: np.ndarray, settings: Settings) -> Run:
    if objective.added.lagrangian is not None:
        with np.errstate(all="ignore"):
            return descend_within_constraints(objective, start, settings, lambda *args: supervised(*args)[0])
    best = _Outcome(*supervised(objective, start, settings))
    is_cheap = len(start) <= AUTODIFF_HESSIAN_LIMIT and not objective.is_adaptive
    if isinstance(objective, FunctionObjective) and settings.are_defaults and is_cheap:
        for attempt in (_with_short_steps, _by_gradients_first):
            if best.is_in_doubt and (other := attempt(objective, start, settings)).improves_on(best):
                best = other.as_local_minimum()
    return best.run


class _Outcome(NamedTuple):
    """Where one way from the start has led."""

    run: Run
    verdict: Verdict

    @property
    def is_in_doubt(self) -> bool:
        """Whether another way might do better.

        Newton's long first steps can land in a valley with no end, or where the function is degenerate: two terms of a
        sum have merged, say, or one has vanished. That leaves a nearly singular Hessian. A minimum of zero is final.
        """
        run = self.run
        if not run.converged:
            return not has_failed(run.status) and not self.verdict.has(Finding.NO_DERIVATIVE)
        is_zero = abs(run.value) <= _NEGLIGIBLE_VALUE * abs(run.records[0, 0])
        assert run.diagnostics is not None
        is_ill_conditioned = (run.diagnostics.pivots < _DEGENERATE_PIVOT * run.diagnostics.diagonal).any()
        is_degenerate = self.verdict.has(Finding.LOW_CURVATURE) | is_ill_conditioned
        return bool(run.status == Status.LOCAL_MINIMUM and is_degenerate and not is_zero)

    def as_local_minimum(self) -> "_Outcome":
        """Return it with the status that is due once another way has ended elsewhere."""
        return self._replace(run=self.run._replace(status=Status.LOCAL_MINIMUM)) if self.run.converged else self

    def improves_on(self, other: "_Outcome") -> bool:
        margin = _SAME_VALUE * abs(other.run.value)
        if self.run.converged and not other.run.converged:
            return self.run.value <= other.run.value + margin
        is_as_sound = self.run.converged or not (other.run.converged or has_failed(self.run.status))
        return is_as_sound and self.run.value < other.run.value - margin


def _with_short_steps(objective: FunctionObjective, start: np.ndarray, settings: Settings) -> _Outcome:
    """Use the trust region of a curve, which starts small and keeps parameters from where they have no effect."""
    cautious = replace(objective, own_traits=replace(objective.traits, may_have_plateaus=True))
    return _Outcome(*supervised(cautious, start, settings))


def _by_gradients_first(objective: FunctionObjective, start: np.ndarray, settings: Settings) -> _Outcome:
    """L-BFGS keeps nearer to the path of steepest descent, and Newton's method then finishes."""
    state, pieces = run_steps(LBFGS(), objective, LBFGS().init(start), _GRADIENT_STEPS, 0.0, QUIET)
    found = _Outcome(*supervised(objective, np.asarray(state.params), replace(settings, max_steps=_LAST_STEPS), start))
    run = found.run._replace(
        records=np.concatenate([np.concatenate(pieces)[:-1], found.run.records]),
        method=f"L-BFGS, then {found.run.method}",
    )
    return found._replace(run=run)
