"""Estimates with their uncertainty, for a program, a terminal or a notebook."""

import html
from dataclasses import dataclass, field
from typing import Any

import numpy as np

COLUMNS = ("estimate", "stderr", "pvalue", "lower", "upper")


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
    loglik: float | None = None
    aic: float | None = None
    r2: float | None = None
    covariance: np.ndarray | None = field(default=None)
    draws: np.ndarray | None = field(default=None)  # the bootstrap's estimates, a row per replicate

    def to_dict(self) -> dict[str, Any]:
        """The table by column, as any data frame takes it."""
        return {"name": self.names, **{name: getattr(self, name) for name in COLUMNS}}

    def _cells(self) -> list[list[str]]:
        tail = 50 * (1 - self.level)
        heads = ["", "estimate", "std. error", "p-value", f"{tail:.3g}%", f"{100 - tail:.4g}%"]
        columns = [getattr(self, name) for name in COLUMNS]
        rows = [
            [
                printable(name),
                *(_figure(column[row], digits) for column, digits in zip(columns, (8, 5, 3, 5, 5), strict=True)),
            ]
            for row, name in enumerate(self.names)
        ]
        return [row[: 2 if self.cov == "none" else None] for row in (heads, *rows)]

    def _footer(self) -> list[str]:
        figures = {"log-likelihood": self.loglik, "AIC": self.aic, "R^2": self.r2}
        stated = [
            f"{name} {value:.{6 if name == 'R^2' else 9}g}" for name, value in figures.items() if value is not None
        ]
        return [", ".join([f"{self.rows:,} rows", *stated]) + ".", *map(printable, self.notes)]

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


def _figure(value: float, digits: int) -> str:
    return "-" if np.isnan(value) else f"{value + 0:.{digits}g}"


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
