"""The evidence behind a curve. Near the fit it is a linear model, whose X is the Jacobian."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.errors import JaxgdError
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Data
from jaxgd._fitting.nonlinear import descend
from jaxgd._fitting.nonlinear_inputs import box
from jaxgd._fitting.spec import Spec
from jaxgd._inference.training_data import TrainingData
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.layout import Layout
from jaxgd._solvers.run import Settings


@dataclass(repr=False)
class CurveTrainingData(TrainingData):
    objective: CurveObjective
    weights: np.ndarray | None  # as the user gave them

    def linear(self) -> tuple[Spec, np.ndarray]:
        x = self.outcome.params
        eta, columns = map(np.asarray, _linearised(self.objective, x))
        if np.isnan(columns).any():
            eta, columns = map(np.asarray, _linearised(replace(self.objective, differenced=True), x))
        data = Data(columns.T, self.objective.y, self.weights, eta)
        layout = Layout(len(x), 1, 0, intercept=False)
        # The linear model's coefficients are moves from the fit, and so are its bounds.
        lower, upper = (side[:, None] - x[:, None] for side in box(self.objective.goal.penalty, len(x)))
        binding = (lower == 0) | (upper == 0)
        bounds = (np.where(binding, lower, -np.inf), np.where(binding, upper, np.inf)) if binding.any() else None
        return Spec(data, self.objective.loss, layout, np.zeros(0), bounds=bounds), np.zeros(len(x))

    def names(self, contrasts: bool) -> list[str]:
        packing = self.objective.function.packing
        names = []
        for path, leaf in jax.tree.leaves_with_path(packing.unpack(self.outcome.params)):
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            stem = (
                stem
                if stem and not isinstance(path[0], jax.tree_util.SequenceKey)
                else f"params{jax.tree_util.keystr(path)}"
            )
            names += [f"{stem}{list(place) or ''}" for place in np.ndindex(leaf.shape)]
        return names

    def offset_is_known(self) -> bool:
        return False

    def refit(self, weights: Iterable[np.ndarray], width: float) -> Iterator[np.ndarray]:
        start, settings = self.outcome.params, Settings(None, None, 1e-10, progress=False)
        for each in weights:
            try:
                outcome = descend(replace(self.objective, weights=each / each.sum()), start, settings)
            except JaxgdError:
                outcome = None
            yield outcome.params if outcome and outcome.converged else start * math.nan


@jit
def _linearised(objective: CurveObjective, x: Array) -> tuple[Array, Array]:
    return objective.linearised(x)
