"""The training data of a curve. Near the fit it is a linear model, whose X is the Jacobian."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.constraints import Polyhedron, RowNames
from jaxgd._core.errors import JaxgdError
from jaxgd._core.summary import Summary
from jaxgd._core.tiered import tiered
from jaxgd._design.blocks import Data
from jaxgd._fitting.descent import descend
from jaxgd._fitting.nonlinear_inputs import box
from jaxgd._fitting.spec import Spec
from jaxgd._inference.estimation import Estimation
from jaxgd._inference.function_data import binding_normals
from jaxgd._inference.resampling import Resampling
from jaxgd._inference.training_data import TrainingData
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.penalties import Penalties
from jaxgd._solvers.run import Settings

_PRESSED = 1e7  # the change in the logarithm of a mean, per relative change in the parameters
_REFIT_GAP = 1e-10  # the tolerance of a fit to a resample, which needs fewer digits than the fit itself


@dataclass(repr=False)
class CurveTrainingData(TrainingData):
    """What `fit_curve` keeps for a summary."""

    objective: CurveObjective
    weights: np.ndarray | None  # as the user gave them, or from sigma
    penalties: Penalties  # with no bounds or constraints

    def linear(self) -> tuple[Spec, np.ndarray]:
        """Return the linear model whose coefficients are moves from the fit, which loses no digits.

        Under a penalty they are the parameters themselves, which is what it is a function of.
        """
        x = self.run.params
        eta, jacobian = map(np.asarray, _linearised(self.objective, x))
        if np.isnan(jacobian).any():
            eta, jacobian = map(np.asarray, _linearised(replace(self.objective, differenced=True), x))
        coef = x if self.penalties.shrinks else np.zeros(len(x))
        # A mean that is pressed against zero is a constraint that binds. Its terms cancel, so its logarithm is steep.
        is_pressed = self.objective.has_log_link & (np.abs(x) @ np.abs(jacobian) > _PRESSED)
        of_means = jacobian.T[is_pressed]
        jacobian = np.where(is_pressed, 0, jacobian) if len(of_means) else jacobian
        data = Data(jacobian.T, self.objective.y, self.weights, offset=eta - coef @ jacobian if coef.any() else eta)
        layout = Layout.shared(n_features=len(x), n_outputs=1, n_extras=0, intercept=False)
        penalties = replace(
            self.penalties, bounds=self._binding_bounds(coef), constraints=self._binding_constraints(coef, of_means)
        )
        return Spec(data, self.objective.loss, layout, np.zeros(0), penalties=penalties), coef

    def _binding_bounds(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the bounds that the fit has ended at, as ones that `coef` is at; None if there are none."""
        x = self.run.params
        at_lower, at_upper = (side == x for side in box(self.objective.traits.penalty, len(x)))
        if not (at_lower | at_upper).any():
            return None
        return np.where(at_lower, coef, -np.inf)[:, None], np.where(at_upper, coef, np.inf)[:, None]

    def _binding_constraints(self, coef: np.ndarray, of_means: np.ndarray) -> Polyhedron | None:
        """Return the tangents of the constraints that bind, through `coef`. `of_means` are further normals."""
        normals = of_means
        side = np.full(len(of_means), -1.0)  # -1 at a lower limit, 1 at an upper one, and 0 for an equality
        if self.objective.added.lagrangian is not None and self.run.multipliers is not None:
            lagrangian = self.objective.added.lagrangian.plain(self.run.multipliers)
            is_equality = lagrangian.lower == lagrangian.upper
            normals = np.vstack([normals, binding_normals(lagrangian, self.run.params)])
            side = np.r_[side, np.where(is_equality, 0, np.sign(lagrangian.multipliers))[lagrangian.binding()]]
        if not len(normals):
            return None
        lower = np.where(side > 0, -np.inf, normals @ coef)
        upper = np.where(side < 0, np.inf, normals @ coef)
        return Polyhedron(normals, lower, upper, RowNames(("constraints",), (len(normals),)))

    def names(self, contrasts: bool) -> list[str]:
        """Return each parameter's path in the user's pytree."""
        return self.objective.function.packing.labels()

    def annotated(self, summary: Summary) -> Summary:
        return summary.with_correlations_noted()

    def offset_is_known(self) -> bool:
        """Return False: the offset is the fitted curve."""
        return False

    def refit(self, estimation: Estimation, resampling: Resampling) -> Iterator[np.ndarray]:
        """Yield the parameters for each resample; NaN where the fit fails."""
        start = self.run.params
        settings = Settings(None, None, _REFIT_GAP, progress=False)
        for each in map(resampling.draw, range(estimation.options.replicates)):
            try:
                run = descend(replace(self.objective.for_many_fits(), weights=each / each.sum()), start, settings)
            except JaxgdError:
                run = None
            yield run.params if run is not None and run.converged else start * math.nan


@tiered
def _linearised(objective: CurveObjective, x: Array) -> tuple[Array, Array]:
    return objective.linearised(x)
