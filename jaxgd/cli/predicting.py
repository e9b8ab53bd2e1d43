"""`jaxgd predict`: a CSV row for each row of the data."""

import csv
import itertools
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

import jaxgd
from jaxgd._core.errors import InputError, warn
from jaxgd._core.files import replacing
from jaxgd._io.tables.columns import Table
from jaxgd._io.tables.encoding import as_offset
from jaxgd._io.tables.expressions import expression
from jaxgd._io.tables.model_spec import source_of
from jaxgd._io.tables.text import looks_like_a_number
from jaxgd.cli.cells import Cells
from jaxgd.cli.files import Files
from jaxgd.cli.fitting import possible_columns, read_loss

BATCH_ROWS = 1 << 16


def run(
    path: Path, data: list[str], out: Path | None, keep: list[str], offset: str | None, loss: str | None,
    unseen: str, missing: str | None, file_encoding: str | None, **marks: Any,
) -> None:  # fmt: skip
    model = jaxgd.load(path, loss and read_loss(loss))
    encoding = model.encoding
    names = [] if encoding is None else encoding.inputs
    mentioned = [*keep, *(encoding.offset.columns if encoding and encoding.offset else ())]
    files = Files(data, names, mentioned + (possible_columns(offset) if offset else []), file_encoding)
    files.require(names)
    if out is not None:
        files.require_other(out)
        if out.exists() and out.samefile(path):
            raise InputError(f"the output {out} is the model itself")
    source = source_of(offset, files.names) if offset else encoding and encoding.offset
    extra = source.columns if source else []
    if encoding is None:  # it was fitted on an array, so the columns go by their order
        names = [name for name in files.names if name not in {*keep, *extra, *files.index_columns}]
    variables = [each for each in (encoding.variables if encoding else ()) if not each.source.computed]
    cells = Cells(**marks, keeps_empty_rows=True)
    cells.numeric = {each.source.name: True for each in variables if each.levels is None}
    texts = {each.source.name: each.levels for each in variables if each.levels and isinstance(each.levels[0], str)}
    for each in encoding.variables if encoding else ():
        if (
            each.source.computed
            and each.levels
            and isinstance(each.levels[0], str)
            and (name := expression(each.source.name).category_of)
        ):
            texts[name] = each.levels
    cells.levels, wanted = texts, list(dict.fromkeys(names + extra))
    files.require(keep)
    kept = files.batches(keep, Cells(keeps_empty_rows=True, verbatim=True), BATCH_ROWS) if keep else None

    rows = blank = 0
    with replacing(out) if out else nullcontext(sys.stdout) as file:
        writer = csv.writer(file, lineterminator="\n")
        heading = [list(map(_as_text, _distinct([*keep, *_heading(model)], len(keep))))]
        for table in files.batches(wanted, cells, BATCH_ROWS):
            try:
                eta = _linear_predictor(model, table, names, source, unseen, missing or "drop")
            except InputError as error:
                raise InputError(f"In the rows from {rows:,} on: {error}" if rows else str(error)) from None
            mean = model.mean_of(eta)
            columns = [map(_as_text, column.to_pylist()) for column in next(kept).columns] if kept else []
            columns += mean.reshape(len(mean), -1).T.tolist()
            if model.loss.classifies:
                labels = model.label_of(eta).tolist()
                columns.append(map({label: _as_text(label) for label in set(labels)}.__getitem__, labels))
            writer.writerows(itertools.chain(heading, zip(*columns, strict=True)))
            heading, rows, blank = [], rows + len(eta), blank + int(np.isnan(eta.reshape(len(eta), -1)[:, 0]).sum())
        writer.writerows(heading)
    if blank:
        warn(f"{blank:,} of {rows:,} rows have a missing or an unseen value, so their prediction is nan.")


def _linear_predictor(
    model: jaxgd.Model, table: Any, names: list, source: Any, unseen: str, missing: str
) -> np.ndarray:
    if model.encoding is not None:
        return model.linear_predictor(table, source and source.name, unseen=unseen, missing=missing)
    offset = source and as_offset(source.name, source.read(Table(table), None, {}))
    return model.linear_predictor(table.select(names), offset, missing=missing)


def _heading(model: jaxgd.Model) -> list[str]:
    shape = model.mean_of(np.zeros((1, *np.shape(model.intercept)))).shape[1:]
    labels = model.classes.tolist() if model.classes is not None else range(int(np.prod(shape)))
    return [
        *([f"prediction[{_as_text(label)}]" for label in labels] if shape else ["prediction"]),
        *["label"] * model.loss.classifies,
    ]


def _distinct(names: list[str], kept: int) -> list[str]:
    """A kept column whose name is taken gets the prefix "kept_"."""
    for index in reversed(range(kept)):
        while names.count(names[index]) > 1:
            names[index] = f"kept_{names[index]}"
    return names


def _as_text(cell: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not looks_like_a_number(cell) else cell
