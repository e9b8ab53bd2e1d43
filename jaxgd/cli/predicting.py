"""`jaxgd predict`: a CSV row for each row of the data."""

import csv
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

import jaxgd
from jaxgd._core.errors import InputError, warn
from jaxgd._core.files import replacing
from jaxgd._io.tables.columns import Table
from jaxgd._io.tables.encoding import Encoding, Source, as_offset
from jaxgd._io.tables.model_spec import source_of
from jaxgd._io.tables.text import looks_like_a_number
from jaxgd.cli.cells import Cells
from jaxgd.cli.files import Files
from jaxgd.cli.fitting import possible_columns, read_loss

BATCH_ROWS = 1 << 16  # are read, predicted and written at a time


def run(
    path: Path,
    data: list[str],
    *,
    out: Path | None,
    keep: list[str],
    offset: str | None,
    loss: str | None,
    unseen: str,
    missing: str,
    file_encoding: str | None,
    decimal: str | None,
    thousands: str | None,
    na: list[str],
) -> None:
    """Write the predictions of the model at `path`. The options are those of the command."""
    model = jaxgd.load(path, loss and read_loss(loss))
    files = _open_files(data, model.encoding, keep, offset, file_encoding)
    if out is not None:
        _require_new_file(out, files, path)
    offset_source = _offset_source(offset, model.encoding, files)
    offset_columns = [] if offset_source is None else offset_source.columns
    features = _features(model.encoding, files, aside={*keep, *offset_columns})
    cells = _cells(model.encoding, decimal, thousands, na)
    files.require(keep)
    tables = files.batches(list(dict.fromkeys(features + offset_columns)), cells, BATCH_ROWS)
    kept_tables = files.batches(keep, Cells(keeps_empty_rows=True, verbatim=True), BATCH_ROWS)

    def predictions() -> Iterator[tuple[np.ndarray, list[Iterable]]]:
        first_row = 0
        for table in tables:
            try:
                eta = _linear_predictor(model, table, features, offset_source, unseen, missing)
            except InputError as error:
                where = f"In the rows from {first_row:,} on: " if first_row else ""
                raise InputError(f"{where}{error}") from None
            columns = _predicted_columns(model, eta)
            if keep:
                columns = [*map(_text_column, next(kept_tables).columns), *columns]
            yield eta, columns
            first_row += len(eta)

    with replacing(out) if out else nullcontext(sys.stdout) as file:
        rows, blank = _write(file, _heading(model, keep), predictions())
    if blank:
        warn(f"{blank:,} of {rows:,} rows have a missing or an unseen value, so their prediction is nan.")


def _write(file: IO[str], heading: list[str], batches: Iterable[tuple[np.ndarray, list[Iterable]]]) -> tuple[int, int]:
    """Write the columns of each batch. Return the number of rows, and of those whose linear predictor is NaN."""
    writer = csv.writer(file, lineterminator="\n")
    unwritten_heading = [heading]  # it waits for the first batch, so that an error there leaves no output
    rows = 0
    blank = 0
    for eta, columns in batches:
        writer.writerows(unwritten_heading)
        unwritten_heading = []
        writer.writerows(zip(*columns, strict=True))
        first_output = eta.reshape(len(eta), -1)[:, 0]
        rows += len(eta)
        blank += int(np.isnan(first_output).sum())
    writer.writerows(unwritten_heading)
    return rows, blank


def _open_files(
    data: list[str], encoding: Encoding | None, keep: list[str], offset: str | None, file_encoding: str | None
) -> Files:
    inputs = [] if encoding is None else encoding.inputs
    mentioned = list(keep)
    if encoding is not None and encoding.offset is not None:
        mentioned += encoding.offset.columns
    if offset:
        mentioned += possible_columns(offset)
    files = Files(data, inputs, mentioned, file_encoding)
    files.require(inputs)
    return files


def _require_new_file(out: Path, files: Files, model_path: Path) -> None:
    files.require_other(out)
    if out.exists() and out.samefile(model_path):
        raise InputError(f"the output {out} is the model itself")


def _offset_source(offset: str | None, encoding: Encoding | None, files: Files) -> Source | None:
    """Return the offset that the user names, or else the one that the model was fitted with."""
    if offset:
        return source_of(offset, files.names)
    return None if encoding is None else encoding.offset


def _features(encoding: Encoding | None, files: Files, aside: set[str]) -> list[str]:
    """Return the columns that the model reads. One that was fitted on an array takes all the others, in order."""
    if encoding is not None:
        return encoding.inputs
    return [name for name in files.names if name not in aside and name not in files.index_columns]


def _cells(encoding: Encoding | None, decimal: str | None, thousands: str | None, na: list[str]) -> Cells:
    """Return the rules that give each column the type that it had in the fit."""
    cells = Cells(decimal, thousands, na, keeps_empty_rows=True)
    variables = [] if encoding is None else encoding.variables
    # Plain columns come first, so that one which is also inside C(...) takes its levels from there.
    for source, levels, *_ in sorted(variables, key=lambda variable: variable.source.computed):
        name = source.expression.category_of if source.computed else source.name
        if not isinstance(name, str):
            continue
        if levels is None and not source.computed:
            cells.numeric[name] = True
        elif levels and isinstance(levels[0], str):
            cells.levels[name] = levels
    return cells


def _linear_predictor(
    model: jaxgd.Model, table: pa.Table, features: list[str], offset: Source | None, unseen: str, missing: str
) -> np.ndarray:
    if model.encoding is not None:
        offset_text = None if offset is None else offset.name
        return np.asarray(model.linear_predictor(table, offset_text, unseen=unseen, missing=missing))
    offset_values = None if offset is None else as_offset(offset.name, offset.read(Table(table), None, {}))
    return np.asarray(model.linear_predictor(table.select(features), offset_values, missing=missing))


def _predicted_columns(model: jaxgd.Model, eta: np.ndarray) -> list[Iterable]:
    """Return a column for each output of the mean, and for a classifier one of labels."""
    mean = model.mean_of(eta)
    columns = mean.reshape(len(mean), -1).T.tolist()
    if model.loss.classifies:
        labels = model.label_of(eta).tolist()
        text_of = {label: _as_text(label) for label in set(labels)}
        columns.append([text_of[label] for label in labels])
    return columns


def _heading(model: jaxgd.Model, keep: list[str]) -> list[str]:
    """Return the names of the output's columns. A kept column whose name is taken gets the prefix "kept_"."""
    names = [*keep, *_prediction_names(model)]
    for index in reversed(range(len(keep))):
        while names.count(names[index]) > 1:
            names[index] = f"kept_{names[index]}"
    return [_as_text(name) for name in names]


def _prediction_names(model: jaxgd.Model) -> list[str]:
    one_row = np.zeros((1, *np.shape(model.intercept)))
    shape = model.mean_of(one_row).shape[1:]
    labels = range(int(np.prod(shape))) if model.classes is None else model.classes.tolist()
    names = [f"prediction[{_as_text(label)}]" for label in labels] if shape else ["prediction"]
    if model.loss.classifies:
        names.append("label")
    return names


def _text_column(column: pa.ChunkedArray) -> Iterable[str]:
    return map(_as_text, column.to_pylist())


def _as_text(cell: object) -> str:
    """Return a cell as it is written. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if cell is None:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not looks_like_a_number(cell):
        return f"'{cell}"
    return str(cell)
