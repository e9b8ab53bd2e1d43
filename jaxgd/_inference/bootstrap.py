"""Covariance from the spread of fits to resampled rows."""

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._core.progress import ProgressBar
from jaxgd._inference.estimation import CovarianceEstimate, Estimation, blank_out
from jaxgd._inference.resampling import Resampling

MOST_DRAWN = 50_000_000  # replicates times parameters
_LEAST_KNOWN_SHARE = 0.8  # of the resamples must give a value, or a parameter has no standard error


def by_resampling(estimation: Estimation) -> CovarianceEstimate:
    """Return the covariance of the fits to resamples, with those fits as its `draws`."""
    spec = estimation.spec
    options = estimation.options
    if options.replicates * spec.layout.n_params > MOST_DRAWN:
        raise InputError(f"replicates times parameters is limited to {MOST_DRAWN:,}")
    weights = spec.row_weights()
    draws = _refits(estimation, weights)
    resampled = "rows" if estimation.clusters is None else f"{estimation.clusters.max() + 1:,} clusters"
    if spec.is_streamed:
        n_sampled = np.count_nonzero(weights)
        draws = _rescaled_to_all_rows(estimation, draws, n_sampled / estimation.totals["rows"])
        resampled = f"a sample of {n_sampled:,} rows, rescaled"
    draws = estimation.reported(np.where(estimation.unknown, np.nan, draws))
    _note_missing_draws(estimation, draws)
    note = (
        f"Standard errors: bootstrap, {options.replicates:,} resamples of {resampled}; "
        "percentile intervals and p-values."
    )
    return CovarianceEstimate(note, _covariance(draws), draws=draws)


def _refits(estimation: Estimation, weights: np.ndarray) -> np.ndarray:
    """Return the flat parameters that fit each resample, as rows."""
    options = estimation.options
    resampling = Resampling.of(weights, estimation.clusters, options.counts, options.seed)
    refits = []
    with ProgressBar(None, options.replicates, "bootstrap") as bar:
        for params in estimation.training_data.refit(estimation, resampling):
            refits.append(params)
            bar.update(len(refits))
    return np.array(refits)


def _rescaled_to_all_rows(estimation: Estimation, draws: np.ndarray, share: float) -> np.ndarray:
    """Return draws from a `share` of the rows, moved to the fit and narrowed to the spread for all the rows.

    The spread of an estimate from m rows is that from n, times the root of n / m.
    """
    centre = np.nanmean(np.vstack([draws, estimation.flat]), 0)
    return estimation.training_data.run.params + (draws - centre) * share**0.5


def _covariance(draws: np.ndarray) -> np.ndarray:
    """Return the covariance of the draws that are not NaN; NaN for a parameter that has too few."""
    known = ~np.isnan(draws)
    n_known = known.sum(0)
    mean = np.where(known, draws, 0).sum(0) / n_known
    centred = np.where(known, draws - mean, 0)
    covariance = centred.T @ centred / np.sqrt(np.outer(n_known - 1, n_known - 1))
    blank_out(covariance, known.mean(0) < _LEAST_KNOWN_SHARE)
    return covariance


def _note_missing_draws(estimation: Estimation, draws: np.ndarray) -> None:
    """Name the parameters that some resamples determine and others do not."""
    missing = np.isnan(draws)
    partly_missing = missing.any(0) & ~missing.all(0)
    if partly_missing.any():
        most_missing = np.count_nonzero(missing[:, partly_missing], axis=0).max()
        estimation.notes.append(
            f"Up to {most_missing} resamples gave no value for {estimation.named(partly_missing)}; "
            "where over a fifth gave none, there is no standard error."
        )
