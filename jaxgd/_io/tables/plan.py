"""What a user asks of a table, and the `Encoding` that follows once its levels are known."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._io.tables.columns import Labels, Table, as_labels, merged_order
from jaxgd._io.tables.encoding import Cells, Encoding, Source, Term, Variable
from jaxgd._io.tables.expressions import expression, level_order
from jaxgd._io.tables.text import named_like_an_id, require_category, require_other_than_an_id

MOST_COLUMNS = 20_000_000
MOST_FACTORS = 10  # in one term, whose coding looks at every subset of them
MOST_SPLINE_PRODUCTS = 50_000  # in one term; each is a dense column


class Plan(NamedTuple):
    terms: list[tuple[Source, ...]]
    targets: list[Source]
    intercept: bool = True
    named: frozenset = frozenset()  # the columns that a formula writes out

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for term in self.terms for source in term))

    @property
    def inputs(self) -> list:
        return list(dict.fromkeys(name for source in self.sources for name in source.columns))


def is_expression(text: str) -> bool:
    return any(sign in text for sign in "(*/+-<>=,")


def source_of(text: str, names: Sequence) -> Source:
    """A column's name, or else an expression."""
    return Source(text, computed=text not in names and is_expression(text))


@dataclass
class _Seen:
    counts: Counter = field(default_factory=Counter)
    order: list = field(default_factory=list)  # the user's own, if there is one
    declared: bool = False
    dated: bool = False

    def add(self, labels: Labels) -> None:
        counts = np.bincount(labels.codes, minlength=len(labels.levels))
        self.counts.update({labels.levels[code]: counts[code] for code in np.flatnonzero(counts).tolist()})
        if labels.ordered:
            self.order = merged_order(self.order, labels.levels)
        self.declared |= labels.declared
        self.dated |= labels.dated


class Census:
    """Learns a plan's levels and transforms from one table, or from many in turn."""

    def __init__(self, plan: Plan, categorical: Sequence) -> None:
        self.plan, self._categorical = plan, set(categorical)
        self._factors: dict[Source, _Seen] = {}
        self._parts: dict[Source, list[str]] = {}
        self._partitions: set[Source] = set()  # splines whose columns add up to 1, as a factor's do
        self._cells: dict[int, set[tuple]] = {}  # by term, the combinations of levels that some row has
        self._has_rows = False
        self.state: dict[str, dict] = {}

    @property
    def has_factors(self) -> bool:
        return bool(self._factors)

    def add(self, table: Table, live: np.ndarray | None) -> None:
        rows: Any = slice(None) if live is None else live
        if not (self._has_rows or table.handpicked):
            self._require_no_id(table, rows)
        self._has_rows = True
        discrete: dict[Source, Labels] = {}
        crossed = {source for term in self.plan.terms if len(term) > 1 for source in term}
        for source in self.plan.sources:
            declared = not source.computed and source.name in self._categorical
            if not (source.computed or declared or source in crossed) and source.name in table.plain:
                continue
            values = source.read(table, live, self.state, learning=True)
            if isinstance(values, dict):
                self._parts[source] = list(values)
                if len(values) > 1 and np.allclose(np.sum(list(values.values()), 0)[rows], 1, rtol=1e-10, atol=0):
                    self._partitions.add(source)
            elif declared or isinstance(values, Labels):
                labels = as_labels(values) if declared else values
                discrete[source] = labels._replace(codes=labels.codes[rows])
                self._factors.setdefault(source, _Seen()).add(discrete[source])
            elif source in crossed and ((values[rows] == 0) | (values[rows] == 1)).all():
                discrete[source] = Labels(values[rows].astype(np.int8), [0, 1])
        for owner, term in enumerate(self.plan.terms):
            if len(term) > 1:
                _require_few_factors(sum(source in self._factors for source in term))
                self._cells.setdefault(owner, set()).update(_combinations([discrete.get(each) for each in term]))

    def _require_no_id(self, table: Table, rows: Any) -> None:
        for source in self.plan.sources:
            chosen = source.computed or source.name in self.plan.named or source.name in self._categorical
            if not chosen and named_like_an_id(source.name) and isinstance(values := table[source.name], np.ndarray):
                require_other_than_an_id(source.name, values[rows])

    def shared(self) -> list:
        """What another process needs to `merge`."""
        seen = (self._factors.get(source) for source in self.plan.sources)
        factors = [
            each and [{k: int(n) for k, n in each.counts.items()}, each.order, each.declared, each.dated]
            for each in seen
        ]
        return [factors, {owner: list(cells) for owner, cells in self._cells.items()}]

    def merge(self, everyone: list[list]) -> None:
        """Replace what this process has seen with what all have."""
        factors, cells = zip(*everyone, strict=True)
        if len(set(map(len, factors))) > 1:
            raise InputError("the processes' tables have different columns")
        for source, found in zip(self.plan.sources, zip(*factors, strict=True), strict=True):
            if any(found):
                counts, orders, declared, dated = zip(*filter(None, found), strict=True)
                order: list = reduce(merged_order, orders, [])
                self._factors[source] = _Seen(sum(map(Counter, counts), Counter()), order, any(declared), any(dated))
        for owner, combinations in (item for each in cells for item in each.items()):
            self._cells.setdefault(owner, set()).update(combinations)

    def encoding(self, penalised: Callable[[int], bool], offset: Source | None) -> Encoding:
        """`penalised` takes the index of a term. Such a term keeps all its levels."""
        sources = {source: index for index, source in enumerate(self.plan.sources)}
        reducible = self._factors.keys() | self._partitions
        terms, shrunk = [], set(self._factors)
        spanned = {(frozenset(), frozenset())} if self.plan.intercept else set[tuple[frozenset, frozenset]]()
        for owner, term in sorted(enumerate(self.plan.terms), key=lambda each: len(each[1])):
            self._require_few_products(term)
            factors = [source for source in term if source in reducible]
            codings = [dict.fromkeys(factors, False)]
            if reducible and not (factors and penalised(owner)):
                shrunk -= set(factors)
                codings = _new_codings(frozenset(term) - set(factors), factors, spanned)
            for coding in codings:
                used = [source for source in term if source in coding or source not in factors]
                terms.append(
                    Term(tuple(map(sources.__getitem__, used)), tuple(coding.get(each, False) for each in used), owner)
                )
        variables = [Variable(each, self._levels(each), self._parts.get(each), each in shrunk) for each in sources]
        encoding = Encoding(variables, terms, self.state, offset)
        if sum(encoding.widths) > MOST_COLUMNS:
            raise InputError(f"these terms would have {sum(encoding.widths):,} columns; the limit is {MOST_COLUMNS:,}")
        known = set(map(frozenset, [*self.plan.terms, ()] if self.plan.intercept else self.plan.terms))
        for owner in sorted(owner for owner in self._cells if not penalised(owner)):  # else an empty cell has no effect
            crossed = {sources[source]: levels for source, levels in self._crossed(owner, known).items()}
            if len(crossed) > 1 and (cells := Cells.of(crossed, variables)):
                encoding.cells.append(cells)
        return encoding

    def _crossed(self, owner: int, terms: set[frozenset]) -> dict[Source, tuple]:
        """Return the variables of a term whose every cell has its own parameter, with their levels in those seen.

        An indicator counts as a factor if the model also has the term without it, which covers its value 0.
        """
        term = self.plan.terms[owner]
        return {
            source: levels
            for source, levels in zip(term, zip(*self._cells[owner], strict=True), strict=False)
            if None not in levels and (source in self._factors or _has_margins(term, source, self._factors, terms))
        }

    def _require_few_products(self, term: tuple[Source, ...]) -> None:
        products = math.prod(len(self._parts[source]) for source in term if source in self._parts)
        if products > MOST_SPLINE_PRODUCTS:
            raise InputError(f"a product of splines has {products:,} columns; the limit is {MOST_SPLINE_PRODUCTS:,}")

    def _levels(self, source: Source) -> list | None:
        if (seen := self._factors.get(source)) is None:
            return None
        if not seen.declared:
            require_category(source.name, list(seen.counts), np.array(list(seen.counts.values())), seen.dated)
        for level in (level for level in seen.counts if not isinstance(level, str) and str(level) in seen.counts):
            raise InputError(f"column {source.name!r} holds {level} both as a number and as text; give it one type")
        first = expression(source.name).first_level if source.computed else None
        if first is not None and not {first, str(first)} & seen.counts.keys():
            raise InputError(f"in {source.name}, no row has the level {first!r}")
        ordered = [level for level in seen.order if level in seen.counts]
        return ordered + sorted(seen.counts.keys() - set(seen.order), key=level_order)


def _require_few_factors(count: int) -> None:
    if count > MOST_FACTORS:
        raise InputError(f"a term crosses {count} factors; the limit is {MOST_FACTORS}")


def _has_margins(term: tuple[Source, ...], indicator: Source, factors: Container, terms: set[frozenset]) -> bool:
    """Whether `terms` has `term` without the indicator, and without it and any one other number."""
    without = frozenset(term) - {indicator}
    return without in terms and all(without - {other} in terms for other in without if other not in factors)


def _combinations(variables: list[Labels | None]) -> Iterator[tuple]:
    """Yield each combination of levels that occurs, with None for a variable that has no levels."""
    factors = [labels for labels in variables if labels is not None]
    if not 1 < len(factors) <= MOST_FACTORS:
        return iter([(None,) * len(variables)])
    count = len(factors[0].codes)
    joint, size = np.zeros(count, np.int64), 1
    for labels in factors:
        joint, size = joint * len(labels.levels) + labels.codes, size * len(labels.levels)
        if size > count:  # number those that occur, so that the table below stays no longer than the data
            joint, size = np.unique(joint, return_inverse=True)[1], count
    examples = np.full(size, -1)
    examples[joint] = np.arange(count)
    examples = examples[examples >= 0]
    axes = (
        [None] * len(examples) if labels is None else labels._replace(codes=labels.codes[examples]).as_given()
        for labels in variables
    )
    return zip(*axes, strict=True)


def _new_codings(numeric: frozenset, factors: list[Source], spanned: set) -> list[dict[Source, bool]]:
    """The part of a term that earlier ones do not span, as factors with or without their first level.

    A product of whole factors is the sum, over all subsets, of the products of reduced ones.
    """
    codings: list[dict[Source, bool]] = []
    for subset in (each for size in range(len(factors) + 1) for each in itertools.combinations(factors[::-1], size)):
        if (key := (numeric, frozenset(subset))) in spanned:
            continue
        spanned.add(key)
        coding = dict.fromkeys(subset, True)
        # Two codings that differ by one reduced factor make one with that factor whole.
        while merged := next(
            (each for each in coding if coding[each] and {k: v for k, v in coding.items() if k != each} in codings),
            None,
        ):
            codings.remove({k: v for k, v in coding.items() if k != merged})
            coding[merged] = False
        codings.append(coding)
    return codings
