"""The training data of a linear model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxgd._fitting.spec import Spec
from jaxgd._inference import refitting
from jaxgd._inference.training_data import TrainingData, entry_names
from jaxgd._io.tables.encoding import Encoding


@dataclass(repr=False)
class LinearTrainingData(TrainingData):
    """What a linear fit keeps for a summary."""

    spec: Spec
    encoding: Encoding | None

    def linear(self) -> tuple[Spec, np.ndarray]:
        """Return the model as it was fitted, and its flat parameters."""
        return self.spec, self.run.params

    def names(self, contrasts: bool) -> list[str]:
        """Return the names of the intercepts, the coefficients and the extras."""
        layout = self.spec.layout
        names = ["Intercept"] if layout.intercept else []
        if self.encoding is None:
            names += [f"x{column}" for column in range(layout.n_features)]
        else:
            names += map(str, self.encoding.names)
        if layout.n_outputs > 1:
            outputs = self._output_names(contrasts)
            names = [f"{name} ({output})" for name in names for output in outputs]
        for extra in self.spec.loss.extras:
            names += entry_names(extra.name, extra.shape)
        return names

    def _output_names(self, contrasts: bool) -> list[str]:
        """Return a name for each output, or for each one's difference from the first."""
        labels = list(range(self.spec.layout.n_outputs)) if self.classes is None else self.classes.tolist()
        if contrasts:
            return [f"{label} vs {labels[0]}" for label in labels[1:]]
        return [f"{label}" for label in labels]

    def has_constant(self) -> bool:
        """Return whether the model has an intercept."""
        return self.spec.layout.intercept

    def refit(self, weights: Iterable[np.ndarray], bandwidth: float) -> Iterator[np.ndarray]:
        """Yield the flat parameters for each vector of weights; NaN for those that it leaves undetermined."""
        return refitting.refit(self.spec.in_memory(), self.run.params, bandwidth, weights, self.dependent)
