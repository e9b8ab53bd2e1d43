"""How far down the default grid of L1 strengths goes.

The usual grid ends at a fixed share of the strength at which the first column enters (Friedman, Hastie and
Tibshirani, 2010). That suits standardised columns. On raw ones, a column's effective strength is l1 over its
standard deviation, so a grid that is set by an income in dollars ends before any dummy has entered.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_RATIO = 1e-3
_WIDE_RATIO = 1e-2  # with more columns than rows, weaker penalties interpolate, and slowly
_ALIKE = 3  # columns whose scales are within this factor keep the usual grid
_DEEPER = 1e-2  # each further attempt ends this much lower
_MOST_ATTEMPTS = 4
_NEGLIGIBLE = 0.01  # of the standard error of the held-out loss
_LEAST_RATIO = 1e-18  # beyond, a penalty is lost in the rounding of the largest column's gradient


class Scores(NamedTuple):
    """The held-out loss at each strength."""

    loss: np.ndarray
    stderr: np.ndarray

    @property
    def best(self) -> int:
        return int(np.nan_to_num(self.loss, nan=np.inf).argmin())


@dataclass(frozen=True)
class DefaultGrid:
    strongest: float
    ratio: float  # of the last strength to the first
    scale_ratio: float  # the one that takes even the column of least scale as far as a standardised path would
    count: int
    attempt: int = 1

    @classmethod
    def of(cls, entry_strengths: np.ndarray, scales: np.ndarray, count: int, wide: bool) -> "DefaultGrid":
        usual = _WIDE_RATIO if wide else _RATIO
        strongest = float(entry_strengths.max())
        varying = scales > 0
        share = 1.0
        if varying.any():
            standardised_strongest = (entry_strengths[varying] / scales[varying]).max()
            share = standardised_strongest * scales[varying].min() / strongest
        scale_ratio = max(usual * share, _LEAST_RATIO) if 0 < share < 1 / _ALIKE else usual
        return cls(strongest, usual if wide else scale_ratio, scale_ratio, count)

    @property
    def strengths(self) -> np.ndarray:
        return self.strongest * np.geomspace(1, self.ratio, self.count)

    def deeper(self, scores: Scores) -> "DefaultGrid | None":
        """Return a grid that ends lower, if the best strength may lie beyond this one."""
        if self.attempt == _MOST_ATTEMPTS or self.count == 1:
            return None
        stderr = np.nan_to_num(scores.stderr[-1])
        # While a column has had no chance to enter, a level stretch is not the end. Plain overfitting is.
        if self.ratio > self.scale_ratio and scores.loss[-1] <= scores.loss[scores.best] + stderr:
            return replace(self, ratio=self.scale_ratio, attempt=self.attempt + 1)
        twice_as_strong = max(0, np.sum(self.strengths >= 2 * self.strengths[-1]) - 1)
        if scores.best == self.count - 1 and scores.loss[twice_as_strong] - scores.loss[-1] > _NEGLIGIBLE * stderr:
            return replace(self, ratio=self.ratio * _DEEPER, attempt=self.attempt + 1)
        return None
