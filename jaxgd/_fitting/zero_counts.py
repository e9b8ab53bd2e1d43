"""A curve that is the mean of counts, some of which are zero.

The loss of a zero count falls all the way to a mean of 0, and is not defined beyond. That is a constraint, which often
binds when a background is slight, and Fisher scoring jams against it. A small count in place of each zero is a
logarithmic barrier for it (Boyd and Vandenberghe, Convex Optimization, section 11.3), and is lowered in stages.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxgd._core.protocols import evaluate
from jaxgd._fitting.augmented_lagrangian import with_lagrangian
from jaxgd._objectives.curve import CurveObjective
from jaxgd._solvers.run import Run, Settings

# What the zeros hold together at each stage, as a share of the least other count. That also bounds the stage's bias.
_TOTALS = (1e-1, 1e-3, 1e-5, 1e-7, 1e-9, 0)
_CENTRED = 1e-3  # the gap at each stage, as a share of one zero's count; the last step then keeps the mean above 0
_LAST_STEPS = 30


def needs_barrier(objective: CurveObjective, settings: Settings) -> bool:
    """Return whether the mean may be pressed against zero, and the steps are ours to choose."""
    return objective.has_log_link and settings.are_defaults and bool(np.any(objective.y) and not np.all(objective.y))


def descend_with_barrier(
    objective: CurveObjective,
    start: np.ndarray,
    settings: Settings,
    descend: Callable[[CurveObjective, np.ndarray, Settings], Run],
) -> Run:
    """Return the run through the stages. The last has the true counts, and is left out if it fails."""
    y = np.asarray(objective.y)
    unit = y[y > 0].min() / np.count_nonzero(y == 0)
    runs = list[Run]()
    for total in _TOTALS:
        # Fisher's curvature is too low at the barrier, and the observed one is safe once the fit is near.
        stage = replace(objective, y=np.where(y == 0, total * unit, y), exact=bool(runs) and total > 0)
        tol = total * _CENTRED / len(y) or settings.tol
        budget = None if total else _LAST_STEPS
        run = descend(stage, runs[-1].params if runs else start, replace(settings, tol=tol, max_steps=budget))
        value = float(evaluate(with_lagrangian(objective, None), run.params).value)
        if (
            not runs
            or (total and np.isfinite(value))
            or (run.converged and value <= runs[-1].value + _TOTALS[-2] * unit)
        ):
            runs.append(run._replace(value=value))
        if not runs[-1].converged:
            break
    records = np.concatenate([runs[0].records, *(each.records[1:] for each in runs[1:])])
    records[-1, 0] = runs[-1].value
    return runs[-1]._replace(records=records)
