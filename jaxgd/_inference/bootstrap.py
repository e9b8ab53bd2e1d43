"""Covariance from the spread of fits to resampled rows."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._core.progress import ProgressBar
from jaxgd._inference.estimation import CovarianceEstimate, Estimation

MOST_DRAWN = 50_000_000  # replicates times parameters


def resamples(weights: np.ndarray, clusters: np.ndarray | None, counts: bool, seed: int) -> Iterator[np.ndarray]:
    """The weights of one resample after another: of rows, of clusters, or of the rows that weights count."""
    random, live = np.random.default_rng(seed), weights > 0
    units = np.cumsum(live) - 1 if clusters is None else clusters
    size, total = int(units.max()) + 1, weights.sum()
    while True:
        if counts and clusters is None:
            yield random.multinomial(round(total), weights / total).astype(float)
        else:
            yield weights * np.bincount(random.integers(size, size=size, dtype=np.int32), minlength=size)[units]


def by_resampling(estimation: Estimation) -> CovarianceEstimate:
    spec, options = estimation.spec, estimation.options
    if options.replicates * spec.layout.n_params > MOST_DRAWN:
        raise InputError(f"replicates times parameters is limited to {MOST_DRAWN:,}")
    weights = np.ones(spec.data.X.shape[0]) if spec.data.weights is None else spec.data.weights.astype(float)
    drawn = itertools.islice(resamples(weights, estimation.clusters, options.counts, options.seed), options.replicates)
    found = []
    with ProgressBar(None, options.replicates, "bootstrap") as bar:
        for params in estimation.training_data.refit(drawn, estimation.width):
            found.append(params)
            bar.update(len(found))
    draws, of = (
        np.array(found),
        "rows" if estimation.clusters is None else f"{estimation.clusters.max() + 1:,} clusters",
    )
    if spec.total:  # the spread of an estimate from m rows is that from n, times the root of n / m
        share = np.count_nonzero(weights) / estimation.totals["rows"]
        draws = (
            estimation.training_data.outcome.params
            + (draws - np.nanmean(np.vstack([draws, estimation.flat]), 0)) * share**0.5
        )
        of = f"a sample of {np.count_nonzero(weights):,} rows, rescaled"
    draws = estimation.reported(np.where(estimation.unknown, np.nan, draws))
    known = ~np.isnan(draws)
    centred = np.where(known, draws - np.where(known, draws, 0).sum(0) / known.sum(0), 0)
    covariance = centred.T @ centred / np.sqrt(np.outer(known.sum(0) - 1, known.sum(0) - 1))
    shaky = known.mean(0) < 0.8
    if (some := known.any(0) & ~known.all(0)).any():
        estimation.notes.append(
            f"Up to {np.sum(~known[:, some], 0).max()} resamples gave no value for "
            f"{estimation.named(some)}; "
            "where over a fifth gave none, there is no standard error."
        )
    covariance[shaky] = covariance[:, shaky] = np.nan
    note = f"Standard errors: bootstrap, {options.replicates:,} resamples of {of}; percentile intervals and p-values."
    return CovarianceEstimate(note, covariance, draws=draws)
