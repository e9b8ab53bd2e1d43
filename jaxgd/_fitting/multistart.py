"""Many starts: where they lie, how they run together, and which minima they share."""

import itertools
import numbers
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Status
from jaxgd._fitting.nonlinear import FEW, Nonlinear, choose_solver, is_flat, smoothed, with_exact_hessian
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.function import flatten
from jaxgd._solvers.batched import drive_many
from jaxgd._solvers.convergence import certify
from jaxgd._solvers.run import Outcome, Settings

MAX_STARTS = 100_000
BATCH_TOL = 1e-9  # enough to tell minima apart; the best is then finished on its own
BATCH_STEPS = 300  # of Newton; a start that is still going by then is finished only if it leads


def place(starts: Any, init: np.ndarray, packing: Packing, box: tuple[np.ndarray, np.ndarray], seed: int) -> np.ndarray:
    """The starts as rows. A number of them begins with `init`, and the rest form a Latin hypercube."""
    if not isinstance(starts, numbers.Number):
        return np.clip(_given(starts, packing), *box)
    if isinstance(starts, bool) or not isinstance(starts, numbers.Integral) or not 1 <= int(starts) <= MAX_STARTS:
        raise InputError(f"starts must be a whole number from 1 to {MAX_STARTS:,}, or a list of points; not {starts!r}")
    random, count, (lower, upper) = np.random.default_rng(seed), int(starts) - 1, box
    strata = random.permuted(np.tile(np.arange(count), (len(init), 1)), axis=1).T
    quantiles = np.array([NormalDist().inv_cdf((k + 0.5) / count) for k in range(count)])
    about = init + 1.5 * np.where(init == 0, 1, np.abs(init)) * quantiles[strata]
    with np.errstate(invalid="ignore"):
        about = np.where(about < lower, 2 * lower - about, np.where(about > upper, 2 * upper - about, about))
        inside = lower + (upper - lower) * (strata + random.random(strata.shape)) / max(count, 1)
    return np.vstack([init, np.clip(np.where(np.isfinite(upper - lower), inside, about), lower, upper)])


def _given(starts: Any, packing: Packing) -> np.ndarray:
    if isinstance(starts, dict) or not hasattr(starts, "__len__") or not 1 <= len(starts) <= MAX_STARTS:
        raise InputError(f"starts must be a number, or a list of 1 to {MAX_STARTS:,} points shaped like init")
    if isinstance(starts, np.ndarray) and flatten("starts[0]", starts[0])[1] == packing:
        return flatten("starts", starts)[0].reshape(len(starts), -1)
    rows = [flatten(f"starts[{index}]", start) for index, start in enumerate(starts)]
    for index, (_, each) in enumerate(rows):
        if each != packing:
            raise InputError(f"starts[{index}] is not shaped like init")
    return np.array([flat for flat, _ in rows])


def run_all(objective: Nonlinear, starts: np.ndarray, settings: Settings) -> list[Outcome]:
    solver, tol = choose_solver(objective, starts.shape[1], settings), max(settings.tol, BATCH_TOL)
    limit = settings.budget(solver) if settings.max_steps is not None or not solver.uses_hessian else BATCH_STEPS
    if solver.uses_hessian and isinstance(objective, CurveObjective) and is_flat(objective, starts[0]):
        objective, solver = smoothed(objective, starts[0])
    with ProgressBar(settings.progress, len(starts)) as bar:
        state, records, reached = drive_many(solver, objective, starts, limit, tol, settings.to_the_end, bar)
    outcomes, exact = [], with_exact_hessian(objective)
    for index, record in enumerate(records):
        status = Status(int(state.status[index]))
        if status <= Status.STALLED and reached[index]:
            status = Status.CONVERGED
            if not solver.uses_hessian:  # a small gradient may be a saddle's
                verdict = certify(exact, state.params[index], tol, starts.shape[1] <= FEW)
                status = Status.CONVERGED if verdict.escape is None else Status.STALLED
        status = Status.MAX_STEPS if status == Status.RUNNING else status
        outcomes.append(Outcome(state.params[index], float(state.value[index]), status, record, None))
    return outcomes


class Basin(NamedTuple):
    best: Outcome
    members: list[int]


def basins(objective: Nonlinear, outcomes: list[Outcome], starts: np.ndarray) -> list[Basin]:
    """The distinct minima, lowest first."""
    ends = sorted((index for index, each in enumerate(outcomes) if each.converged), key=lambda i: outcomes[i].value)
    if not ends:
        return []
    first = np.array([each.records[0, 0] for each in outcomes])
    typical_fall = np.median(first[np.isfinite(first)]) - outcomes[ends[0]].value
    extent = np.ptp(starts, axis=0)
    found: list[Basin] = []
    for index in ends:
        end = outcomes[index]
        level = 1e-6 * min(abs(end.value), abs(typical_fall)) + 1e-12 * (abs(typical_fall) + abs(end.value))
        equals = [basin for basin in found[-50:] if end.value - basin.best.value <= level]
        close = 1e-3 * (extent + np.abs(end.params))
        apart = np.abs(np.reshape([basin.best.params for basin in equals], (-1, len(close))) - end.params)
        match = next(itertools.compress(equals, (apart <= close).all(1)), None)
        # Two ends of one flat valley have no ridge between them.
        for basin in equals[:1] if match is None else []:
            between = (end.params + share * (basin.best.params - end.params) for share in (0.382, 0.707))
            if all(evaluate(objective, point).value <= end.value + level for point in between):
                match = basin
        if match is None:
            found.append(Basin(end, [index]))
        else:
            match.members.append(index)
    return found


def leader_settings(settings: Settings, leader: Outcome) -> Settings:
    """What is left of the user's steps, for finishing the leading start."""
    if settings.max_steps is None:
        return settings
    return replace(settings, max_steps=settings.max_steps - len(leader.records) + 1)
