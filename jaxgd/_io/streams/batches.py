"""A user's batches as checked rows of numbers."""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import numpy as np

from jaxgd import targets
from jaxgd._core.arrays import real_array
from jaxgd._core.backend import to_host
from jaxgd._core.errors import InputError
from jaxgd._design.blocks import Data
from jaxgd._design.categorical import CategoricalMatrix
from jaxgd._design.storage import is_sparse
from jaxgd._io.arrays import read_data, read_matrix, require_finite
from jaxgd._io.streams.processes import Processes
from jaxgd._io.tables.by_term import by_column
from jaxgd._io.tables.columns import Table, is_table, merged_order
from jaxgd._io.tables.encoding import Encoding
from jaxgd._io.tables.model_spec import LevelCounts, ModelSpec
from jaxgd._io.tables.reading import CompleteCases, Dropped, Reader, as_table
from jaxgd._io.types import UserData
from jaxgd.losses import Loss

_LABEL_HASH_BYTES = 6  # 48 bits, which a float64 holds exactly
_FIRST_LABEL_HASH = 2  # so that no text is taken for the label 0 or 1
_A_PROPORTION = 0.5  # stands for all the values of y between 0 and 1


class Classes:
    """The classes of y. No batch need hold all, so a label travels as a number of its own and is coded afterwards."""

    def __init__(self, loss: Loss) -> None:
        self._encoder = loss.target
        self._numbers: dict[Hashable, float] = {}  # by label
        self._has_proportions = False
        self.target = targets.Target(np.zeros(0))  # of the distinct labels, once they are settled
        self.order: list = []  # that of a categorical y

    def as_numbers(self, y: np.ndarray, mask: np.ndarray | None) -> targets.Target:
        """Return a batch's y with each label as its number, and note the labels."""
        target = self._encoder(y, mask)
        if target.classes is None:
            self._note_proportions(np.asarray(target.values), mask)
            return target
        labels = target.classes.tolist()
        self._numbers |= {label: _number(label) for label in labels if label not in self._numbers}
        if len(self._numbers) > targets.MAX_CLASSES:
            raise InputError(f"y holds over {targets.MAX_CLASSES} labels, which is the limit")
        return targets.Target(np.array([self._numbers[label] for label in labels])[target.values])

    def _note_proportions(self, y: np.ndarray, mask: np.ndarray | None) -> None:
        """Note a y within [0, 1], whose 0 and 1 may prove to be labels once another batch has a third."""
        counted = y if mask is None else y[mask]
        self._has_proportions |= bool(((counted != 0) & (counted != 1)).any())
        ends = np.array([counted.min(), counted.max()])
        self._numbers |= {label: float(label) for label in ends.tolist() if label in (0, 1)}

    def settle(self, processes: Processes) -> None:
        """Give each label its code, once every process has seen all its rows."""
        own = list(self._numbers)
        if self._has_proportions:
            own.append(_A_PROPORTION)
        seen = itertools.chain.from_iterable(processes.gather("classes", own))
        labels = np.array(list(dict.fromkeys(seen)), object)
        order = reduce(merged_order, processes.gather("order of classes", self.order))
        if not len(labels):
            return
        mixes_text_and_numbers = len({isinstance(label, str) for label in labels}) > 1
        typed_labels = labels if mixes_text_and_numbers else np.array(labels.tolist())
        self.target = self._encoder(typed_labels, None).in_order(order)
        numbers = np.array([_number(label) for label in labels])
        self._sorted_numbers = np.sort(numbers)
        self._codes = self.target.values[np.argsort(numbers)]

    def coded(self, data: Data) -> Data:
        """Return the rows with each label's number replaced by its code."""
        if self.target.classes is None:
            return data
        places = np.searchsorted(self._sorted_numbers, data.y)
        return data._replace(y=self._codes.take(places, mode="clip").astype(float))


def _number(label: Hashable) -> float:
    """Return a number for a label that is the same in every batch and process."""
    if isinstance(label, int | float):
        return float(label)
    hashed = hashlib.blake2b(repr(label).encode(), digest_size=_LABEL_HASH_BYTES).digest()
    return float(_FIRST_LABEL_HASH + int.from_bytes(hashed, "little"))


class Batches:
    """The batches of one process.

    Args:
        source: returns the batches anew at each call.
        named: the target, weights and offset that apply to every batch: columns of a table, say.
        reading: the options of `Reader.of`.
    """

    def __init__(self, source: Callable[[], Iterable], named: Data, loss: Loss, reading: dict[str, Any]) -> None:
        self._source = source
        self._named = named
        self._reading = reading
        self.classes = Classes(loss)
        self._loss = replace(loss, target=self.classes.as_numbers) if loss.classifies else loss
        self._reader: Reader | None = None
        self.encoding: Encoding | None = None
        self.dropped = Dropped()
        self.y_types: list[np.dtype] = []  # for each array of y, a type that holds that of every batch
        self._form: dict[str, object] = {}  # of the first batch, which the others must match
        self._unfinished_pass: Iterator | None = None

    def learn_columns(self, processes: Processes, options: dict[str, Any]) -> dict[str, Any]:
        """Find a table's levels, which takes a pass if it has factors. Return the options, by column."""
        counts = self._peek_at_levels()
        gathered = processes.gather("levels", None if counts is None else counts.as_message())
        messages = [message for message in gathered if message is not None]
        if not messages:
            return options
        if counts is None or self._reader is None:
            raise InputError("with tables, every process needs at least one batch that has a row")
        counts.merge(messages)
        self.encoding, options = by_column(options, counts, self._reader.offset)
        return options

    def _peek_at_levels(self) -> LevelCounts | None:
        """Return the level counts. If the first batch was enough, leave its iterator for the first pass."""
        batches = iter(self._source())
        first = list(itertools.islice(batches, 1))
        read_further = False

        def watched() -> Iterator:
            nonlocal read_further
            yield from first
            read_further = True
            yield from batches

        counts = self._count_levels(watched())
        if not read_further:
            self._unfinished_pass = itertools.chain(first, batches)
        return counts

    def _count_levels(self, batches: Iterator) -> LevelCounts | None:
        """Return the level counts of tables; None for arrays. Without factors, the first rows are enough."""
        counts = None
        for batch in self._each(batches, lambda complete: complete):
            assert self._reader is not None
            if self._reader.spec is None:
                break
            if counts is None:
                _require_stateless(self._reader.spec)
                counts = self._reader.level_counts()
            if batch.mask is None or batch.mask.any():
                counts.add(batch.data.X, batch.mask)
                if not counts.has_factors:
                    break
        return counts

    def checked(self, first_pass: bool) -> Iterator[Data]:
        """Return an iterator over the rows that count, batch by batch. All have weights."""
        batches = self._unfinished_pass or self._source()
        self._unfinished_pass = None
        checked = self._each(batches, lambda batch: self._check(batch, first_pass))
        return (data for data in checked if data is not None)

    def _check(self, batch: CompleteCases, first_pass: bool) -> Data | None:
        """Return the rows of a batch that count; None if none does."""
        self.classes.order = merged_order(self.classes.order, batch.class_order)
        if first_pass:
            self.dropped += batch.dropped
        data = batch.data
        weights = None if data.weights is None else real_array("weights", data.weights)
        if weights is not None and not weights.any():
            return None
        if self.encoding is not None:
            data = data._replace(X=self.encoding.encode(data.X, batch.mask).X)
        data, _ = read_data(data, self._loss)
        X = data.X.tocsr() if is_sparse(data.X) and not isinstance(data.X, CategoricalMatrix) else data.X
        # As given: the checks rescale extreme weights, which would differ from batch to batch.
        weights = np.ones(X.shape[0]) if weights is None else weights.reshape(-1)
        data = Data(X, to_host(data.y), weights, to_host(data.offset))
        if first_pass:
            require_finite(data, self._column_name)
            self._note_y_types(data)
        self._require_form(data)
        if weights.all():
            return data
        counted = data.take(np.flatnonzero(weights))
        return counted._replace(X=read_matrix(counted.X))

    def _column_name(self, index: int) -> str:
        return f"column {index}" if self.encoding is None else str(self.encoding.names[index])

    def _note_y_types(self, data: Data) -> None:
        types = [array.dtype for array in jax.tree.leaves(data.y)]
        self.y_types = list(map(np.result_type, types, self.y_types or types))

    def _require_form(self, data: Data) -> None:
        form: dict[str, object] = {"X is sparse": is_sparse(data.X)}
        for name, part in data._asdict().items():
            form[f"{name} has the shape"] = jax.tree.map(_shape_text, part)
        self._form = self._form or form
        for fact, value in form.items():
            if value != self._form[fact]:
                raise InputError(f"{fact} {value}, but in the first batch {self._form[fact]}")

    def _each[T](self, batches: Iterable, work: Callable[[CompleteCases], T]) -> Iterator[T]:
        """Yield the result of `work` on each batch that has a row. An error says which batch it is from."""
        first_row = 0
        for index, batch in enumerate(batches):
            try:
                given = as_table(self._as_data(batch))
                rows = _row_count(given.X)
                if not rows:
                    continue
                self._reader = self._reader or Reader.of(given, **self._reading)
                expects_table = self._reader.spec is not None
                if isinstance(given.X, Table) != expects_table:
                    raise InputError("tables and arrays are mixed")
                result = work(self._reader.complete_cases(given))
            except InputError as error:
                where = f"In batch {index}, which starts at row {first_row:,}: " if index else ""
                raise InputError(f"{where}{error}") from None
            first_row += rows
            yield result

    def _as_data(self, batch: UserData) -> Data:
        if isinstance(batch, Data):
            return batch
        if self._named.y is not None and is_table(batch):
            return self._named._replace(X=batch)
        match batch:
            case tuple((X, y)) | list((X, y)):
                return self._named._replace(X=X, y=y)
            case Mapping() if {"X", "y"} <= batch.keys() <= set(Data._fields):
                return self._named._replace(**batch)
        raise InputError("a batch must be (X, y), a dict of X, y, weights and offset, or a table with target= naming y")


def _require_stateless(spec: ModelSpec) -> None:
    for source in spec.sources:
        if source.is_stateful:
            raise InputError(
                f"{source.name} learns from all the rows at once, so it cannot be used in batches; make it a column"
            )


def _row_count(X: UserData) -> int:
    if isinstance(X, Table):
        return X.rows
    return X.shape[0] if is_sparse(X) else len(X)


def _shape_text(array: np.ndarray) -> str:
    """Return a shape without its number of rows, as in "(rows, 3)"."""
    return str(("rows", *array.shape[1:])).replace("'", "")
