"""Choosing a covariance, and taking the sums over the rows for it."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxgd._core.errors import InputError, listed
from jaxgd._fitting.collinearity import with_independent_columns
from jaxgd._fitting.coordinates import to_solver
from jaxgd._fitting.planner import placed
from jaxgd._fitting.problem import Problem
from jaxgd._inference import kinks
from jaxgd._inference.inverse import SINGULAR, invert
from jaxgd._inference.moments import Moments
from jaxgd._io.tables.reading import read_clusters
from jaxgd._io.types import UserData
from jaxgd._objectives.layout import Layout

if TYPE_CHECKING:
    from jaxgd._inference.training_data import TrainingData

KINDS = ("classical", "robust", "cluster", "bootstrap")
MOST_PARAMETERS = 8192  # for a covariance, which is a dense matrix
_BYTES_PER_ENTRY = 8
_BYTES_PER_GB = 1e9
_KINK_PROBE = 1 / 8  # of the first bandwidth: how far on each side of the fit to look for a jump in the slope
_REFIT_BANDWIDTH = 1 / 2  # of the first bandwidth: where smoothing starts in a fit to a resample
_SINGULAR_AT_A_LIMIT = 1e-9  # an unbounded coefficient's curvature has faded, but not to rounding
_ILL_CONDITIONED = 1e-7  # below this eigenvalue, an inverse would keep fewer than nine digits
_ROUNDING = 16 * np.finfo(float).eps  # of a prediction, relative to its terms; the solvers resolve a quarter of it
_MOST_ROUNDING = 1e-8  # however large nearly dependent columns make the terms, a larger residual is real
_VALUE_DRIFT = 1e-6  # the share by which the objective may differ when it is evaluated again
_LEAST_VALUE_SCALE = 1e-12  # of the mean y^2; it leaves room for rounding when an exact fit's value is about 0


class SummaryOptions(NamedTuple):
    """The arguments of `Model.summary`."""

    cov: str | None
    clusters: UserData
    level: float
    counts: bool
    replicates: int
    seed: int


class CovarianceEstimate(NamedTuple):
    """The covariance of the reported parameters, with positive ones as logarithms."""

    note: str  # how it was found
    covariance: np.ndarray | None = None
    freedom: float | np.ndarray = np.inf  # of Student's t
    draws: np.ndarray | None = None  # the bootstrap's fits, as rows


def blank_out(covariance: np.ndarray, marked: np.ndarray) -> None:
    """Set the marked rows and columns to NaN, in place."""
    covariance[marked] = np.nan
    covariance[:, marked] = np.nan


def geometric_means(freedom: np.ndarray | np.float64) -> np.ndarray:
    """Return the geometric mean of each pair of degrees of freedom, which is what their covariance has."""
    return np.sqrt(np.multiply.outer(freedom, freedom))


class Estimation:
    """One request for a summary: the covariance that is valid for it, and the sums that this needs.

    Attributes:
        cov: the kind of covariance in use, which is not the one asked for if that is not valid.
        flat: the flat parameters at the fit. `x` is the same point in the solver's coordinates.
        fixed: marks the flat parameters that equal bounds fix.
        determined: marks those that equality constraints do.
        held: marks those that were not estimated, being fixed or redundant.
        unknown: marks those that have no standard error, which include the `held`.
        inverted: marks those that `inverse`, the inverse Hessian, covers.
        totals: the sums over the rows that `Moments` names.
        rows: the number of observations.
        bandwidth: where smoothing starts in a refit, for a loss with a kink; else 0.
        window: the half-width of Powell's kernel, if that gives the Hessian. See `kinks`.
        window_rows: then the number of its rows that each parameter rests on.
        notes: for the summary, added to as the work goes on.
    """

    def __init__(self, training_data: "TrainingData", options: SummaryOptions, accelerator: jax.Device | None) -> None:
        _require_same_checksum(training_data)
        self.training_data = training_data
        self.options = options
        self.loss = training_data.loss
        self.accelerator = accelerator
        spec, self.flat = training_data.linear()
        self.spec = placed(spec, accelerator)
        self.cov = options.cov or self._default_cov()
        if self.cov != "none":
            require_room_for_covariance(self.spec.layout.n_params)
        self.problem = Problem.of(self.spec)
        penalties = self.spec.penalties
        self.penalised = penalties.shrinks
        # Only differences between classes can be estimated, and it is usual to give them from the first.
        self.contrasts = self.problem.data.is_shift_invariant and not self.penalised and penalties.is_unconstrained
        self.names = training_data.names(self.contrasts)
        self.notes: list[str] = []
        self.bandwidth = 0.0
        self.window: float | None = None
        self.window_rows = np.zeros(0)
        self.fixed, at_a_bound = self._bounded()
        self.determined = np.zeros(len(self.flat), bool)
        self.singular = _SINGULAR_AT_A_LIMIT if training_data.unbounded else SINGULAR
        self.clusters = self._read_clusters()
        self._settle_cov(at_a_bound)
        if self.bandwidth > 0 and self.cov != "bootstrap":
            if self._has_settled_window():
                return
            self._use_bootstrap("for a loss with a kink, with so few distinct rows near it")
        self._measure()

    def _measure(self) -> None:
        """Take the sums, and invert the Hessian if it is needed."""
        self._take_sums()
        self._require_same_value()
        if self.kernel.matrices:
            self._invert_information()

    def _default_cov(self) -> str:
        if self.options.clusters is not None:
            return "cluster"
        return "classical" if self.loss.likelihood else "robust"

    def _read_clusters(self) -> np.ndarray | None:
        """Return the number of each row's cluster, which is -1 for a row that does not count; or None."""
        spec = self.spec
        if self.options.clusters is None:
            return None
        if spec.is_streamed:
            raise InputError("clusters need all the rows in memory")
        return read_clusters(self.options.clusters, self.training_data.table, spec.n_samples, spec.data.weights)

    def _bounded(self) -> tuple[np.ndarray, bool]:
        """Mark the parameters that equal bounds fix, and say whether any other has ended at a bound."""
        layout = self.spec.layout
        if self.spec.penalties.bounds is None:
            return np.zeros(layout.n_params, bool), False
        lower, upper = self.spec.penalties.bounds
        coef = layout.coefficients(self.flat)
        fixed = lower == upper
        binding = ((coef == lower) | (coef == upper)) & ~fixed
        return layout.per_coefficient(fixed, elsewhere=False), bool(binding.any())

    def _settle_cov(self, at_a_bound: bool) -> None:
        """Change `cov` to one that is valid for this fit, and note why."""
        if not self.training_data.run.converged:
            self.cov = "none"
            self.notes.append("The fit has not converged, so it has no standard errors.")
        if self.cov == "none":
            return
        self.bandwidth = self._kink_bandwidth()
        obstacle = self._obstacle(at_a_bound)
        if obstacle is not None and self.cov != "bootstrap":
            self._use_bootstrap(obstacle)

    def _use_bootstrap(self, obstacle: str) -> None:
        self.cov = "bootstrap"
        self.window = None
        self.notes.append(f"No formula is valid {obstacle}, so the bootstrap is used.")

    def _has_settled_window(self) -> bool:
        """Widen Powell's kernel until each parameter rests on enough of its rows. Return whether one does that."""
        asked = self.cov
        self.cov = "robust" if asked == "classical" else asked
        x = to_solver(self.problem.model, self.flat)
        for window in kinks.windows(self.problem, x, self.bandwidth, self.options.counts):
            self.window = window
            self._measure()
            self.window_rows = kinks.effective_rows(self.problem, self.kernel, self.inverse.matrix)
            if not len(self.inverse.flat) and (self.unknown | (self.window_rows >= kinks.FEWEST_ROWS)).all():
                if asked == "classical":
                    self.notes.append("A loss with a kink has no classical errors, so robust ones are given.")
                return True
        return False

    def _kink_bandwidth(self) -> float:
        """Return the bandwidth at which refits start smoothing; 0 if the loss has no kink near the fit."""
        if not self.spec.may_kink():
            return 0.0
        x = to_solver(self.problem.model, self.flat)
        bandwidth = self.problem.first_bandwidth(x)
        if 0 < bandwidth < np.inf and kinks.has_kink(self.problem, x, _KINK_PROBE * bandwidth):
            return _REFIT_BANDWIDTH * bandwidth
        return 0.0

    def _obstacle(self, at_a_bound: bool) -> str | None:
        """Return the end of the sentence "No formula is valid ...", or None if one is."""
        layout = self.spec.layout
        if self.bandwidth > 0 and layout.n_outputs + layout.n_extras > 1:
            return "for a loss with a kink and several outputs or extra parameters"
        if self.spec.penalties.has_kinks:
            return "after L1" if self.spec.penalties.l1 is not None else "after a penalty with kinks"
        constraints = self.problem.model.traits.penalty.polyhedron
        if constraints is not None:
            is_active = constraints.active(to_solver(self.problem.model, self.flat))
            if (is_active & ~constraints.is_equality).any():
                return "where an inequality binds"
        return "at a bound" if at_a_bound else None

    def _needed_matrices(self) -> tuple[str, ...]:
        if self.cov == "none":
            return ()
        if self.cov == "bootstrap" and not self._unpenalised_columns().any():
            return ()
        return ("information", "scores") if self.cov == "robust" else ("information",)

    def _take_sums(self) -> None:
        """Make a pass over the rows, on the columns of the current `problem`."""
        self.x = to_solver(self.problem.model, self.flat)
        self.kernel = Moments.of(self, self._needed_matrices())
        self._products, self.totals = self.problem.rows.sum_blocks(self.kernel, self.problem.scaling)
        self.rows = self.totals["weight" if self.options.counts else "rows"]
        self.held, self.unknown = self._set_aside(self.problem.dependent or self.training_data.dependent)

    def matrix(self, name: str) -> np.ndarray:
        """Return the weighted mean over the rows of their "information", or of the outer products of their "scores"."""
        return self.spec.layout.matrix(self._products[name], self.totals[name]) / self.totals["weight"]

    def information_of_first_output(self) -> np.ndarray:
        """Return the "information" that the first output would have if every column entered it."""
        layout = self.spec.layout
        shared = Layout.shared(layout.n_features, layout.n_outputs, layout.n_extras, layout.intercept)
        first = slice(0, shared.coef.stop, shared.n_outputs)
        matrix = shared.matrix(self._products["information"], self.totals["information"])
        return matrix[first, first] / self.totals["weight"]

    def _unpenalised_columns(self) -> np.ndarray:
        return np.asarray(self.spec.penalties.unshrunk_columns(self.spec.layout.n_features))

    def _invert_information(self, may_change_columns: bool = True) -> None:
        """Invert the Hessian, on better conditioned columns if it needs them."""
        layout = self.spec.layout
        self.inverted = ~self.held
        if self.cov == "bootstrap":  # a resample without a level's rows shows its noise, if a penalty sends it to zero
            self.inverted &= layout.per_column(self._unpenalised_columns(), elsewhere=True)
        hessian = self.problem.model.with_penalty_hessian(self.matrix("information"), self.x)
        self.inverse = invert(np.asarray(hessian), self.inverted, self.singular, self._equalities())
        self.determined = self.inverse.determined
        if self.inverse.least < _ILL_CONDITIONED and may_change_columns and not self.training_data.unbounded:
            kept = [column for column in range(layout.n_features) if column not in self.training_data.dependent]
            if independent := with_independent_columns(self.problem, least_pivot=1, first=kept):
                self.problem = independent
                self._take_sums()
                self._invert_information(may_change_columns=False)

    def _equalities(self) -> np.ndarray | None:
        """Return the normals of the equality constraints, in the solver's coordinates."""
        constraints = self.problem.model.traits.penalty.polyhedron
        return None if constraints is None else constraints.matrix[constraints.is_equality]

    def _require_same_value(self) -> None:
        """Catch a change that the checksum misses: to a few cells of a large array, or to one that the loss reads."""
        totals = self.totals
        model = self.problem.model
        run = self.training_data.run
        mean_loss = totals["value"] / totals["weight"]
        value = mean_loss + model.smooth_penalty(self.x)[0] + model.traits.penalty.value(self.x)
        y_squared = totals["y^2"] + totals["weight"] * self.kernel.level**2
        scale = (totals["size"] + _LEAST_VALUE_SCALE * y_squared) / totals["weight"]
        from_rounding = totals["|slope|"] @ self.rounding / totals["weight"]  # all there is to an exact fit at a kink
        is_same = abs(value - run.value) <= _VALUE_DRIFT * (scale + abs(value)) + from_rounding
        if run.converged and not is_same:
            raise _changed("")

    @cached_property
    def rank(self) -> float:
        """The number of parameters that were estimated; NaN if a penalty leaves it unknown.

        With a ridge it is the trace of the hat matrix, and with a lasso the number that are not zero.
        """
        if self.cov in ("bootstrap", "none"):
            return self._counted_rank()
        trace = float(self._rank_by_parameter.sum())
        rank = trace if self.penalised else round(trace)
        n_faded = len(self.inverse.flat) if self.training_data.unbounded else 0
        return rank + n_faded

    @cached_property
    def _rank_by_parameter(self) -> np.ndarray:
        """The diagonal of H^-1 times the information, whose trace is that of the hat matrix."""
        return np.sum(self.inverse.matrix * self.matrix("information"), axis=1)

    def _counted_rank(self) -> float:
        """Return `rank` without a Hessian, by counting parameters."""
        layout = self.spec.layout
        penalties = self.spec.penalties
        is_group_lasso = penalties.l1 is not None and penalties.groups is not None
        if penalties.l2 is not None or penalties.custom is not None or is_group_lasso:
            return np.nan
        estimated = ~self.held
        if penalties.l1 is not None:
            estimated &= (self.flat != 0) | layout.per_column(penalties.l1 == 0, elsewhere=True)
        rank = int(np.count_nonzero(estimated))
        if (equalities := self._equalities()) is not None and equalities[:, estimated].any():
            rank -= int(np.linalg.matrix_rank(equalities[:, estimated]))
        if self.problem.data.is_shift_invariant:  # a shift of all the outputs changes nothing
            by_output = estimated[: layout.coef.stop].reshape(-1, layout.n_outputs)
            rank -= int(np.count_nonzero(by_output.all(axis=1)))
        return rank

    @cached_property
    def freedom_by_output(self) -> np.ndarray:
        """n - k for each output. Those that each have their own target are separate regressions, each with its k."""
        y = self.spec.data.y
        layout = self.spec.layout
        n_outputs = layout.n_outputs
        has_own_targets = len(y) == n_outputs if isinstance(y, tuple) else y.shape[1:] == (n_outputs,)
        if not has_own_targets or self.totals.get("coupling"):
            return np.full(n_outputs, self.rows - self.rank, float)
        if layout.is_shared or self.cov in ("bootstrap", "none"):
            return np.full(n_outputs, self.rows - self.rank / n_outputs)
        ranks = np.bincount(layout.places[1], self._rank_by_parameter[: layout.coef.stop], n_outputs)
        return self.rows - (ranks if self.penalised else ranks.round())

    @property
    def residual_freedom(self) -> np.float64:
        """n - k, for the output that has least."""
        return self.freedom_by_output.min()

    @property
    def freedom_by_parameter(self) -> np.ndarray | np.float64:
        """n - k for each flat parameter's output; one number if that is the same for all."""
        layout = self.spec.layout
        if not np.ptp(self.freedom_by_output) > 0:
            return self.residual_freedom
        return np.r_[self.freedom_by_output[layout.places[1]], np.full(layout.n_extras, self.residual_freedom)]

    @property
    def is_dispersed(self) -> bool:
        """Whether the loss is a negative log-likelihood only up to a scale, which the residuals must give."""
        likelihood = self.loss.likelihood
        if self.training_data.known_errors is not None:
            return False
        return likelihood.dispersed if likelihood else self.spec.loss_is_quadratic()

    @property
    def uses_residuals(self) -> bool:
        """Whether the standard errors take the size of the noise from the residuals."""
        return self.cov != "classical" or self.is_dispersed

    @property
    def dispersion(self) -> np.ndarray:
        """Pearson's chi-squared over its degrees of freedom, as a matrix with a row and a column for each output."""
        if not self.residual_freedom > 0:
            return self.totals["pearson"] * np.nan
        dispersion = self.totals["pearson"] / geometric_means(self.freedom_by_output)
        return 0 * dispersion if self.is_exact else dispersion

    @cached_property
    def rounding(self) -> np.ndarray:
        """The rounding error of each output's linear predictor, from the size of the terms that add up to it."""
        scaling = self.problem.scaling
        intercept, coef, _ = self.spec.layout.split(np.abs(self.training_data.run.params))
        terms = intercept + (np.abs(scaling.centre) + 1 / scaling.inv_scale) @ coef
        size = np.sqrt(self.totals["eta^2"] / self.totals["weight"])
        if self.loss.mean is not None:  # a relative error in the mean is an absolute one in its logarithm
            size = size + 1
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
        """Return the entries of the summary: the flat parameters, or their differences from the first class."""
        if not self.contrasts:
            return flat
        layout = self.spec.layout
        outputs = flat[..., : layout.coef.stop].reshape(*flat.shape[:-1], -1, layout.n_outputs)
        differences = (outputs[..., 1:] - outputs[..., :1]).reshape(*flat.shape[:-1], -1)
        return np.concatenate([differences, flat[..., layout.coef.stop :]], axis=-1)

    def _set_aside(self, dependent: Mapping[int, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Mark the parameters that are held as redundant or fixed, and those that have no standard error."""
        layout = self.spec.layout
        coef = layout.coefficients(self.training_data.run.params)
        redundant_columns = np.zeros(layout.n_features, bool)
        arbitrary_columns = np.zeros(layout.n_features, bool)
        unknown = np.zeros(layout.n_params, bool)
        unknown[[index for index in self.training_data.unbounded if index >= layout.coef.start]] = True
        for column, others in dependent.items():
            redundant_columns[column] = True
            if coef[column].any():  # the others' values are then arbitrary too, and so are the intercepts
                arbitrary_columns[others] = True
                unknown[: layout.coef.start] = True
        held = layout.per_column(redundant_columns) | self.fixed
        return held, unknown | layout.per_column(arbitrary_columns) | held


def _require_same_checksum(training_data: "TrainingData") -> None:
    if training_data.checksum is None:
        return
    if changed := training_data.checksum.changed():
        raise _changed(f" ({listed(changed)})")


def require_room_for_covariance(n_params: int) -> None:
    """Refuse a covariance that is too large."""
    if n_params > MOST_PARAMETERS:
        gigabytes = _BYTES_PER_ENTRY * n_params**2 / _BYTES_PER_GB
        raise InputError(
            f"a covariance of {n_params:,} parameters would take {gigabytes:,.1f} GB, several times over; "
            f'the limit is {MOST_PARAMETERS:,} parameters. cov="none" gives the estimates alone'
        )


def _changed(what: str) -> InputError:
    return InputError(f"the data has changed since the fit{what}, so its standard errors cannot be found; fit again")
