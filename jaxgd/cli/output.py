"""Printing for the commands."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


class _NamedColumns(np.ndarray):
    columns: list[str]


def named(X: np.ndarray, names: list[str]) -> np.ndarray:
    """X with a data frame's `columns`, so that a fit's messages can name them."""
    view = X.view(_NamedColumns)
    view.columns = names
    return view


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    """Cells are plain text, never markup, and are never cut short to fit the terminal."""
    columns = (Column(Text(head), justify="right" if index else "left") for index, head in enumerate(heads))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("".join(char if char.isprintable() else " " for char in cell)) for cell in row))
    Console(width=100_000).print(table)
