"""From a fit's data to its `Summary`."""

import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxgd import losses
from jaxgd.descent import Outcome
from jaxgd.errors import InputError
from jaxgd.fitting.inputs import Spec
from jaxgd.inference.bootstrap import by_resampling
from jaxgd.inference.inquiry import KINDS, Errors, Inquiry, Wanted
from jaxgd.inference.sandwich import by_formula
from jaxgd.summary import Summary
from jaxgd.tables.columns import Table
from jaxgd.threads import one_blas_thread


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
        options = Wanted(**given)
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
        with jax.enable_x64(True), np.errstate(all="ignore"), one_blas_thread(with_scipy=True):
            self.latest = _summary(Inquiry(self, options))
        return self.latest


def _summary(inquiry: Inquiry) -> Summary:
    from scipy import special

    errors = (
        by_resampling(inquiry)
        if inquiry.cov == "bootstrap"
        else Errors("")
        if inquiry.cov == "none"
        else by_formula(inquiry)
    )
    estimate, tail = inquiry.reported(inquiry.evidence.outcome.params), (1 - inquiry.options.level) / 2
    positive = inquiry.reported(inquiry.spec.positive * 1.0) > 0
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
    lower, upper = np.where(positive, np.exp(ends), ends)
    return Summary(
        inquiry.names,
        natural,
        spread * rate,
        np.where(positive, np.nan, pvalue),
        lower,
        upper,
        cov=inquiry.cov,
        level=float(inquiry.options.level),
        rows=round(inquiry.rows),
        dropped=inquiry.evidence.dropped,
        notes=[note for note in (errors.note, *inquiry.notes, *_meanings(inquiry), *inquiry.evidence.remarks) if note],
        covariance=covariance,
        draws=None if errors.draws is None else np.where(positive, np.exp(errors.draws), errors.draws),
        **_measures(inquiry, errors.rank),
    )


def _meanings(inquiry: Inquiry) -> Iterator[str]:
    totals = inquiry.totals
    if inquiry.options.counts:
        yield "Each weight counts identical rows."
    elif totals["weight"] != totals["rows"] or totals["log weight"]:
        yield "Each row is one observation, weighted by its precision or trials. For counts of rows, use counts=True."
    if inquiry.penalised and inquiry.cov != "none":
        yield "The penalty shrinks the estimates; the intervals are for the shrunken values, at this penalty."


def _measures(inquiry: Inquiry, rank: float) -> dict[str, Any]:
    totals, layout, found = inquiry.totals, inquiry.spec.layout, dict[str, Any]()
    loglik = -(totals["value"] + totals.get("constant", np.nan))
    if inquiry.loss.name == "squared" and inquiry.loss.is_built_in and layout.outputs == 1:
        # The residuals also sum to zero when the columns hold a constant between them.
        centred = inquiry.evidence.has_constant() or totals["slope"] ** 2 < 1e-12 * totals["weight"] * totals["value"]
        about = totals["y"] / totals["weight"] if centred else -inquiry.kernel.level
        found["r2"] = 1 - 2 * totals["value"] / (totals["y^2"] - 2 * about * totals["y"] + about**2 * totals["weight"])
        loglik = -inquiry.rows / 2 * (np.log(4 * math.pi * totals["value"] / inquiry.rows) + 1)
        loglik += 0 if inquiry.options.counts else totals["log weight"] / 2
    if inquiry.evidence.outcome.converged:
        found |= {"loglik": loglik, "aic": np.nan if inquiry.penalised else 2 * (rank - loglik)}
    return {name: float(value) for name, value in found.items() if np.isfinite(value)}
