"""From a fit's data to its `Summary`: which covariance is valid, and what goes with it."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import losses
from jaxgd.descent import Outcome
from jaxgd.design.blocks import Sums
from jaxgd.errors import InputError, listed
from jaxgd.fitting.conditioning import untangle
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Problem, enter
from jaxgd.fitting.survey import sample, smoothing_width
from jaxgd.inference import sandwich
from jaxgd.inference.bootstrap import resamples
from jaxgd.inference.moments import Moments, cluster_scores, has_kink
from jaxgd.observations import traced
from jaxgd.progress import ProgressBar
from jaxgd.summary import Summary
from jaxgd.tables.columns import Table
from jaxgd.tables.reading import read_clusters

KINDS = ("classical", "robust", "cluster", "bootstrap")
MOST_PARAMETERS = 8192
MOST_DRAWN = 50_000_000  # replicates times parameters


class Options(NamedTuple):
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


@dataclass(repr=False)
class Evidence:
    """A subclass says how the fit is, or is near, a linear model."""

    loss: losses.Loss
    outcome: Outcome
    remarks: list[str]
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

    def at_a_bound(self) -> bool:
        raise NotImplementedError

    def refit(self, weights: Iterable[np.ndarray], width: float) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def summarise(self, **given: Any) -> Summary:
        options = Options(**given)
        if options.cov not in (None, "none", *KINDS):
            raise InputError(f"cov must be one of {', '.join(map(repr, KINDS))} or 'none', not {options.cov!r}")
        if (options.cov == "cluster") != (options.clusters is not None) and options.cov not in (None, "bootstrap"):
            raise InputError('cov="cluster" needs clusters=, and clusters go only with it or with cov="bootstrap"')
        if not (isinstance(options.level, numbers.Real) and 0 < float(options.level) < 1):
            raise InputError(f"level must be between 0 and 1, as in 0.95, not {options.level!r}")
        if not isinstance(options.replicates, numbers.Integral) or options.replicates < 10:
            raise InputError(f"replicates must be a whole number, 10 or more, not {options.replicates!r}")
        with jax.enable_x64(True), np.errstate(all="ignore"):
            self.latest = _Inquiry(self, options).summary()
        return self.latest


class _Inquiry:
    def __init__(self, evidence: Evidence, options: Options) -> None:
        self.evidence, self.options, self.loss = evidence, options, evidence.loss
        self.spec, self.flat = spec, _ = evidence.linear()
        self.cov = options.cov or (
            "cluster" if options.clusters is not None else "classical" if self.loss.likelihood else "robust"
        )
        if self.cov != "none" and (size := spec.layout.size) > MOST_PARAMETERS:
            raise InputError(
                f"a covariance of {size:,} parameters would take {8 * size**2 / 1e9:,.1f} GB, several times over; "
                f'the limit is {MOST_PARAMETERS:,} parameters. cov="none" gives the estimates alone'
            )
        self.problem = Problem.of(spec)
        self.penalised = spec.l1 is not None or spec.l2 is not None
        # Only differences between classes can be estimated, and it is usual to give them from the first.
        self.contrasts = bool(self.problem.traits.shift_free) and not self.penalised and spec.bounds is None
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

    def summary(self) -> Summary:
        from scipy import special

        matrices = {"classical": ("information",), "robust": ("information", "scores"), "cluster": ("information",)}
        sums = self._sums(matrices.get(self.cov, ()))
        self.totals = totals = sums.by_row
        self.rows = totals["weight"] if self.options.counts else totals["rows"]
        self._require_unchanged()
        errors = (
            self._by_formula(sums) if sums.totals else self._by_resampling() if self.cov == "bootstrap" else Errors("")
        )

        estimate, tail = self._reported(self.evidence.outcome.params), (1 - self.options.level) / 2
        positive = self._reported(self.spec.positive * 1.0) > 0
        natural = np.where(positive, np.exp(estimate), estimate)
        rate = np.where(positive, natural, 1)
        covariance = None if errors.covariance is None else errors.covariance * rate * rate[:, None]
        spread = np.full(len(estimate), np.nan) if errors.covariance is None else np.sqrt(errors.covariance.diagonal())
        if errors.draws is None:
            ends = estimate + np.outer([1, -1], special.stdtrit(errors.freedom, tail) * spread)
            pvalue = 2 * special.stdtr(errors.freedom, -np.abs(estimate / spread))
        else:
            draws = np.where(np.isnan(spread), 0, errors.draws)
            ends = np.nanquantile(draws, [tail, 1 - tail], axis=0) + 0 * spread
            beyond = np.minimum(np.sum(draws <= 0, 0), np.sum(draws >= 0, 0))
            pvalue = np.minimum(1, 2 * (beyond + 1) / (np.sum(~np.isnan(draws), 0) + 1)) + 0 * spread
        return Summary(
            self.names, natural, spread * rate, np.where(positive, np.nan, pvalue), *np.where(positive, np.exp(ends), ends),
            cov=self.cov, level=float(self.options.level), rows=round(self.rows), dropped=self.evidence.dropped,
            notes=[note for note in (errors.note, *self.notes, *self._meanings(), *self.evidence.remarks) if note],
            covariance=covariance,
            draws=None if errors.draws is None else np.where(positive, np.exp(errors.draws), errors.draws),
            **self._measures(errors.rank),
        )  # fmt: skip

    def _obstacle(self) -> str | None:
        if self.spec.may_kink():
            rows, x = sample(self.spec.data, every_column=True), enter(self.problem.model, self.flat)
            width = float(smoothing_width(self.problem.model, rows, x, jax.tree.leaves(rows.y)[0].std()))
            if 0 < width < np.inf and has_kink(self.problem, x, width / 8):
                self.width = width / 2
                return "for a loss with a kink"
        return "after L1" if self.spec.l1 is not None else "at a bound" if self.evidence.at_a_bound() else None

    def _sums(self, matrices: tuple[str, ...]) -> Sums:
        self.x = enter(self.problem.model, self.flat)
        self.kernel = Moments.of(
            self.problem, self.loss, self.x, matrices, self.options.counts, self.cov == "classical"
        )
        return self.problem.rows.sweep(self.kernel, self.problem.model.frame)

    def _require_unchanged(self) -> None:
        """The fit keeps the user's own arrays, not copies."""
        totals, model = self.totals, self.problem.model
        value = totals["value"] / totals["weight"] + model.quadratic(self.x)[0] + model.goal.penalty.value(self.x)
        scale = (totals["size"] + 1e-12 * (totals["y^2"] + totals["weight"] * self.kernel.level**2)) / totals["weight"]
        if self.evidence.outcome.converged and not abs(value - self.evidence.outcome.value) <= 1e-6 * (
            scale + abs(value)
        ):
            raise InputError("the data has changed since the fit, so its standard errors cannot be found; fit again")

    def _reported(self, flat: np.ndarray) -> np.ndarray:
        if not self.contrasts:
            return flat
        layout = self.spec.layout
        outputs = flat[..., : layout.coef.stop].reshape(*flat.shape[:-1], -1, layout.outputs)
        differences = (outputs[..., 1:] - outputs[..., :1]).reshape(*flat.shape[:-1], -1)
        return np.concatenate([differences, flat[..., layout.coef.stop :]], axis=-1)

    def _set_aside(self, dependent: dict[int, list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """The parameters that are held at zero as redundant, and those that have no standard error."""
        layout = self.spec.layout
        held, unknown = np.zeros((2, layout.size), bool)
        unknown[[index for index in self.evidence.unbounded if index >= layout.coef.start]] = True
        for column, others in dependent.items():
            layout.split(held)[1][column] = True
            if layout.split(self.evidence.outcome.params)[1][column].any():  # the others' values are then arbitrary too
                layout.split(unknown)[1][others] = unknown[: layout.coef.start] = True
        return held, unknown | held

    def _by_formula(self, sums: Sums, untangled: bool = False) -> Errors:
        problem, layout, weight = self.problem, self.spec.layout, self.totals["weight"]
        model, matrices = (
            problem.model,
            {name: problem.model.matrix(sums.totals[name], sums.by_row[name]) / weight for name in sums.totals},
        )
        held, unknown = self._set_aside(problem.dependent or self.evidence.dependent)
        singular = 1e-9 if self.evidence.unbounded else sandwich.SINGULAR
        inverse = sandwich.invert(model.with_quadratic(matrices["information"]), ~held, singular)
        if inverse.least < 1e-7 and not untangled and not self.evidence.unbounded:
            first = [column for column in range(layout.width) if column not in self.evidence.dependent]
            if better := untangle(problem, 1, first):
                self.problem = better
                sums = self._sums(self.kernel.matrices)
                self.totals = sums.by_row
                return self._by_formula(sums, untangled=True)

        rank = float(np.sum(inverse.matrix * matrices["information"]))
        rank = rank if self.penalised else round(rank)
        middle, freedom, note = self._middle(matrices, rank / layout.outputs)
        half = self._reported(problem.leave(inverse.matrix))
        covariance = half.T @ middle @ half
        unknown = self._reported(np.where(unknown | sandwich.undetermined(problem, inverse.flat), np.nan, 0))
        if self.rows <= rank / layout.outputs:
            unknown, note = unknown + np.nan, "There are no more rows than parameters, so no standard errors."
        elif np.isnan(unknown).any() and not (self.evidence.dependent or self.evidence.unbounded):
            named = listed(name for name, gap in zip(self.names, unknown, strict=True) if gap != 0)
            self.notes.append(f"The data does not determine {named}.")
        return Errors(note, covariance + unknown + unknown[:, None], freedom, rank)

    def _middle(self, matrices: dict[str, np.ndarray], rank: float) -> tuple[np.ndarray, float, str]:
        """The variance of the mean loss's gradient, the degrees of freedom, and what to call them."""
        totals, rows, layout = self.totals, self.rows, self.spec.layout
        weight, left, likelihood = totals["weight"], np.float64(self.rows - rank), self.loss.likelihood
        quadratic = not layout.extras and traced(self.spec.loss, self.spec.data.y, self.spec.extras).is_quadratic()
        if self.clusters is not None:
            count = int(self.clusters.max()) + 1
            scores = cluster_scores(self.problem, self.x, self.clusters) * count / (count - 1) * (rows - 1) / left
            return (
                scores / weight**2,
                count - 1,
                f"Standard errors: cluster-robust, {count:,} clusters; t on {count - 1:,} degrees of freedom.",
            )
        if self.cov == "robust":
            scores = matrices["scores"] / weight * (rows / left if quadratic else 1)
            return scores, np.inf, f"Standard errors: robust (sandwich, {'HC1' if quadratic else 'HC0'})."
        if not (likelihood.dispersed if likelihood else quadratic or self.loss.is_built_in):
            reading = "" if likelihood else ", reading the loss as a negative log-likelihood"
            return matrices["information"] / weight, np.inf, f"Standard errors: classical{reading}."
        own = totals["pearson"] if likelihood else totals["slope^2"] * weight / totals["information"].diagonal()
        dispersion = own[: layout.outputs] / left
        scale = np.resize(np.sqrt(dispersion), layout.size)
        note = f"Standard errors: classical, dispersion {listed(f'{each:.6g}' for each in dispersion)}; t on {left:,.6g} degrees of freedom."
        return matrices["information"] / weight * scale * scale[:, None], left, note

    def _by_resampling(self) -> Errors:
        spec, options = self.spec, self.options
        if options.replicates * spec.layout.size > MOST_DRAWN:
            raise InputError(f"replicates times parameters is limited to {MOST_DRAWN:,}")
        weights = np.ones(spec.data.X.shape[0]) if spec.data.weights is None else spec.data.weights.astype(float)
        drawn = itertools.islice(resamples(weights, self.clusters, options.counts, options.seed), options.replicates)
        found = []
        with ProgressBar(None, options.replicates, "bootstrap") as bar:
            for params in self.evidence.refit(drawn, self.width):
                found.append(params)
                bar.update(len(found))
        draws, of = np.array(found), "rows" if self.clusters is None else f"{self.clusters.max() + 1:,} clusters"
        if spec.total:  # the spread of an estimate from m rows is that from n, times the root of n / m
            share = np.count_nonzero(weights) / self.totals["rows"]
            draws = self.evidence.outcome.params + (draws - np.nanmean(np.vstack([draws, self.flat]), 0)) * share**0.5
            of = f"a sample of {np.count_nonzero(weights):,} rows, rescaled"
        draws = self._reported(np.where(self._set_aside(self.evidence.dependent)[1], np.nan, draws))
        known = ~np.isnan(draws)
        centred = np.where(known, draws - np.where(known, draws, 0).sum(0) / known.sum(0), 0)
        covariance = centred.T @ centred / np.sqrt(np.outer(known.sum(0) - 1, known.sum(0) - 1))
        shaky = known.mean(0) < 0.8
        if (some := known.any(0) & ~known.all(0)).any():
            self.notes.append(
                f"Up to {np.sum(~known[:, some], 0).max()} resamples gave no value for {listed(itertools.compress(self.names, some), 5)}; "
                "where over a fifth gave none, there is no standard error."
            )
        covariance[shaky] = covariance[:, shaky] = np.nan
        note = (
            f"Standard errors: bootstrap, {options.replicates:,} resamples of {of}; percentile intervals and p-values."
        )
        return Errors(note, covariance, draws=draws)

    def _meanings(self) -> Iterator[str]:
        totals = self.totals
        if self.options.counts:
            yield "Each weight counts identical rows."
        elif totals["weight"] != totals["rows"] or totals["log weight"]:
            yield "Each row is one observation, weighted by its precision or trials. For counts of rows, use counts=True."
        if self.penalised and self.cov != "none":
            yield "The penalty shrinks the estimates; the intervals are for the shrunken values, at this penalty."

    def _measures(self, rank: float) -> dict[str, Any]:
        totals, layout, found = self.totals, self.spec.layout, dict[str, Any]()
        loglik = -(totals["value"] + totals.get("constant", np.nan))
        if self.loss.name == "squared" and self.loss.is_built_in and layout.outputs == 1:
            about = totals["y"] / totals["weight"] if self.evidence.has_constant() else -self.kernel.level
            found["r2"] = 1 - 2 * totals["value"] / (
                totals["y^2"] - 2 * about * totals["y"] + about**2 * totals["weight"]
            )
            loglik = -self.rows / 2 * (np.log(4 * math.pi * totals["value"] / self.rows) + 1)
            loglik += 0 if self.options.counts else totals["log weight"] / 2
        if self.evidence.outcome.converged:
            found |= {"loglik": loglik, "aic": np.nan if self.penalised else 2 * (rank - loglik)}
        return {name: float(value) for name, value in found.items() if np.isfinite(value)}
