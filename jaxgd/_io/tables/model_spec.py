"""What a user asks of a table, and the `Encoding` that follows once its levels are known."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._io.tables.columns import Labels, Level, Table, as_labels, merged_order
from jaxgd._io.tables.encoding import Encoding, SeenCells, Source, Term, Variable, in_output
from jaxgd._io.tables.expressions import level_order
from jaxgd._io.tables.text import named_like_an_id, require_category, require_other_than_an_id

MOST_COLUMNS = 20_000_000  # of a design, so that a careless interaction cannot exhaust the memory
MOST_FACTORS = 10  # in one term, whose coding looks at every subset of them
MOST_SPLINE_PRODUCTS = 50_000  # in one term; each is a dense column
_PARTITION_RTOL = 1e-10  # allows for rounding in testing whether a spline's columns add up to 1

type Product = tuple[Source, ...]  # a term, as the user wrote it
type _Coding = dict[Source, bool]  # the factors of a product, and whether each is without its first level
type _Subterm = tuple[frozenset[Source], frozenset[Source]]  # some numbers, times some reduced factors


class ModelSpec(NamedTuple):
    """The terms and the targets of a model, before any row has been seen."""

    terms: list[Product]
    targets: list[Source]
    intercept: bool = True
    named: frozenset = frozenset()  # the columns that a formula writes out
    outputs: tuple[str, ...] = ()  # their names, if each has a formula of its own
    term_outputs: tuple[int, ...] = ()  # then the index of the output that each term enters

    def output_of(self, term: int) -> int:
        """Return the index of the formula that has this term."""
        return self.term_outputs[term] if self.outputs else 0

    @property
    def sources(self) -> list[Source]:
        """The distinct variables of the terms."""
        return list(dict.fromkeys(source for term in self.terms for source in term))

    @property
    def inputs(self) -> list:
        """The table's columns that the terms need."""
        return list(dict.fromkeys(columns_of(self.sources)))

    @property
    def term_names(self) -> list[str]:
        names = [":".join(str(source.name) for source in term) for term in self.terms]
        return [in_output(name, self.outputs, self.output_of(index)) for index, name in enumerate(names)]


def columns_of(sources: Iterable[Source]) -> list:
    """Return the name of a column for each time that the sources use it."""
    return [name for source in sources for name in source.columns]


def is_expression(text: str) -> bool:
    """Return whether the text has an operator or a call."""
    return any(sign in text for sign in "(*/+-<>=,")


def source_of(text: str, names: Sequence) -> Source:
    """Return the column of this name, or else an expression."""
    return Source(text, computed=text not in names and is_expression(text))


@dataclass
class _FactorCounts:
    """The number of rows at each level of a factor, and what its `Labels` have said of it."""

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

    def as_message(self) -> list:
        return [{level: int(count) for level, count in self.counts.items()}, self.order, self.declared, self.dated]

    @classmethod
    def of_messages(cls, messages: Iterable[list]) -> "_FactorCounts":
        counts, orders, declared, dated = zip(*messages, strict=True)
        order: list = reduce(merged_order, orders, [])
        return cls(sum(map(Counter, counts), Counter()), order, any(declared), any(dated))

    def levels(self, source: Source) -> list[Level]:
        """Return the levels that some row has: first those in the user's order, and then the others, sorted."""
        if not self.declared:
            require_category(source.name, list(self.counts), np.array(list(self.counts.values())), self.dated)
        for level in self.counts:
            if not isinstance(level, str) and str(level) in self.counts:
                raise InputError(f"column {source.name!r} holds {level} both as a number and as text; give it one type")
        first = source.expression.first_level if source.computed else None
        if first is not None and not {first, str(first)} & self.counts.keys():
            raise InputError(f"in {source.name}, no row has the level {first!r}")
        ordered = [level for level in self.order if level in self.counts]
        return ordered + sorted(self.counts.keys() - set(self.order), key=level_order)


class LevelCounts:
    """The levels and transforms of a `ModelSpec`, learnt from one table or from many in turn."""

    def __init__(self, spec: ModelSpec, categorical: Sequence) -> None:
        self.spec = spec
        self._categorical = set(categorical)
        self._factors: dict[Source, _FactorCounts] = {}
        self._parts: dict[Source, list[str]] = {}  # of each spline
        self._partitions: set[Source] = set()  # splines whose columns add up to 1, as a factor's do
        self._cells: dict[int, set[tuple]] = {}  # by term, the combinations of levels that some row has
        self._state: dict[str, dict] = {}
        self._has_rows = False

    @property
    def has_factors(self) -> bool:
        return bool(self._factors)

    def declared_order(self, source: Source) -> list[Level]:
        """Return the levels of a factor that the user has put in order."""
        return self._factors[source].order

    def add(self, table: Table, mask: np.ndarray | None) -> None:
        """Learn from the rows of a table that are in `mask`."""
        if not (self._has_rows or table.handpicked):
            self._require_no_id(table, _rows(mask))
        self._has_rows = True
        interactions = {owner: term for owner, term in enumerate(self.spec.terms) if len(term) > 1}
        crossed = set(itertools.chain.from_iterable(interactions.values()))
        labels = {source: self._add_source(source, table, mask, source in crossed) for source in self.spec.sources}
        for owner, term in interactions.items():
            self._require_few_factors(term)
            self._cells.setdefault(owner, set()).update(_combinations([labels[source] for source in term]))

    def _add_source(self, source: Source, table: Table, mask: np.ndarray | None, is_crossed: bool) -> Labels | None:
        """Learn from one variable. Return its labels if it is a factor, or an indicator in an interaction."""
        declared = not source.computed and source.name in self._categorical
        if not (source.computed or declared or is_crossed) and source.name in table.plain:
            return None
        rows = _rows(mask)
        values = source.read(table, mask, self._state, learning=True)
        if isinstance(values, dict):
            self._add_spline(source, values, rows)
            return None
        if declared:
            values = as_labels(values)
        if isinstance(values, Labels):
            labels = values.take(rows)
            self._factors.setdefault(source, _FactorCounts()).add(labels)
            return labels
        return _as_indicator(values[rows]) if is_crossed else None

    def _add_spline(self, source: Source, columns: dict[str, np.ndarray], rows: np.ndarray | slice) -> None:
        self._parts[source] = list(columns)
        if len(columns) > 1:
            sums = np.sum(list(columns.values()), axis=0)[rows]
            if np.allclose(sums, 1, rtol=_PARTITION_RTOL, atol=0):
                self._partitions.add(source)

    def _require_no_id(self, table: Table, rows: np.ndarray | slice) -> None:
        for source in self.spec.sources:
            chosen = source.computed or source.name in self.spec.named or source.name in self._categorical
            if not chosen and named_like_an_id(source.name):
                values = table[source.name]
                if isinstance(values, np.ndarray):
                    require_other_than_an_id(source.name, values[rows])

    def _require_few_factors(self, term: Product) -> None:
        count = len([source for source in term if source in self._factors])
        if count > MOST_FACTORS:
            raise InputError(f"a term crosses {count} factors; the limit is {MOST_FACTORS}")

    def as_message(self) -> list:
        """Return what another process needs to `merge`."""
        counts = map(self._factors.get, self.spec.sources)
        factors = [None if each is None else each.as_message() for each in counts]
        return [factors, {owner: list(cells) for owner, cells in self._cells.items()}]

    def merge(self, messages: list[list]) -> None:
        """Replace what this process has seen with what all have."""
        factors_by_process, cells_by_process = zip(*messages, strict=True)
        if len(set(map(len, factors_by_process))) > 1:
            raise InputError("the processes' tables have different columns")
        for source, counts in zip(self.spec.sources, zip(*factors_by_process, strict=True), strict=True):
            if any(counts):
                self._factors[source] = _FactorCounts.of_messages(filter(None, counts))
        for cells in cells_by_process:
            for owner, combinations in cells.items():
                self._cells.setdefault(owner, set()).update(combinations)

    def encoding(self, penalised: np.ndarray, offset: Source | None) -> Encoding:
        """Return the encoding of the rows seen. `penalised` is a mask of the terms that keep all their levels."""
        index_of = {source: index for index, source in enumerate(self.spec.sources)}
        terms = self._terms(penalised, index_of)
        variables = list(map(self._variable, index_of))
        encoding = Encoding(variables, terms, self._state, offset, outputs=self.spec.outputs)
        width = sum(encoding.widths)
        if width > MOST_COLUMNS:
            raise InputError(f"these terms would have {width:,} columns; the limit is {MOST_COLUMNS:,}")
        encoding.cells.extend(self._seen_cells(penalised, index_of, variables))
        return encoding

    def _variable(self, source: Source) -> Variable:
        if source not in self._factors:
            return Variable(source, parts=self._parts.get(source))
        levels = self._factors[source].levels(source)
        return Variable(source, levels, self._parts.get(source))

    def _terms(self, penalised: np.ndarray, index_of: dict[Source, int]) -> list[Term]:
        """Return each formula's terms by degree, with each unpenalised one coded so that its design has full rank."""
        spec = self.spec
        reducible = self._factors.keys() | self._partitions
        constant: list[_Subterm] = [(frozenset(), frozenset())] if spec.intercept else []
        spanned: dict[int, set[_Subterm]] = defaultdict(lambda: set(constant))  # by formula
        terms = []
        for owner, product in sorted(enumerate(spec.terms), key=lambda each: (spec.output_of(each[0]), len(each[1]))):
            output = spec.output_of(owner)
            self._require_few_products(product)
            factors = [source for source in product if source in reducible]
            if not reducible or (factors and penalised[owner]):
                codings = [dict.fromkeys(factors, False)]
            else:
                codings = _new_codings(frozenset(product) - set(factors), factors, spanned[output])
            shrunk = tuple(index_of[source] for source in factors if penalised[owner])
            terms += [Term(*_coded(product, factors, coding, index_of), owner, output, shrunk) for coding in codings]
        return terms

    def _require_few_products(self, term: Product) -> None:
        products = math.prod(len(self._parts[source]) for source in term if source in self._parts)
        if products > MOST_SPLINE_PRODUCTS:
            raise InputError(f"a product of splines has {products:,} columns; the limit is {MOST_SPLINE_PRODUCTS:,}")

    def _seen_cells(
        self, penalised: np.ndarray, index_of: dict[Source, int], variables: list[Variable]
    ) -> Iterator[SeenCells]:
        """Yield the cells seen, for each interaction that has an empty one."""
        constant: list[frozenset] = [frozenset()] if self.spec.intercept else []
        by_formula: dict[int, set[frozenset]] = defaultdict(lambda: set(constant))
        for owner, term in enumerate(self.spec.terms):
            by_formula[self.spec.output_of(owner)].add(frozenset(term))
        for owner in sorted(self._cells):
            if penalised[owner]:  # the penalty gives an empty cell no effect
                continue
            terms = by_formula[self.spec.output_of(owner)]
            crossed = {index_of[source]: levels for source, levels in self._crossed(owner, terms).items()}
            if len(crossed) > 1 and (cells := SeenCells.of(crossed, variables)):
                yield cells

    def _crossed(self, owner: int, terms: set[frozenset]) -> dict[Source, tuple]:
        """Return the variables of a term whose every cell has its own parameter, with their levels in those seen.

        An indicator counts as a factor if the model also has the term without it, which covers its value 0.
        """
        term = self.spec.terms[owner]
        levels_by_variable = zip(*self._cells[owner], strict=True)
        return {
            source: levels
            for source, levels in zip(term, levels_by_variable, strict=False)
            if None not in levels and (source in self._factors or _has_margins(term, source, self._factors, terms))
        }


def _rows(mask: np.ndarray | None) -> np.ndarray | slice:
    return slice(None) if mask is None else mask


def _as_indicator(values: np.ndarray) -> Labels | None:
    """Return numbers as labels if all are 0 or 1."""
    if ((values == 0) | (values == 1)).all():
        return Labels(values.astype(np.int8), [0, 1])
    return None


def _has_margins(term: Product, indicator: Source, factors: Container, terms: set[frozenset]) -> bool:
    """Return whether `terms` has `term` without the indicator, and without it and any one other number."""
    without = frozenset(term) - {indicator}
    return without in terms and all(without - {other} in terms for other in without if other not in factors)


def _combinations(variables: list[Labels | None]) -> Iterator[tuple]:
    """Yield each combination of levels that occurs, with None for a variable that has no levels."""
    factors = [labels for labels in variables if labels is not None]
    if not 1 < len(factors) <= MOST_FACTORS:
        return iter([(None,) * len(variables)])
    examples = _one_row_per_combination(factors)
    axes = ([None] * len(examples) if labels is None else labels.take(examples).as_given() for labels in variables)
    return zip(*axes, strict=True)


def _one_row_per_combination(factors: list[Labels]) -> np.ndarray:
    rows = len(factors[0].codes)
    joint_codes = np.zeros(rows, np.int64)
    n_codes = 1
    for labels in factors:
        joint_codes = joint_codes * len(labels.levels) + labels.codes
        n_codes *= len(labels.levels)
        if n_codes > rows:  # number those that occur, so that the table below stays no longer than the data
            _, joint_codes = np.unique(joint_codes, return_inverse=True)
            n_codes = rows
    examples = np.full(n_codes, -1)
    examples[joint_codes] = np.arange(rows)
    return examples[examples >= 0]


def _coded(
    product: Product, factors: list[Source], coding: _Coding, index_of: dict[Source, int]
) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Return a `Term`'s variables and which are reduced: the product's numbers, and its factors in the coding."""
    used = [source for source in product if source in coding or source not in factors]
    variables = tuple(index_of[source] for source in used)
    reduced = tuple(coding.get(source, False) for source in used)
    return variables, reduced


def _new_codings(numeric: frozenset[Source], factors: list[Source], spanned: set[_Subterm]) -> list[_Coding]:
    """Return the part of a term that earlier ones do not span, and add it to `spanned`.

    This is patsy's rule for coding interactions at full rank: a product of whole factors is the sum, over all
    subsets, of the products of reduced ones.
    """
    codings: list[_Coding] = []
    for size in range(len(factors) + 1):
        for subset in itertools.combinations(reversed(factors), size):
            subterm = (numeric, frozenset(subset))
            if subterm in spanned:
                continue
            spanned.add(subterm)
            coding = dict.fromkeys(subset, True)
            # Two codings that differ by one reduced factor make one with that factor whole.
            while (factor := _absorbing_factor(coding, codings)) is not None:
                codings.remove(_without(coding, factor))
                coding[factor] = False
            codings.append(coding)
    return codings


def _absorbing_factor(coding: _Coding, others: list[_Coding]) -> Source | None:
    """Return a reduced factor without which the coding is one of the others, if there is one."""
    for factor, is_reduced in coding.items():
        if is_reduced and _without(coding, factor) in others:
            return factor
    return None


def _without(coding: _Coding, factor: Source) -> _Coding:
    return {other: is_reduced for other, is_reduced in coding.items() if other != factor}
