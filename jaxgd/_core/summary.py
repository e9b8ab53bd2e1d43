"""Estimates with their uncertainty, for a program, a terminal or a notebook."""

import html
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

COLUMNS = ("estimate", "stderr", "pvalue", "lower", "upper")
SMALLEST_PVALUE = 1e-300  # a smaller one loses its digits, and then underflows to 0
_MOST_DIGITS = 17  # of a float64


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """One entry per name in each array; NaN where a figure has no meaning. `notes` says how they were found."""

    names: list[str]
    estimate: np.ndarray
    stderr: np.ndarray
    pvalue: np.ndarray  # two-sided, against zero
    lower: np.ndarray
    upper: np.ndarray
    cov: str  # "classical", "robust", "cluster" or "bootstrap"; "none" if there are no standard errors
    level: float
    rows: int
    dropped: int  # rows left out for a missing value
    notes: list[str]
    pvalue_is_bound: np.ndarray  # no resample crossed zero, so `pvalue` is only an upper bound
    loglik: float | None = None
    aic: float | None = None
    r2: float | None = None
    r2_about_zero: bool = False  # the model has no constant, so `r2` is the uncentred one
    dispersion: float | None = None  # Pearson's chi-squared over its degrees of freedom
    covariance: np.ndarray | None = field(default=None)
    draws: np.ndarray | None = field(default=None)  # the bootstrap's estimates, a row per replicate

    def to_dict(self) -> dict[str, Any]:
        """The table by column, as any data frame takes it."""
        return {"name": self.names, **{name: getattr(self, name) for name in COLUMNS}}

    def _cells(self) -> list[list[str]]:
        tail = 50 * (1 - self.level)
        heads = ["", "estimate", "std. error", "p-value", f"{tail:.6g}%", f"{100 - tail:.10g}%"]
        rows = map(self._row, range(len(self.names)))
        return [row[: 2 if self.cov == "none" else None] for row in (heads, *rows)]

    def _row(self, index: int) -> list[str]:
        stderr = self.stderr[index]
        return [
            printable(self.names[index]),
            _figure(self.estimate[index], 8, stderr),
            _figure(stderr, 5),
            _pvalue(self.pvalue[index], self.pvalue_is_bound[index]),
            _figure(self.lower[index], 5, stderr),
            _figure(self.upper[index], 5, stderr),
        ]

    def _footer(self) -> list[str]:
        stated = [f"{self.rows:,} rows"]
        # Likelihoods are compared by their differences, however large they are.
        if self.loglik is not None:
            stated.append(f"log-likelihood {_figure(self.loglik, 9, 1)}")
        if self.aic is not None:
            stated.append(f"AIC {_figure(self.aic, 9, 1)}")
        if self.r2 is not None:
            mark = " (uncentred: about zero, not the mean)" if self.r2_about_zero else ""
            stated.append(f"R^2 {_figure(self.r2, 6, 1 - self.r2)}{mark}")
        return [", ".join(stated) + ".", *map(printable, self.notes)]

    def __repr__(self) -> str:
        return "\n".join([table_text(self._cells()), "", *self._footer()])

    def _repr_html_(self) -> str:
        def escaped(text: str) -> str:  # a notebook reads $...$ as TeX
            return html.escape(text).replace("$", "<span>$</span>")

        def row(cells: list[str], tag: str) -> str:
            first = f'<th style="text-align:left">{escaped(cells[0])}</th>'
            return f"<tr>{first}{''.join(f'<{tag}>{escaped(cell)}</{tag}>' for cell in cells[1:])}</tr>"

        heads, *rows = self._cells()
        body, footer = "".join(row(cells, "td") for cells in rows), "<br>".join(map(escaped, self._footer()))
        return f"<table><thead>{row(heads, 'th')}</thead><tbody>{body}</tbody></table><p>{footer}</p>"


def _figure(value: float, digits: int, resolution: float = math.nan) -> str:
    """Return `value` to so many significant digits, or to more if it takes more to show three of `resolution`."""
    if math.isnan(value):
        return "-"
    if 0 < resolution < abs(value) < math.inf:
        needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(resolution)) + 3
        digits = min(max(digits, needed), _MOST_DIGITS)
    return f"{value + 0:.{digits}g}"


def _pvalue(pvalue: float, is_bound: bool) -> str:
    if is_bound:
        unit = 10.0 ** (math.floor(math.log10(pvalue)) - 1)
        return f"<{math.ceil(pvalue / unit) * unit:.2g}"  # rounded up, to stay a bound
    return f"<{SMALLEST_PVALUE:g}" if pvalue < SMALLEST_PVALUE else _figure(pvalue, 3)


def printable(text: str) -> str:
    """With no control codes for a terminal to obey."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def table_text(rows: list[list[str]]) -> str:
    """The first row is the heading. The first column is set left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))]
        )
        for row in rows
    ]
    return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:]])
