"""The summary of a minimum, reading the function as a negative log-likelihood: the inverse of its Hessian."""

from dataclasses import dataclass

import numpy as np

from jaxgd._core.errors import InputError, listed
from jaxgd._core.jit import double_precision
from jaxgd._core.nonsmooth import L1
from jaxgd._core.protocols import evaluate
from jaxgd._core.summary import Summary
from jaxgd._core.tolerances import NEGLIGIBLE_SHARE
from jaxgd._fitting.augmented_lagrangian import with_lagrangian
from jaxgd._inference.estimation import SummaryOptions, blank_out, require_room_for_covariance
from jaxgd._inference.inverse import invert
from jaxgd._inference.tabulation import wald
from jaxgd._inference.training_data import require_valid
from jaxgd._io.types import UserData
from jaxgd._objectives.added_terms import Lagrangian, rows_and_changes
from jaxgd._objectives.function import FunctionObjective
from jaxgd._solvers.run import Run

_VALUE_DRIFT = 1e3  # times its rounding: how far the value may differ when it is evaluated again


def binding_normals(lagrangian: Lagrangian, x: np.ndarray) -> np.ndarray:
    """Return the gradient of each constraint that binds, as rows."""
    return np.asarray(rows_and_changes(lagrangian, x, np.eye(len(x)))[1]).T[lagrangian.binding()]


@dataclass(repr=False)
class FunctionData:
    """What `minimize` keeps for a summary."""

    objective: FunctionObjective
    run: Run
    latest: Summary | None = None

    def summarise(
        self, *, cov: str | None, clusters: UserData, level: float, counts: bool, replicates: int, seed: int
    ) -> Summary:
        """Return a new summary, and keep it as `latest`. The arguments are those of `Model.summary`."""
        require_valid(SummaryOptions(cov, clusters, level, counts, replicates, seed))
        if cov not in (None, "classical", "none") or clusters is not None or counts:
            raise InputError(
                "a function has no rows, so it has only classical errors. fit and fit_curve have the others"
            )
        x = self.run.params
        names = self.objective.function.packing.labels()
        notes = [] if cov == "none" else self._obstacles()
        covariance = None
        if cov != "none" and not notes:
            with double_precision(), np.errstate(all="ignore"):
                covariance, notes = self._covariance(names)
        stderr = np.full(len(x), np.nan) if covariance is None else np.sqrt(covariance.diagonal())
        tests = wald(x, stderr, np.inf, (1 - level) / 2)
        self.latest = Summary(
            names,
            x.copy(),
            stderr,
            tests.pvalue,
            tests.ends[0],
            tests.ends[1],
            cov="none" if covariance is None else "classical",
            level=float(level),
            rows=0,
            dropped=0,
            notes=[f"The function's value is {self.run.value:.10g}.", *notes],
            pvalue_is_bound=tests.pvalue_is_bound,
            covariance=covariance,
        ).with_correlations_noted()
        return self.latest

    def _obstacles(self) -> list[str]:
        if not self.run.converged:
            return ["The run has not converged, so it has no standard errors."]
        has_kinks = any(isinstance(term, L1) for term in self.objective.traits.penalty.terms)
        return ["No formula for standard errors is valid after a penalty with kinks."] if has_kinks else []

    def _covariance(self, names: list[str]) -> tuple[np.ndarray, list[str]]:
        """Return the inverse of the Lagrangian's Hessian, along the bounds and constraints that bind; and notes."""
        x = self.run.params
        require_room_for_covariance(len(x))
        objective = self.objective
        normals = None
        if objective.added.lagrangian is not None and self.run.multipliers is not None:
            lagrangian = objective.added.lagrangian.plain(self.run.multipliers)
            objective = with_lagrangian(objective, lagrangian)
            normals = binding_normals(lagrangian, x)
        found = evaluate(objective, x, hessian=True)
        assert found.hessian is not None and self.run.diagnostics is not None
        allowed = _VALUE_DRIFT * float(found.rounding + self.run.diagnostics.gap) + float(found.noise or 0)
        if normals is not None:
            allowed += _VALUE_DRIFT * float(self.run.diagnostics.rounding)
        if not abs(float(found.value) - self.run.value) <= allowed:
            raise InputError("the data has changed since the run, so its standard errors cannot be found; run it again")

        penalty = objective.traits.penalty
        fixed, held = np.asarray(penalty.fixed(x)), np.asarray(penalty.active(x))
        hessian = np.asarray(found.hessian)
        inverse = invert(hessian, ~held, normals=normals)
        moves = np.abs(inverse.flat) * np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
        undetermined = (moves > NEGLIGIBLE_SHARE * moves.max(axis=1, keepdims=True)).any(axis=0)
        notes = ["Standard errors: the inverse Hessian, reading the function as a negative log-likelihood."]
        if normals is not None and len(normals):
            notes.append("They are for moves along the constraints that bind.")
        if objective.added.custom is not None:
            notes.append("The penalty counts as part of the function.")
        for marked, sentence in (
            (fixed, "Fixed, and so not estimated: {}."),
            (held & ~fixed, "At a bound, where the other errors take it to be fixed: {}."),
            (inverse.determined, "Set by the constraints alone: {}."),
            (undetermined, "The function does not determine {}."),
        ):
            if marked.any():
                notes.append(sentence.format(listed(np.compress(marked, names))))
                blank_out(inverse.matrix, marked)
        return inverse.matrix, notes
