"""Estimates with their uncertainty, for a program, a terminal or a notebook."""

import html
import math
from dataclasses import dataclass, replace

import numpy as np

COLUMNS = ("estimate", "stderr", "pvalue", "lower", "upper")
SMALLEST_PVALUE = 1e-300  # a smaller one loses its digits, and then underflows to 0
_NOTED_CORRELATION = 0.1
_MOST_CORRELATIONS = 10

# Significant digits.
_ESTIMATE_DIGITS = 8
_UNCERTAINTY_DIGITS = 5  # of a standard error, and of the ends of an interval
_PVALUE_DIGITS = 3
_LIKELIHOOD_DIGITS = 9
_R2_DIGITS = 6
_RESOLUTION_DIGITS = 3  # a figure is extended to show this many of the difference that matters in it
_MOST_DIGITS = 17  # of a float64


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A table of estimates with their standard errors, p-values and confidence intervals.

    Each array has one entry per name, which is NaN where a figure has no meaning. `notes` says how they were found.
    """

    names: list[str]
    estimate: np.ndarray
    stderr: np.ndarray
    pvalue: np.ndarray  # two-sided, against zero
    lower: np.ndarray
    upper: np.ndarray
    cov: str  # "classical", "robust", "cluster" or "bootstrap"; "none" if there are no standard errors
    level: float  # of the confidence intervals, from `lower` to `upper`
    rows: int  # 0 for a function, which has none
    dropped: int  # rows left out for a missing value
    notes: list[str]
    pvalue_is_bound: np.ndarray  # no resample crossed zero, so `pvalue` is only an upper bound
    loglik: float | None = None
    aic: float | None = None
    r2: float | None = None
    r2_about_zero: bool = False  # the model has no constant, so `r2` is the uncentred one
    dispersion: float | None = None  # Pearson's chi-squared over its degrees of freedom
    chi2: float | None = None  # of a curve with known errors
    covariance: np.ndarray | None = None
    draws: np.ndarray | None = None  # the bootstrap's estimates, a row per replicate

    @property
    def correlation(self) -> np.ndarray | None:
        """The correlations between the estimates, in the order of `names`."""
        if self.covariance is None:
            return None
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.covariance / np.outer(self.stderr, self.stderr)

    def with_correlations_noted(self) -> "Summary":
        """Return it with a note of the strongest correlations, without which a nonlinear model's errors mislead."""
        if (correlation := self.correlation) is None:
            return self
        pairs = np.argwhere(np.triu(np.abs(correlation) >= _NOTED_CORRELATION, 1))
        strongest = pairs[np.argsort(-np.abs(correlation[tuple(pairs.T)]), kind="stable")[:_MOST_CORRELATIONS]]
        noted = [f"{self.names[i]} with {self.names[j]} {correlation[i, j]:+.4f}" for i, j in strongest]
        return replace(self, notes=[*self.notes, f"The strongest correlations: {'; '.join(noted)}."]) if noted else self

    def to_dict(self) -> dict[str, list[str] | np.ndarray]:
        """Return the table by column, as any data frame takes it."""
        return {"name": self.names, **{name: getattr(self, name) for name in COLUMNS}}

    def _cells(self) -> list[list[str]]:
        """Return the table as text, with its heading first."""
        tail_percent = 100 * (1 - self.level) / 2
        heads = ["", "estimate", "std. error", "p-value", f"{tail_percent:.6g}%", f"{100 - tail_percent:.10g}%"]
        rows = [heads, *map(self._row, range(len(self.names)))]
        if self.cov == "none":
            return [[name, estimate] for name, estimate, *_ in rows]
        return rows

    def _row(self, index: int) -> list[str]:
        stderr = self.stderr[index]
        return [
            printable(self.names[index]),
            _figure(self.estimate[index], _ESTIMATE_DIGITS, stderr),
            _figure(stderr, _UNCERTAINTY_DIGITS),
            _pvalue(self.pvalue[index], self.pvalue_is_bound[index]),
            _figure(self.lower[index], _UNCERTAINTY_DIGITS, stderr),
            _figure(self.upper[index], _UNCERTAINTY_DIGITS, stderr),
        ]

    def _footer(self) -> list[str]:
        if not self.rows:
            return list(map(printable, self.notes))
        stated = [f"{self.rows:,} rows"]
        # Likelihoods are compared by their differences, however large they are.
        if self.loglik is not None:
            stated.append(f"log-likelihood {_figure(self.loglik, _LIKELIHOOD_DIGITS, resolution=1)}")
        if self.aic is not None:
            stated.append(f"AIC {_figure(self.aic, _LIKELIHOOD_DIGITS, resolution=1)}")
        if self.r2 is not None:
            mark = " (uncentred: about zero, not the mean)" if self.r2_about_zero else ""
            stated.append(f"R^2 {_figure(self.r2, _R2_DIGITS, resolution=1 - self.r2)}{mark}")
        return [", ".join(stated) + ".", *map(printable, self.notes)]

    def __repr__(self) -> str:
        return "\n".join([table_text(self._cells()), "", *self._footer()])

    def _repr_html_(self) -> str:
        def escaped(text: str) -> str:  # a notebook reads $...$ as TeX
            return html.escape(text).replace("$", "<span>$</span>")

        def row(cells: list[str], tag: str) -> str:
            first = f'<th style="text-align:left">{escaped(cells[0])}</th>'
            others = "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells[1:])
            return f"<tr>{first}{others}</tr>"

        heads, *rows = self._cells()
        body = "".join(row(cells, "td") for cells in rows)
        footer = "<br>".join(map(escaped, self._footer()))
        return f"<table><thead>{row(heads, 'th')}</thead><tbody>{body}</tbody></table><p>{footer}</p>"


def _figure(value: float, digits: int, resolution: float = math.nan) -> str:
    """Return `value` to so many significant digits, or to more if `resolution` would be lost in those."""
    if math.isnan(value):
        return "-"
    if 0 < resolution < abs(value) < math.inf:
        needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(resolution)) + _RESOLUTION_DIGITS
        digits = min(max(digits, needed), _MOST_DIGITS)
    return f"{value + 0:.{digits}g}"  # adding 0 turns -0.0 into 0.0


def _pvalue(pvalue: float, is_bound: bool) -> str:
    if is_bound:
        unit = 10.0 ** (math.floor(math.log10(pvalue)) - 1)  # of its second digit
        return f"<{math.ceil(pvalue / unit) * unit:.2g}"  # rounded up, to stay a bound
    return f"<{SMALLEST_PVALUE:g}" if pvalue < SMALLEST_PVALUE else _figure(pvalue, _PVALUE_DIGITS)


def printable(text: str) -> str:
    """Return the text with spaces in place of control codes, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " for char in text)


def table_text(rows: list[list[str]]) -> str:
    """Return a table whose first row is its heading. The first column is set left and the others right."""
    first_width, *other_widths = (max(map(len, column)) for column in zip(*rows, strict=True))

    def line(row: list[str]) -> str:
        others = [cell.rjust(width) for cell, width in zip(row[1:], other_widths, strict=True)]
        return "  ".join([row[0].ljust(first_width), *others])

    heading, *body = map(line, rows)
    return "\n".join([heading, "-" * len(heading), *body])
