"""Choosing a covariance, and taking the sums over the rows for it."""

import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgd._core.errors import InputError, listed
from jaxgd._fitting.collinearity import untangle
from jaxgd._fitting.coordinates import enter
from jaxgd._fitting.problem import Problem
from jaxgd._inference.inverse import SINGULAR, invert
from jaxgd._inference.moments import Moments, has_kink
from jaxgd._io.tables.reading import read_clusters

if TYPE_CHECKING:
    from jaxgd._inference.training_data import TrainingData

KINDS = ("classical", "robust", "cluster", "bootstrap")
MOST_PARAMETERS = 8192
_SINGULAR_AT_A_LIMIT = 1e-9  # an unbounded coefficient's curvature has faded, but not to rounding
_ILL_CONDITIONED = 1e-7  # below this eigenvalue, an inverse would keep fewer than nine digits
_ROUNDING = 16 * np.finfo(float).eps  # of a prediction, relative to its terms; the solvers resolve a quarter of it
_MOST_ROUNDING = 1e-8  # however large nearly dependent columns make the terms, a larger residual is real
_VALUE_DRIFT = 1e-6  # the share by which the objective may differ when it is evaluated again


class SummaryOptions(NamedTuple):
    cov: str | None
    clusters: Any
    level: float
    counts: bool
    replicates: int
    seed: int


class CovarianceEstimate(NamedTuple):
    """On the reported parameters, with positive ones as logarithms."""

    note: str
    covariance: np.ndarray | None = None
    freedom: float = np.inf  # of Student's t
    draws: np.ndarray | None = None


class Estimation:
    """One request for a summary: the covariance that is valid for it, and the sums that this needs."""

    def __init__(self, training_data: "TrainingData", options: SummaryOptions) -> None:
        if changed := training_data.checksum and training_data.checksum.changed():
            raise _changed(f" ({listed(changed)})")
        self.training_data, self.options, self.loss = training_data, options, training_data.loss
        spec, self.flat = training_data.linear()
        self.spec = spec
        self.cov = options.cov or (
            "cluster" if options.clusters is not None else "classical" if self.loss.likelihood else "robust"
        )
        if self.cov != "none" and (size := spec.layout.n_params) > MOST_PARAMETERS:
            raise InputError(
                f"a covariance of {size:,} parameters would take {8 * size**2 / 1e9:,.1f} GB, several times over; "
                f'the limit is {MOST_PARAMETERS:,} parameters. cov="none" gives the estimates alone'
            )
        self.problem = Problem(spec)
        self.penalised = any(each is not None for each in (spec.l1, spec.l2, spec.penalty))
        # Only differences between classes can be estimated, and it is usual to give them from the first.
        self.contrasts = self.problem.shift_free and not self.penalised and spec.bounds is None
        self.names, self.notes, self.width = training_data.names(self.contrasts), list[str](), 0.0
        self.fixed, at_a_bound = self._bounded()
        self.singular = _SINGULAR_AT_A_LIMIT if training_data.unbounded else SINGULAR
        self.clusters = None
        if options.clusters is not None:
            if spec.total:
                raise InputError("clusters need all the rows in memory")
            self.clusters = read_clusters(options.clusters, training_data.table, spec.n_samples, spec.data.weights)
        if not training_data.outcome.converged:
            self.cov = "none"
            self.notes.append("The fit has not converged, so it has no standard errors.")
        elif self.cov != "none" and (obstacle := self._obstacle(at_a_bound)) and self.cov != "bootstrap":
            self.cov = "bootstrap"
            self.notes.append(f"No formula is valid {obstacle}, so the bootstrap is used.")
        self._take_sums()
        self._require_same_value()
        if self.kernel.matrices:
            self._invert_information()

    def _bounded(self) -> tuple[np.ndarray, bool]:
        """Mark the parameters that equal bounds fix, and say whether any other has ended at a bound."""
        layout = self.spec.layout
        if self.spec.bounds is None:
            return np.zeros(layout.n_params, bool), False
        lower, upper = self.spec.bounds
        coef = layout.split(self.flat)[1]
        fixed = lower == upper
        binding = ((coef == lower) | (coef == upper)) & ~fixed
        return layout.join(np.zeros(layout.n_outputs, bool), fixed, np.zeros(layout.n_extras, bool)), bool(
            binding.any()
        )

    def _obstacle(self, at_a_bound: bool) -> str | None:
        if self.spec.may_kink():
            width = self.problem.kink_width(x := enter(self.problem.model, self.flat))
            if 0 < width < np.inf and has_kink(self.problem, x, width / 8):
                self.width = width / 2
                return "for a loss with a kink"
        if self.spec.penalty is not None:
            return "with this penalty"
        return "after L1" if self.spec.l1 is not None else "at a bound" if at_a_bound else None

    def _take_sums(self) -> None:
        matrices: tuple[str, ...] = ("information", "scores") if self.cov == "robust" else ("information",)
        if self.cov == "none" or (self.cov == "bootstrap" and not self._unpenalised_columns().any()):
            matrices = ()
        self.x = enter(self.problem.model, self.flat)
        self.kernel = Moments.of(self, matrices)
        self._products, self.totals = self.problem.rows.sum_blocks(self.kernel, self.problem.model.scaling)
        self.rows = self.totals["weight" if self.options.counts else "rows"]
        self.held, self.unknown = self._set_aside(self.problem.dependent or self.training_data.dependent)

    def matrix(self, name: str) -> np.ndarray:
        """Return the weighted mean over the rows of their "information", or of the outer products of their "scores"."""
        return self.spec.layout.matrix(self._products[name], self.totals[name]) / self.totals["weight"]

    def _unpenalised_columns(self) -> np.ndarray:
        columns = np.full(self.spec.layout.n_features, self.spec.penalty is None)
        for strength in (self.spec.l1, self.spec.l2):
            if strength is not None:
                columns &= strength == 0
        return columns

    def _invert_information(self, may_untangle: bool = True) -> None:
        """Invert the Hessian, on better conditioned columns if it needs them."""
        layout = self.spec.layout
        self.inverted = ~self.held
        if self.cov == "bootstrap":  # a resample without a level's rows shows its noise, if a penalty sends it to zero
            self.inverted &= layout.per_column(self._unpenalised_columns(), True)
        hessian = self.problem.model.with_quadratic(self.matrix("information"))
        self.inverse = invert(hessian, self.inverted, self.singular)
        if self.inverse.least < _ILL_CONDITIONED and may_untangle and not self.training_data.unbounded:
            first = [column for column in range(layout.n_features) if column not in self.training_data.dependent]
            if better := untangle(self.problem, 1, first):
                self.problem = better
                self._take_sums()
                self._invert_information(may_untangle=False)

    def _require_same_value(self) -> None:
        """Catch a change that the checksum misses: to a few cells of a large array, or to one that the loss reads."""
        totals, model, outcome = self.totals, self.problem.model, self.training_data.outcome
        value = totals["value"] / totals["weight"] + model.quadratic(self.x)[0] + model.goal.penalty.value(self.x)
        scale = (totals["size"] + 1e-12 * (totals["y^2"] + totals["weight"] * self.kernel.level**2)) / totals["weight"]
        if outcome.converged and not abs(value - outcome.value) <= _VALUE_DRIFT * (scale + abs(value)):
            raise _changed("")

    @cached_property
    def rank(self) -> float:
        """The number of parameters that were estimated; NaN if a penalty leaves it unknown.

        With a ridge it is the trace of the hat matrix, and with a lasso the number that are not zero.
        """
        spec, layout = self.spec, self.spec.layout
        if self.cov not in ("bootstrap", "none"):
            trace = float(np.sum(self.inverse.matrix * self.matrix("information")))
            faded = len(self.inverse.flat) if self.training_data.unbounded else 0
            return (trace if self.penalised else round(trace)) + faded
        if spec.l2 is not None or spec.penalty is not None or (spec.l1 is not None and spec.groups is not None):
            return np.nan
        estimated = ~self.held
        if spec.l1 is not None:
            estimated &= (self.flat != 0) | layout.per_column(spec.l1 == 0, True)
        rank = int(estimated.sum())
        if self.problem.shift_free:  # a shift of all the outputs changes nothing
            rank -= int(estimated[: layout.coef.stop].reshape(-1, layout.n_outputs).all(axis=1).sum())
        return rank

    @cached_property
    def residual_freedom(self) -> np.float64:
        """n - k. Outputs that each have their own target are separate regressions, and k is that of one."""
        y, outputs = self.spec.data.y, self.spec.layout.n_outputs
        own_targets = not isinstance(y, tuple) and y.shape[1:] == (outputs,) and not self.totals.get("coupling")
        return np.float64(self.rows - self.rank / (outputs if own_targets else 1))

    @property
    def is_dispersed(self) -> bool:
        """Whether the loss is a negative log-likelihood only up to a scale, which the residuals must give."""
        likelihood = self.loss.likelihood
        return likelihood.dispersed if likelihood else self.spec.is_quadratic()

    @property
    def uses_residuals(self) -> bool:
        """Whether the standard errors take the size of the noise from the residuals."""
        return self.cov != "classical" or self.is_dispersed

    @property
    def dispersion(self) -> np.ndarray:
        """Pearson's chi-squared over its degrees of freedom, as a matrix with a row and a column for each output."""
        if not self.residual_freedom > 0:
            return self.totals["pearson"] * np.nan
        return self.totals["pearson"] / self.residual_freedom * (not self.is_exact)

    @cached_property
    def rounding(self) -> np.ndarray:
        """The rounding error of each output's linear predictor, from the size of the terms that add up to it."""
        scaling = self.problem.model.scaling
        intercept, coef, _ = self.spec.layout.split(np.abs(self.training_data.outcome.params))
        terms = intercept + (np.abs(scaling.centre) + 1 / scaling.inv_scale) @ coef
        link = self.loss.mean is not None  # a relative error in the mean is an absolute one in its logarithm
        size = np.sqrt(self.totals["eta^2"] / self.totals["weight"]) + link
        return np.minimum(_ROUNDING * np.maximum(terms, size), _MOST_ROUNDING * size)

    @cached_property
    def is_exact(self) -> bool:
        """Whether the working residuals, slope over curvature, are no larger than rounding."""
        if "curvature" not in self.totals:
            return False
        residual = np.sqrt(self.totals["slope^2"] * self.totals["weight"]) / self.totals["curvature"]
        return bool(np.all(residual <= self.rounding))

    def named(self, reported: np.ndarray) -> str:
        """List the names of the marked entries of the summary."""
        return listed(itertools.compress(self.names, reported))

    def reported_mask(self, flat: np.ndarray) -> np.ndarray:
        """Mark the entries of the summary that involve any of the marked parameters."""
        return np.isnan(self.reported(np.where(flat, np.nan, 0)))

    def reported(self, flat: np.ndarray) -> np.ndarray:
        if not self.contrasts:
            return flat
        layout = self.spec.layout
        outputs = flat[..., : layout.coef.stop].reshape(*flat.shape[:-1], -1, layout.n_outputs)
        differences = (outputs[..., 1:] - outputs[..., :1]).reshape(*flat.shape[:-1], -1)
        return np.concatenate([differences, flat[..., layout.coef.stop :]], axis=-1)

    def _set_aside(self, dependent: dict[int, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """The parameters that are held as redundant or fixed, and those that have no standard error."""
        layout = self.spec.layout
        held, unknown = np.zeros((2, layout.n_params), bool)
        unknown[[index for index in self.training_data.unbounded if index >= layout.coef.start]] = True
        for column, others in dependent.items():
            layout.split(held)[1][column] = True
            if layout.split(self.training_data.outcome.params)[1][
                column
            ].any():  # the others' values are then arbitrary too
                layout.split(unknown)[1][others] = unknown[: layout.coef.start] = True
        held |= self.fixed
        return held, unknown | held


def _changed(what: str) -> InputError:
    return InputError(f"the data has changed since the fit{what}, so its standard errors cannot be found; fit again")
