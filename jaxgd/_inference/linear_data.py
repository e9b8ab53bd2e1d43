"""The evidence behind a linear model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxgd._fitting.spec import Spec
from jaxgd._inference import refitting
from jaxgd._inference.training_data import TrainingData
from jaxgd._io.tables.encoding import Encoding


@dataclass(repr=False)
class LinearTrainingData(TrainingData):
    spec: Spec
    encoding: Encoding | None

    def linear(self) -> tuple[Spec, np.ndarray]:
        return self.spec, self.outcome.params

    def names(self, contrasts: bool) -> list[str]:
        layout = self.spec.layout
        columns = map(str, self.encoding.names) if self.encoding else (f"x{i}" for i in range(layout.n_features))
        names = [*["Intercept"] * layout.intercept, *columns]
        if layout.n_outputs > 1:
            labels = self.classes.tolist() if self.classes is not None else list(range(layout.n_outputs))
            against = f" vs {labels[0]}" * contrasts
            names = [f"{name} ({label}{against})" for name in names for label in labels[contrasts:]]
        extras = self.spec.loss.extras
        return names + [f"{each.name}{list(place) or ''}" for each in extras for place in np.ndindex(each.shape)]

    def has_constant(self) -> bool:
        return self.spec.layout.intercept

    def refit(self, weights: Iterable[np.ndarray], width: float) -> Iterator[np.ndarray]:
        return refitting.refit(self.spec.in_memory(), self.outcome.params, width, weights, self.dependent)
