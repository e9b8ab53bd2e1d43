"""The data behind a fit, kept for its `Summary`."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxgd import losses
from jaxgd._core.devices import on_host
from jaxgd._core.errors import InputError
from jaxgd._core.forks import require_working_jax
from jaxgd._core.jit import double_precision
from jaxgd._core.parallel import one_blas_thread
from jaxgd._core.summary import Summary
from jaxgd._design.checksum import Checksum
from jaxgd._fitting.curve_points import KnownErrors
from jaxgd._fitting.spec import Spec
from jaxgd._inference.estimation import KINDS, Estimation, SummaryOptions
from jaxgd._inference.resampling import Resampling
from jaxgd._inference.tabulation import tabulate
from jaxgd._io.tables.columns import Table
from jaxgd._io.types import UserData
from jaxgd._solvers.run import Run

_LEAST_REPLICATES = 10  # that a bootstrap may be asked for


@dataclass(repr=False)
class TrainingData:
    """A fit and the rows that it was made on. A subclass says how the fit is, or is near, a linear model."""

    loss: losses.Loss
    run: Run
    remarks: list[str]  # from the fit's message, which the summary repeats
    checksum: Checksum | None = field(kw_only=True)  # of the user's own arrays
    classes: np.ndarray | None = field(kw_only=True)
    table: Table | None = field(default=None, kw_only=True)
    dropped: int = field(default=0, kw_only=True)  # the number of rows that were left out
    dependent: dict[int, list[int]] = field(default_factory=dict, kw_only=True)  # column: those it depends on
    unbounded: list[int] = field(default_factory=list, kw_only=True)  # flat parameters with no finite best value
    known_errors: KnownErrors | None = field(default=None, kw_only=True)
    latest: Summary | None = field(default=None, kw_only=True)  # kept when the model is saved

    def __repr__(self) -> str:
        return type(self).__name__

    def linear(self) -> tuple[Spec, np.ndarray]:
        """Return the linear model, and its flat parameters at the fit."""
        raise NotImplementedError

    def names(self, contrasts: bool) -> list[str]:
        """Return a name for each entry of the summary. With `contrasts`, classes are compared with the first."""
        raise NotImplementedError

    def has_constant(self) -> bool:
        """Return whether R^2 is about the mean, not zero."""
        return True

    def offset_is_known(self) -> bool:
        """Return whether the offset of `linear` was given, not fitted. R^2 is then that of y less the offset."""
        return True

    def annotated(self, summary: Summary) -> Summary:
        """Return the summary with any notes that this kind of model adds."""
        return summary

    def refit(self, estimation: Estimation, resampling: Resampling) -> Iterator[np.ndarray]:
        """Yield the flat parameters for each of the replicates that were asked for."""
        raise NotImplementedError

    def summarise(
        self, *, cov: str | None, clusters: UserData, level: float, counts: bool, replicates: int, seed: int
    ) -> Summary:
        """Return a new summary, and keep it as `latest`. The arguments are those of `Model.summary`."""
        require_working_jax()
        options = SummaryOptions(cov, clusters, level, counts, replicates, seed)
        require_valid(options)
        with double_precision(), on_host() as accelerator, np.errstate(all="ignore"), one_blas_thread(with_scipy=True):
            self.latest = self.annotated(tabulate(Estimation(self, options, accelerator)))
        return self.latest


def require_valid(options: SummaryOptions) -> None:
    """Refuse options that cannot be used."""
    if options.cov not in (None, "none", *KINDS):
        raise InputError(f"cov must be one of {', '.join(map(repr, KINDS))} or 'none', not {options.cov!r}")
    clusters_are_optional = options.cov in (None, "bootstrap", "none")
    needs_clusters = options.cov == "cluster"
    has_clusters = options.clusters is not None
    if not clusters_are_optional and needs_clusters != has_clusters:
        raise InputError('cov="cluster" needs clusters=, and clusters go only with it or with cov="bootstrap"')
    if not (isinstance(options.level, numbers.Real) and 0 < float(options.level) < 1):
        raise InputError(f"level must be between 0 and 1, as in 0.95, not {options.level!r}")
    if not isinstance(options.replicates, numbers.Integral) or options.replicates < _LEAST_REPLICATES:
        raise InputError(f"replicates must be a whole number, {_LEAST_REPLICATES} or more, not {options.replicates!r}")
