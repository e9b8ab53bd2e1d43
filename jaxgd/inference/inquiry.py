"""Choosing a covariance, and taking the sums over the rows for it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError
from jaxgd.fitting.coordinates import enter
from jaxgd.fitting.problem import Problem
from jaxgd.inference.moments import Moments, has_kink
from jaxgd.tables.reading import read_clusters

if TYPE_CHECKING:
    from jaxgd.inference.evidence import Evidence

KINDS = ("classical", "robust", "cluster", "bootstrap")
MOST_PARAMETERS = 8192
_MATRICES = {"classical": ("information",), "robust": ("information", "scores"), "cluster": ("information",)}


class Wanted(NamedTuple):
    cov: str | None
    clusters: Any
    level: float
    counts: bool
    replicates: int
    seed: int


class Errors(NamedTuple):
    """On the reported parameters, with positive ones as logarithms."""

    note: str
    covariance: np.ndarray | None = None
    freedom: float = np.inf  # of Student's t
    rank: float = np.nan
    draws: np.ndarray | None = None


class Inquiry:
    """One request for a summary: the covariance that is valid for it, and the sums that this needs."""

    def __init__(self, evidence: "Evidence", options: Wanted) -> None:
        self.evidence, self.options, self.loss = evidence, options, evidence.loss
        spec, self.flat = evidence.linear()
        self.spec = spec
        self.cov = options.cov or (
            "cluster" if options.clusters is not None else "classical" if self.loss.likelihood else "robust"
        )
        if self.cov != "none" and (size := spec.layout.size) > MOST_PARAMETERS:
            raise InputError(
                f"a covariance of {size:,} parameters would take {8 * size**2 / 1e9:,.1f} GB, several times over; "
                f'the limit is {MOST_PARAMETERS:,} parameters. cov="none" gives the estimates alone'
            )
        self.problem = Problem(spec)
        self.penalised = any(each is not None for each in (spec.l1, spec.l2, spec.penalty))
        # Only differences between classes can be estimated, and it is usual to give them from the first.
        self.contrasts = self.problem.shift_free and not self.penalised and spec.bounds is None
        self.names, self.notes, self.width = evidence.names(self.contrasts), list[str](), 0.0
        self.clusters = None
        if options.clusters is not None:
            if spec.total:
                raise InputError("clusters need all the rows in memory")
            self.clusters = read_clusters(options.clusters, evidence.table, spec.count, spec.data.weights)
        if not evidence.outcome.converged:
            self.cov = "none"
            self.notes.append("The fit has not converged, so it has no standard errors.")
        elif self.cov != "none" and (obstacle := self._obstacle()) and self.cov != "bootstrap":
            self.cov = "bootstrap"
            self.notes.append(f"No formula is valid {obstacle}, so the bootstrap is used.")
        self.take_sums()
        self._require_unchanged()

    def _obstacle(self) -> str | None:
        if self.spec.may_kink():
            width = self.problem.kink_width(x := enter(self.problem.model, self.flat))
            if 0 < width < np.inf and has_kink(self.problem, x, width / 8):
                self.width = width / 2
                return "for a loss with a kink"
        if self.spec.penalty is not None:
            return "with this penalty"
        return "after L1" if self.spec.l1 is not None else "at a bound" if self.evidence.at_a_bound() else None

    def take_sums(self) -> None:
        matrices = _MATRICES.get(self.cov, ())
        self.x = enter(self.problem.model, self.flat)
        self.kernel = Moments.of(
            self.problem, self.loss, self.x, matrices, self.options.counts, self.cov == "classical"
        )
        self.products, self.totals = self.problem.rows.sweep(self.kernel, self.problem.model.frame)
        self.rows = self.totals["weight" if self.options.counts else "rows"]

    def _require_unchanged(self) -> None:
        """The fit keeps the user's own arrays, not copies."""
        totals, model = self.totals, self.problem.model
        value = totals["value"] / totals["weight"] + model.quadratic(self.x)[0] + model.goal.penalty.value(self.x)
        scale = (totals["size"] + 1e-12 * (totals["y^2"] + totals["weight"] * self.kernel.level**2)) / totals["weight"]
        if self.evidence.outcome.converged and not abs(value - self.evidence.outcome.value) <= 1e-6 * (
            scale + abs(value)
        ):
            raise InputError("the data has changed since the fit, so its standard errors cannot be found; fit again")

    def reported(self, flat: np.ndarray) -> np.ndarray:
        if not self.contrasts:
            return flat
        layout = self.spec.layout
        outputs = flat[..., : layout.coef.stop].reshape(*flat.shape[:-1], -1, layout.outputs)
        differences = (outputs[..., 1:] - outputs[..., :1]).reshape(*flat.shape[:-1], -1)
        return np.concatenate([differences, flat[..., layout.coef.stop :]], axis=-1)

    def set_aside(self, dependent: dict[int, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """The parameters that are held at zero as redundant, and those that have no standard error."""
        layout = self.spec.layout
        held, unknown = np.zeros((2, layout.size), bool)
        unknown[[index for index in self.evidence.unbounded if index >= layout.coef.start]] = True
        for column, others in dependent.items():
            layout.split(held)[1][column] = True
            if layout.split(self.evidence.outcome.params)[1][column].any():  # the others' values are then arbitrary too
                layout.split(unknown)[1][others] = unknown[: layout.coef.start] = True
        return held, unknown | held
