"""A user's batches as checked rows of numbers."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import numpy as np

from jaxgd import targets
from jaxgd._core.arrays import real_array
from jaxgd._core.errors import InputError
from jaxgd._design.blocks import Data
from jaxgd._design.categorical import CategoricalMatrix
from jaxgd._design.storage import is_sparse
from jaxgd._io.arrays import read_data, require_finite
from jaxgd._io.streams.processes import Processes
from jaxgd._io.tables.by_term import by_column
from jaxgd._io.tables.columns import Table, is_table, merged_order
from jaxgd._io.tables.encoding import Encoding
from jaxgd._io.tables.expressions import expression
from jaxgd._io.tables.reading import Complete, Dropped, Reader, as_table
from jaxgd.losses import Loss


class Classes:
    """No batch need hold every class. So a label travels as a number of its own, and gets its code afterwards."""

    def __init__(self, loss: Loss) -> None:
        self._encoder, self._numbers = loss.target, dict[Any, float]()
        self._proportions = False
        self.target = targets.Target(None)
        self.order: list = []  # that of a categorical y

    def as_numbers(self, y: np.ndarray, live: np.ndarray | None) -> targets.Target:
        """The encoder for a batch."""
        found = self._encoder(y, live)
        if found.classes is None:
            counted = found.values if live is None else found.values[live]
            ends = np.array([counted.min(), counted.max()])
            self._proportions |= bool(((counted != 0) & (counted != 1)).any())
            self._numbers |= {label: float(label) for label in ends.tolist() if label in (0, 1)}
            return found
        labels = found.classes.tolist()
        self._numbers |= {label: _number(label) for label in labels if label not in self._numbers}
        if len(self._numbers) > targets.MAX_CLASSES:
            raise InputError(f"y holds over {targets.MAX_CLASSES} labels, which is the limit")
        return targets.Target(np.array([self._numbers[label] for label in labels])[found.values])

    def settle(self, processes: Processes) -> None:
        """Once every row has been seen."""
        seen = processes.gather("classes", (list(self._numbers) + [0.5] * self._proportions))
        labels = np.array(list(dict.fromkeys(label for each in seen for label in each)), object)
        order = reduce(merged_order, processes.gather("order of classes", self.order))
        if len(labels):
            mixed = len({isinstance(label, str) for label in labels}) > 1
            self.target = self._encoder(labels if mixed else np.array(labels.tolist()), None).in_order(order)
            numbers = np.array(list(map(_number, labels)))
            self._keys, self._codes = np.sort(numbers), self.target.values[np.argsort(numbers)]

    def coded(self, data: Data) -> Data:
        if self.target.classes is None:
            return data
        return data._replace(y=self._codes.take(np.searchsorted(self._keys, data.y), mode="clip").astype(float))


def _number(label: Any) -> float:
    if isinstance(label, int | float):
        return float(label)
    return float(int.from_bytes(hashlib.blake2b(repr(label).encode(), digest_size=6).digest(), "little") + 2)


class Batches:
    """`named` has the target, weights and offset that apply to every batch: columns of a table, say."""

    def __init__(self, source: Callable[[], Any], named: Data, loss: Loss, reading: dict[str, Any]) -> None:
        self._source, self._named, self._reading = source, named, reading
        self.classes = Classes(loss)
        self._loss = replace(loss, target=self.classes.as_numbers) if loss.classifies else loss
        self._reader: Reader | None = None
        self.encoding: Encoding | None = None
        self.dropped, self.y_types = Dropped(), list[np.dtype]()
        self._form: Any = None
        self._begun: Iterator | None = None
        self._gone_further = False

    def learn_columns(self, processes: Processes, options: dict[str, Any]) -> dict[str, Any]:
        """Find a table's levels, which takes a pass if it has factors. Returns the options, by column."""
        census, any_rows, batches = None, False, iter(self._source())
        opening = list(itertools.islice(batches, 1))
        for batch in self._each(itertools.chain(opening, self._after_the_first(batches)), lambda complete: complete):
            assert self._reader is not None
            if self._reader.plan is None:
                break
            for source in (
                each for each in self._reader.plan.sources if each.computed and expression(each.name).stateful
            ):
                raise InputError(
                    f"{source.name} learns from all the rows at once, so it cannot be used in batches; make it a column"
                )
            census = census or self._reader.census()
            if batch.live is None or batch.live.any():
                census.add(batch.data.X, batch.live)
                any_rows = True
            if any_rows and not census.has_factors:
                break
        if not self._gone_further:  # the first pass can go on from here
            self._begun = itertools.chain(opening, batches)
        states = processes.gather("levels", census and census.shared())
        if not any(state is not None for state in states):
            return options
        if census is None or self._reader is None:
            raise InputError("with tables, every process needs at least one batch that has a row")
        census.merge([state for state in states if state is not None])
        self.encoding, options = by_column(options, census, self._reader.offset)
        return options

    def _after_the_first(self, batches: Iterator) -> Iterator:
        self._gone_further = True
        yield from batches

    def checked(self, first_pass: bool) -> Iterator[Data]:
        """The rows that count. All have weights."""

        def check(batch: Complete) -> Data | None:
            data, live, dropped, class_order = batch
            self.classes.order = merged_order(self.classes.order, class_order)
            self.dropped += dropped if first_pass else Dropped()
            weights = None if data.weights is None else real_array("weights", data.weights)
            if weights is not None and not weights.any():
                return None
            if self.encoding is not None:
                data = data._replace(X=self.encoding.encode(data.X, live).X)
            data, _ = read_data(data, self._loss)
            X = (
                data.X
                if isinstance(data.X, CategoricalMatrix)
                else data.X.tocsr()
                if is_sparse(data.X)
                else np.asarray(data.X)
            )
            # As given: the checks rescale extreme weights, which would differ from batch to batch.
            data = data._replace(X=X, weights=np.ones(X.shape[0]) if weights is None else weights.reshape(-1))
            if first_pass:
                require_finite(
                    data, lambda index: str(self.encoding.names[index]) if self.encoding else f"column {index}"
                )
                self._note_types(data.y)
            self._require_form(data)
            return data if data.weights.all() else data.take(np.flatnonzero(data.weights))

        batches, self._begun = self._begun or self._source(), None
        return (data for data in self._each(batches, check) if data is not None)

    def _note_types(self, y: Any) -> None:
        types = [array.dtype for array in jax.tree.leaves(y)]
        self.y_types = list(map(np.result_type, types, self.y_types or types))

    def _require_form(self, data: Data) -> None:
        form = {"X is sparse": is_sparse(data.X), **{
            f"{name} has the shape": jax.tree.map(lambda array: str(("rows", *array.shape[1:])).replace("'", ""), part)
            for name, part in data._asdict().items()
        }}  # fmt: skip
        self._form = self._form or form
        for name in (name for name in form if form[name] != self._form[name]):
            raise InputError(f"{name} {form[name]}, but in the first batch {self._form[name]}")

    def _each(self, batches: Iterable, work: Callable[[Complete], Any]) -> Iterator:
        first_row = 0
        for index, batch in enumerate(batches):
            try:
                given = as_table(self._as_data(batch))
                rows = (
                    given.X.rows
                    if isinstance(given.X, Table)
                    else given.X.shape[0]
                    if is_sparse(given.X)
                    else len(given.X)
                )
                if not rows:
                    continue
                self._reader = self._reader or Reader.of(given, **self._reading)
                if (self._reader.plan is None) == isinstance(given.X, Table):
                    raise InputError("tables and arrays are mixed")
                found = work(self._reader.complete(given))
            except InputError as error:
                raise InputError(
                    f"In batch {index}, which starts at row {first_row:,}: {error}" if index else str(error)
                ) from None
            first_row += rows
            yield found

    def _as_data(self, batch: Any) -> Data:
        if isinstance(batch, Data):
            return batch
        if self._named.y is not None and is_table(batch):
            return self._named._replace(X=batch)
        if isinstance(batch, tuple | list) and len(batch) == 2:
            return self._named._replace(X=batch[0], y=batch[1])
        if isinstance(batch, Mapping) and {"X", "y"} <= batch.keys() <= set(Data._fields):
            return self._named._replace(**batch)
        raise InputError("a batch must be (X, y), a dict of X, y, weights and offset, or a table with target= naming y")
