"""From an `Estimation` to its `Summary`: standard errors, intervals, p-values and the notes on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgd._core.summary import Summary
from jaxgd._inference.bootstrap import by_resampling
from jaxgd._inference.estimation import CovarianceEstimate, Estimation, blank_out
from jaxgd._inference.leverage import rests_on_one_unit
from jaxgd._inference.measures import Measures, measures
from jaxgd._inference.sandwich import by_formula


class Tests(NamedTuple):
    """An interval and a two-sided p-value for each entry of the summary."""

    ends: np.ndarray  # of the intervals, as two rows
    pvalue: np.ndarray
    pvalue_is_bound: np.ndarray


def tabulate(estimation: Estimation) -> Summary:
    """Return the summary, with positive parameters on their natural scale."""
    errors = _errors(estimation)
    estimate = estimation.reported(estimation.training_data.run.params)
    stderr = np.full(len(estimate), np.nan) if errors.covariance is None else np.sqrt(errors.covariance.diagonal())
    tail = (1 - estimation.options.level) / 2
    if errors.draws is None:
        tests = wald(estimate, stderr, errors.freedom, tail)
    else:
        tests = _percentiles(errors.draws, np.isfinite(stderr), tail)

    # A positive parameter is estimated as its logarithm, and the delta method carries its error back.
    positive = estimation.reported_mask(estimation.spec.positive)

    def natural(values: np.ndarray) -> np.ndarray:
        return np.where(positive, np.exp(values), values)

    derivative = np.where(positive, np.exp(estimate), 1)
    untested = positive | _has_no_noise(estimation)
    lower, upper = natural(tests.ends)
    fit = measures(estimation)
    notes = [errors.note, *estimation.notes, *_meanings(estimation, fit), *estimation.training_data.remarks]
    return Summary(
        estimation.names,
        natural(estimate),
        stderr * derivative,
        np.where(untested, np.nan, tests.pvalue),
        lower,
        upper,
        cov=estimation.cov,
        level=float(estimation.options.level),
        rows=round(estimation.rows),
        dropped=estimation.training_data.dropped,
        notes=[note for note in notes if note],
        pvalue_is_bound=tests.pvalue_is_bound & ~untested,
        covariance=None if errors.covariance is None else errors.covariance * derivative * derivative[:, None],
        draws=None if errors.draws is None else natural(errors.draws),
        **fit._asdict(),
    )


def _errors(estimation: Estimation) -> CovarianceEstimate:
    """Return the covariance that was asked for, with NaN for each parameter that it is not valid for."""
    if estimation.cov == "none":
        return CovarianceEstimate("")
    errors = by_resampling(estimation) if estimation.cov == "bootstrap" else by_formula(estimation)
    covariance = errors.covariance
    assert covariance is not None
    invalid = estimation.reported_mask(estimation.fixed | estimation.determined)
    if _needs_leverage_test(estimation):
        resting = estimation.reported_mask(rests_on_one_unit(estimation) & ~estimation.unknown)
        invalid |= resting
        if resting.any():
            unit = "row" if estimation.clusters is None else "cluster"
            estimation.notes.append(
                f"No standard error for {estimation.named(resting)}: the estimate rests on a single {unit}, "
                "so the residuals cannot show its noise."
            )
    if _has_no_noise(estimation) and not np.isnan(covariance).all():
        covariance *= 0
        estimation.notes.append("The fit is exact but for rounding, so there is no noise to test against.")
    blank_out(covariance, invalid)
    return errors


def _needs_leverage_test(estimation: Estimation) -> bool:
    """Whether the errors rely on each row's own residual, and there is a Hessian to find leverages with."""
    if estimation.cov == "classical" or "information" not in estimation.kernel.matrices:
        return False
    return not estimation.residual_freedom <= 0  # it is NaN after some penalties, and those are tested too


def _has_no_noise(estimation: Estimation) -> bool:
    """Whether the errors come from the residuals, and those are only rounding."""
    return estimation.is_exact and estimation.uses_residuals


def wald(estimate: np.ndarray, stderr: np.ndarray, freedom: float | np.ndarray, tail: float) -> Tests:
    """Return intervals and p-values from Student's t, which is the normal for infinite `freedom`."""
    from scipy import special

    half_width = -special.stdtrit(freedom, tail) * stderr
    pvalue = 2 * special.stdtr(freedom, -np.abs(estimate / stderr))
    ends = np.array([estimate - half_width, estimate + half_width])
    return Tests(ends, pvalue, np.zeros(len(estimate), bool))


def _percentiles(draws: np.ndarray, known: np.ndarray, tail: float) -> Tests:
    """With b of B draws on the far side of zero, p = 2 (b + 1) / (B + 1). For b = 0 that is only a bound."""
    draws = np.where(known, draws, 0)
    ends = np.nanquantile(draws, [tail, 1 - tail], axis=0)
    beyond = np.minimum(np.sum(draws <= 0, 0), np.sum(draws >= 0, 0))
    n_draws = np.count_nonzero(~np.isnan(draws), axis=0)
    pvalue = np.minimum(1, 2 * (beyond + 1) / (n_draws + 1))
    return Tests(np.where(known, ends, np.nan), np.where(known, pvalue, np.nan), beyond == 0)


def _meanings(estimation: Estimation, fit: Measures) -> Iterator[str]:
    """Yield what a reader needs to know to read the numbers rightly."""
    likelihood = estimation.loss.likelihood
    if (fixed := estimation.reported_mask(estimation.fixed)).any():
        yield f"Fixed, and so not estimated: {estimation.named(fixed)}."
    if estimation.loss.classifies:
        yield _classes(estimation)
    if fit.dispersion is not None and likelihood is not None and not likelihood.dispersed:
        yield (
            f"Pearson's chi-squared over its {estimation.residual_freedom:,.10g} degrees of freedom is "
            f"{fit.dispersion:.4g}. Classical standard errors assume that it is 1."
        )
    if (determined := estimation.reported_mask(estimation.determined)).any():
        yield f"Set by the constraints alone: {estimation.named(determined)}."
    if fit.chi2 is None:
        yield from _meaning_of_weights(estimation)
    elif estimation.residual_freedom > 0:
        yield _goodness_of_fit(fit.chi2, estimation.residual_freedom)
    if estimation.penalised and estimation.cov != "none":
        yield "The penalty shrinks the estimates; the intervals are for the shrunken values, at this penalty."


def _goodness_of_fit(chi2: float, freedom: float) -> str:
    from scipy import special

    return (
        f"Chi-squared is {chi2:.8g} on {freedom:,.10g} degrees of freedom, or {chi2 / freedom:.4g} for each. "
        f"A right model would give as much with a probability of {special.chdtrc(freedom, chi2):.3g}."
    )


def _meaning_of_weights(estimation: Estimation) -> Iterator[str]:
    """Yield how the weights were read, if there are any."""
    totals = estimation.totals
    if estimation.options.counts:
        yield "Each weight counts identical rows."
    elif totals["weight"] != totals["rows"] or totals["log weight"] != 0:
        yield "Each row is one observation, weighted by its precision or trials. For counts of rows, use counts=True."


def _classes(estimation: Estimation) -> str:
    """Return the note that says which class the effects are measured from."""
    classes = estimation.training_data.classes
    labels = [0, 1] if classes is None else classes.tolist()
    if estimation.spec.layout.n_outputs == 1:
        reference, event = labels
        return f"The event is {event!r} and the reference is {reference!r}: positive effects favour {event!r}."
    if estimation.contrasts:
        return f"The reference class is {labels[0]!r}."
    return "There is no reference class: only the differences between the classes' coefficients have a meaning."
