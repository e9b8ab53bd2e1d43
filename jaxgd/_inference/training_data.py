"""The data behind a fit, kept for its `Summary`."""

import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgd import losses
from jaxgd._core.errors import InputError
from jaxgd._core.forks import require_working_jax
from jaxgd._core.jit import double_precision
from jaxgd._core.parallel import one_blas_thread
from jaxgd._core.summary import Summary
from jaxgd._design.checksum import Checksum
from jaxgd._fitting.spec import Spec
from jaxgd._inference.estimation import KINDS, Estimation, SummaryOptions
from jaxgd._inference.tabulation import tabulate
from jaxgd._io.tables.columns import Table
from jaxgd._solvers.run import Outcome


@dataclass(repr=False)
class TrainingData:
    """A subclass says how the fit is, or is near, a linear model."""

    loss: losses.Loss
    outcome: Outcome
    remarks: list[str]
    checksum: Checksum | None = field(kw_only=True)  # of the user's own arrays
    classes: np.ndarray | None = field(kw_only=True)
    table: Table | None = field(default=None, kw_only=True)
    dropped: int = field(default=0, kw_only=True)
    dependent: dict[int, list[int]] = field(default_factory=dict, kw_only=True)
    unbounded: list[int] = field(default_factory=list, kw_only=True)
    latest: Summary | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return type(self).__name__

    def linear(self) -> tuple[Spec, np.ndarray]:
        """The model, and its flat parameters at the fit."""
        raise NotImplementedError

    def names(self, contrasts: bool) -> list[str]:
        raise NotImplementedError

    def has_constant(self) -> bool:
        """Whether R^2 is about the mean, not zero."""
        return True

    def offset_is_known(self) -> bool:
        """Whether the offset of `linear` was given, not fitted. R^2 is then that of y less the offset."""
        return True

    def refit(self, weights: Iterable[np.ndarray], width: float) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def summarise(self, **given: Any) -> Summary:
        require_working_jax()
        options = SummaryOptions(**given)
        if options.cov not in (None, "none", *KINDS):
            raise InputError(f"cov must be one of {', '.join(map(repr, KINDS))} or 'none', not {options.cov!r}")
        if (options.cov == "cluster") != (options.clusters is not None) and options.cov not in (
            None,
            "bootstrap",
            "none",
        ):
            raise InputError('cov="cluster" needs clusters=, and clusters go only with it or with cov="bootstrap"')
        if not (isinstance(options.level, numbers.Real) and 0 < float(options.level) < 1):
            raise InputError(f"level must be between 0 and 1, as in 0.95, not {options.level!r}")
        if not isinstance(options.replicates, numbers.Integral) or options.replicates < 10:
            raise InputError(f"replicates must be a whole number, 10 or more, not {options.replicates!r}")
        with double_precision(), np.errstate(all="ignore"), one_blas_thread(with_scipy=True):
            self.latest = tabulate(Estimation(self, options))
        return self.latest
