"""The training data of a curve. Near the fit it is a linear model, whose X is the Jacobian."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.errors import JaxgdError
from jaxgd._core.tiered import tiered
from jaxgd._design.blocks import Data
from jaxgd._fitting.nonlinear_inputs import box
from jaxgd._fitting.nonlinear_remedies import descend
from jaxgd._fitting.spec import Spec
from jaxgd._inference.estimation import Estimation
from jaxgd._inference.resampling import Resampling
from jaxgd._inference.training_data import TrainingData, entry_names
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.penalties import Penalties
from jaxgd._solvers.run import Settings

_REFIT_GAP = 1e-10  # the tolerance of a fit to a resample, which needs fewer digits than the fit itself


@dataclass(repr=False)
class CurveTrainingData(TrainingData):
    """What `fit_curve` keeps for a summary."""

    objective: CurveObjective
    weights: np.ndarray | None  # as the user gave them

    def linear(self) -> tuple[Spec, np.ndarray]:
        """Return the linear model whose coefficients are moves from the fit, and so are zero there."""
        x = self.run.params
        eta, jacobian = map(np.asarray, _linearised(self.objective, x))
        if np.isnan(jacobian).any():
            eta, jacobian = map(np.asarray, _linearised(replace(self.objective, differenced=True), x))
        data = Data(jacobian.T, self.objective.y, self.weights, offset=eta)
        layout = Layout.shared(n_features=len(x), n_outputs=1, n_extras=0, intercept=False)
        penalties = Penalties(bounds=self._bounds_on_moves())
        spec = Spec(data, self.objective.loss, layout, np.zeros(0), penalties=penalties)
        return spec, np.zeros(len(x))

    def _bounds_on_moves(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the bounds of the parameters that have ended at one, less the fit; None if none has."""
        x = self.run.params
        lower, upper = (side[:, None] - x[:, None] for side in box(self.objective.traits.penalty, len(x)))
        binding = (lower == 0) | (upper == 0)
        if not binding.any():
            return None
        return np.where(binding, lower, -np.inf), np.where(binding, upper, np.inf)

    def names(self, contrasts: bool) -> list[str]:
        """Return each parameter's path in the user's pytree, such as "decay.rate" or "params[0]"."""
        packing = self.objective.function.packing
        names = []
        for path, leaf in jax.tree.leaves_with_path(packing.unpack(self.run.params)):
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            if not stem or isinstance(path[0], jax.tree_util.SequenceKey):
                stem = f"params{jax.tree_util.keystr(path)}"
            names += entry_names(stem, leaf.shape)
        return names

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
