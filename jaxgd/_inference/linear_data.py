"""The training data of a linear model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxgd._core.packing import entry_names
from jaxgd._fitting.planner import placed
from jaxgd._fitting.spec import Spec
from jaxgd._inference.estimation import Estimation
from jaxgd._inference.refitting import Refitting
from jaxgd._inference.resampling import Resampling
from jaxgd._inference.training_data import TrainingData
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
        suffixes = [f" ({output})" for output in self._output_names(contrasts)] if layout.n_outputs > 1 else [""]
        names = [f"Intercept{suffix}" for suffix in suffixes] if layout.intercept else []
        columns = [f"x{index}" for index in range(layout.n_features)] if self.encoding is None else self.encoding.names
        if layout.is_shared:
            names += [f"{column}{suffix}" for column in columns for suffix in suffixes]
        else:  # a column's name has its output's
            names += columns
        for extra in self.spec.loss.extras:
            names += entry_names(extra.name, extra.shape)
        return names

    def _output_names(self, contrasts: bool) -> list[str]:
        """Return a name for each output, or for each one's difference from the first."""
        own = self.loss.output_names or range(self.spec.layout.n_outputs)
        labels = list(own) if self.classes is None else self.classes.tolist()
        if contrasts:
            return [f"{label} vs {labels[0]}" for label in labels[1:]]
        return [f"{label}" for label in labels]

    def has_constant(self) -> bool:
        """Return whether the model has an intercept."""
        return self.spec.layout.intercept

    def refit(self, estimation: Estimation, resampling: Resampling) -> Iterator[np.ndarray]:
        """Yield the flat parameters for each resample; NaN for those that it leaves undetermined."""
        count = estimation.options.replicates
        spec = replace(estimation.spec.in_memory(), rows=None, init=self.run.params)
        layout = spec.layout
        # A redundant column is left out, or a refit could share another's change with it, and so halve its spread.
        is_redundant = np.isin(np.arange(layout.n_features), list(self.dependent))
        is_kept = ~is_redundant | layout.coefficients(self.run.params).any(axis=1)
        is_refitted = layout.per_column(is_kept, elsewhere=True)
        if not is_refitted.any():
            yield from np.full((count, layout.n_params), np.nan)
            return
        if not is_kept.all():
            spec = spec.restricted(np.flatnonzero(is_kept), spec.init)
        spec = placed(spec, estimation.accelerator, count)
        dependent = set(np.flatnonzero(is_redundant[is_kept]).tolist())
        for found in Refitting(spec, estimation.bandwidth, resampling, dependent).replicates(count):
            params = np.full(layout.n_params, np.nan)
            params[is_refitted] = found
            yield params
