"""Data that ships with the package."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    """Features, a target, and the name of each column of X."""

    X: np.ndarray
    y: np.ndarray
    columns: list[str]


def boston() -> Dataset:
    """Return 506 Boston census tracts: 13 columns, and the median home value in thousands of dollars.

    Collected by Harrison and Rubinfeld (1978), as shipped in scikit-learn 1.1.3. Column B is a
    race-based variable, for which scikit-learn withdrew the set. It is here as a numerical
    benchmark with well-known answers, not as a model of house prices.
    """
    header, *lines = (files("jaxgd") / "data" / "boston.csv").read_text(encoding="utf-8").splitlines()
    table = np.loadtxt(lines, delimiter=",")
    return Dataset(table[:, :-1].copy(), table[:, -1].copy(), header.split(",")[:-1])
