"""A function or a curve under constraints, by the method of multipliers (Nocedal and Wright, section 17.3).

Each round minimises the augmented Lagrangian within the bounds, under the usual verdict, and then sets each multiplier
m to m + w r. That makes the gradient of the plain Lagrangian zero. So the KKT conditions hold once the residuals r are
zero too, which is judged against the change in each row that the parameters' own size makes. No test depends on units.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import all_finite
from jaxgd._core.errors import InputError
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Status, has_failed
from jaxgd._fitting.cost_model import AUTODIFF_HESSIAN_LIMIT
from jaxgd._objectives.added_terms import NO_WEIGHT, Lagrangian, rows_and_changes
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.flat import Flat
from jaxgd._objectives.function import FunctionObjective
from jaxgd._solvers.run import Run, Settings

type Nonlinear = FunctionObjective | CurveObjective
# A weight is at first one of these, times the objective's scale over the square of its row's. Under a weak one, a round
# may end where a violated row has no gradient, and no later round can leave. So the next is then tried from the start.
_FIRST_WEIGHTS = (1e2, 1e5, 1e8)
_GROWTH = 10
_MOST_WEIGHT = 1e16
_ENOUGH_FALL = 0.1  # of a residual in one round, or its weight grows
_MOST_ROUNDS = 60
_MOST_RUNAWAYS = 6  # rounds that go far from the constraints, before the objective is taken to have no minimum
_RUNAWAY = 1e3  # times the largest relative residual at the start of a round, or 1
# Relative residuals: the aim, the most that is accepted when rounding stops its fall, and a clear violation.
_AIM = 1e-13
_ACCEPTED = 1e-9
_VIOLATED = 1e-6
# Large weights make a round's own rounding large, so beyond this one the Lagrangian's gradient is checked as well.
_TRUSTED_WEIGHT = 1e6
_STATIONARY = 1e-6
_START_SHARE = 1e-2  # of its size at the start, that a row's size always counts
_PROBES = 4  # random moves, which measure the rows without their Jacobian


def with_lagrangian[N: Nonlinear](objective: N, lagrangian: Lagrangian | None) -> N:
    """Return the objective with this in place of its own."""
    return replace(objective, added=replace(objective.added, lagrangian=lagrangian))


class _Rows(NamedTuple):
    """The constraints at a point."""

    values: np.ndarray
    sizes: np.ndarray  # about how much each changes when each parameter changes by `extent`

    @classmethod
    def at(cls, lagrangian: Lagrangian, x: np.ndarray, extent: np.ndarray) -> "_Rows":
        moves = np.random.default_rng(0).standard_normal((_PROBES, len(x))) * extent
        values, changes = map(np.asarray, rows_and_changes(lagrangian, x, moves))
        return cls(values, np.sqrt(np.mean(np.nan_to_num(changes, posinf=0, neginf=0) ** 2, 0)))

    def violations(self, lagrangian: Lagrangian) -> np.ndarray:
        return np.abs(self.values - np.clip(self.values, lagrangian.lower, lagrangian.upper))


def _scale(objective: Nonlinear, x: np.ndarray, extent: np.ndarray) -> float:
    """Return about how much the objective changes when each parameter changes by `extent`; 1 if it is constant."""
    found = evaluate(objective, x, hessian=len(x) <= AUTODIFF_HESSIAN_LIMIT)
    bend = np.asarray(objective.hvp(x, extent)) if found.hessian is None else found.hessian.diagonal() * extent
    change = float(np.nan_to_num((np.abs(found.gradient) + np.abs(bend)) * extent, posinf=0).sum())
    return change if change > NO_WEIGHT**0.5 else 1.0


class _Search:
    """The multipliers and the weights, and the point that the last good round reached."""

    def __init__(self, objective: Nonlinear, lagrangian: Lagrangian, start: np.ndarray, weight: float) -> None:
        self.objective = objective
        self.x = start
        self.lagrangian = lagrangian.plain(np.zeros(len(lagrangian.lower)))
        self.unconstrained = with_lagrangian(objective, self.lagrangian)
        self._first_extent = np.where(start == 0, 1, np.abs(start))
        rows = _Rows.at(self.lagrangian, start, self._first_extent)
        if not all_finite(rows.values):
            names = lagrangian.names.of(~np.isfinite(rows.values))
            raise InputError(f"the value of {names} is not finite at the starting point; start where it is")
        violations = rows.violations(lagrangian)
        self._first_sizes = np.where(rows.sizes + violations > 0, rows.sizes + violations, 1)
        scale = _scale(self.unconstrained, start, self._first_extent)
        self._unit_weights = scale / self._first_sizes**2
        self.lagrangian = replace(self.lagrangian, weights=weight * self._unit_weights)
        self._last_residuals = violations / self._first_sizes
        self.residuals = self.violations = self._last_residuals  # these two are relative to the rows' present sizes
        functions = [part for part in lagrangian.parts if isinstance(part, Flat)]
        self.rounding = max([0.0, *(each.accuracy.rounding(start) + each.accuracy.noise**2 for each in functions)])

    @property
    def weight(self) -> float:
        """The largest weight, in its own unit."""
        return float((self.lagrangian.weights / self._unit_weights).max())

    def _extent(self, x: np.ndarray) -> np.ndarray:
        return np.abs(x) + _START_SHARE * np.minimum(self._first_extent, np.abs(x).max() or np.inf)

    def has_run_away(self, run: Run) -> bool:
        """Return whether the objective fell faster than the weights could hold it back."""
        if has_failed(run.status):
            return True
        violations = _Rows.at(self.lagrangian, run.params, self._first_extent).violations(self.lagrangian)
        return not (violations / self._first_sizes).max() <= _RUNAWAY * max(1, self._last_residuals.max())

    def stiffen(self) -> None:
        self.lagrangian = replace(self.lagrangian, weights=self.lagrangian.weights * _GROWTH**2)

    def advance(self, x: np.ndarray) -> None:
        """Update the multipliers at a round's minimum, and the weights of the rows that are slow to be met."""
        old = self.lagrangian
        rows = _Rows.at(old, x, self._extent(x))
        residuals = np.asarray(old.residuals(rows.values))
        multipliers = np.where(old.is_active(rows.values), old.multipliers + old.weights * residuals, 0)
        sizes = rows.sizes + np.abs(rows.values)
        sizes = np.maximum(sizes, _ACCEPTED**0.5 * self._first_sizes)  # a row's gradient may vanish at the solution
        self.x = x
        self.residuals = np.abs(residuals) / sizes
        self.violations = rows.violations(old) / sizes
        progress = np.abs(residuals) / self._first_sizes
        is_slow = (progress > _ENOUGH_FALL * self._last_residuals.max()) & (self.residuals > _AIM)
        self.lagrangian = replace(old, multipliers=multipliers, weights=np.where(is_slow, _GROWTH, 1) * old.weights)
        self._last_residuals = progress

    def is_stationary(self) -> bool:
        """Return whether the plain Lagrangian's gradient is negligible, where the weights leave that in doubt."""
        if self.weight <= _TRUSTED_WEIGHT:
            return True
        plain = with_lagrangian(self.objective, self.lagrangian.plain(self.lagrangian.multipliers))
        residual = plain.traits.penalty.subgradient(self.x, evaluate(plain, self.x).gradient)
        extent = self._extent(self.x)
        return bool(np.abs(residual) @ extent <= _STATIONARY * _scale(self.unconstrained, self.x, extent))


def descend_within_constraints(
    objective: Nonlinear,
    start: np.ndarray,
    settings: Settings,
    descend: Callable[[Nonlinear, np.ndarray, Settings], Run],
) -> Run:
    """Return the run from `start` to a constrained minimum. `descend` minimises each round's objective."""
    assert objective.added.lagrangian is not None
    for weight in _FIRST_WEIGHTS:
        search = _Search(objective, objective.added.lagrangian, start, weight)
        run = _rounds(search, settings, descend)
        if run.status != Status.INFEASIBLE or not objective.added.lagrangian.is_nonlinear.any():
            break
    return run


def _rounds(search: _Search, settings: Settings, descend: Callable[[Nonlinear, np.ndarray, Settings], Run]) -> Run:
    runs = list[Run]()
    runaways = 0
    has_steps = True
    for _ in range(_MOST_ROUNDS):
        left = None if settings.max_steps is None else settings.max_steps - sum(len(run.records) - 1 for run in runs)
        run = descend(with_lagrangian(search.objective, search.lagrangian), search.x, replace(settings, max_steps=left))
        runs.append(run)
        has_steps = left is None or len(run.records) <= left
        if has_steps and search.has_run_away(run):
            runaways += 1
            if runaways > _MOST_RUNAWAYS:
                return run
            search.stiffen()
            continue
        before = search.residuals.max()
        search.advance(run.params)
        residual = search.residuals.max()
        has_stopped_falling = _ENOUGH_FALL * before < residual <= max(_ACCEPTED, search.rounding)
        if residual <= max(_AIM, settings.tol) or has_stopped_falling or search.weight > _MOST_WEIGHT or not has_steps:
            break
    return _joined(search, runs, settings, has_steps)


def _joined(search: _Search, runs: list[Run], settings: Settings, has_steps: bool) -> Run:
    """Return the rounds as one run, with the objective's own value and the status of the KKT conditions."""
    run = runs[-1]
    lagrangian = search.lagrangian
    records = np.concatenate([runs[0].records, *(each.records[1:] for each in runs[1:])])
    records[-1, 0] = evaluate(search.unconstrained, search.x).value
    records[-1, 2:] = search.x[: records.shape[1] - 2]
    run = run._replace(
        params=search.x,
        value=float(records[-1, 0]),
        records=records,
        method=f"augmented Lagrangian with {run.method}",
        multipliers=np.asarray(lagrangian.multipliers),
    )
    is_met = search.residuals.max() <= max(_ACCEPTED, search.rounding, settings.tol)
    if run.converged and is_met and search.is_stationary():
        is_curved = (lagrangian.is_nonlinear & (lagrangian.lower == lagrangian.upper)).any()
        is_local = is_curved or any(each.status == Status.LOCAL_MINIMUM for each in runs)
        return run._replace(status=Status.LOCAL_MINIMUM if is_local else run.status)
    if not has_steps:
        return run._replace(status=Status.MAX_STEPS)
    if (is_violated := search.violations > max(_VIOLATED, search.rounding)).any():
        is_certain = not lagrangian.is_nonlinear[is_violated].any()
        advice = "" if is_certain else " If that is so only near this start, try another, or starts=N."
        return run._replace(status=Status.INFEASIBLE, cause=lagrangian.names.unmet(is_violated) + advice)
    cause = "The gradients of the active constraints may vanish there, or depend on each other."
    return run._replace(status=Status.STALLED, cause=cause) if run.converged else run
