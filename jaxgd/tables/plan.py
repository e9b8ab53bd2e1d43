"""What a user asks of a table, and the `Encoding` that follows once its levels are known."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError, needs
from jaxgd.tables.columns import Labels, Table, as_labels
from jaxgd.tables.encoding import Encoding, Source, Term, Variable
from jaxgd.tables.expressions import LONGEST, expression, level_order
from jaxgd.tables.text import require_category

MOST_COLUMNS = 20_000_000


class Plan(NamedTuple):
    terms: list[tuple[Source, ...]]
    targets: list[Source]
    intercept: bool = True

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for term in self.terms for source in term))

    @property
    def inputs(self) -> list:
        return list(dict.fromkeys(name for source in self.sources for name in source.columns))


def is_expression(text: str) -> bool:
    return any(sign in text for sign in "(*/+-<>=")


def source_of(text: str, names: Sequence) -> Source:
    """A column's name, or else an expression."""
    return Source(text, computed=text not in names and is_expression(text))


def parse_formula(formula: Any, available: Sequence) -> Plan:
    """`available` are the columns that "." stands for."""
    with needs("formula", "a formula"):
        import formulaic
    usage = 'a formula has the form "y ~ a + b"'
    if not isinstance(formula, str) or formula.count("~") < 1:
        raise InputError(f"{usage}, not {formula!r}")
    if len(formula) > 50 * LONGEST:
        raise InputError(f"a formula may have {50 * LONGEST:,} characters, not {len(formula):,}")
    try:
        context = {"__formulaic_variables_available__": [name for name in available if isinstance(name, str)]}
        parsed: Any = formulaic.Formula.from_spec(formula, context=context, ordering="none")
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise InputError(f"cannot read the formula {formula!r}: {str(error).splitlines()[0]}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides) or not sides[0]:
        raise InputError(f"{usage}, not {formula!r}")
    left, right = (
        [tuple(Source(each.expr, each.eval_method.name != "LOOKUP") for each in term.factors) for term in side]  # type: ignore
        for side in sides
    )
    if any(len(term) > 1 for term in left):
        raise InputError(f"the left of {formula!r} has a product; write it as I(a * b)")
    for (target,) in set(left) & set(right):
        raise InputError(f"{target.name} is on both sides of the formula")
    one = (Source("1", True),)
    return Plan([term for term in right if term != one], [term[0] for term in left], one in right)


@dataclass
class _Seen:
    counts: Counter = field(default_factory=Counter)
    order: dict = field(default_factory=dict)  # the user's own, if there is one
    declared: bool = False
    dated: bool = False


class Census:
    """Learns a plan's levels and transforms from one table, or from many in turn."""

    def __init__(self, plan: Plan, categorical: Sequence) -> None:
        self._plan, self._categorical = plan, set(categorical)
        self._factors: dict[Source, _Seen] = {}
        self._parts: dict[Source, list[str]] = {}
        self.state: dict[str, dict] = {}

    @property
    def has_factors(self) -> bool:
        return bool(self._factors)

    def add(self, table: Table, live: np.ndarray | None) -> None:
        for source in self._plan.sources:
            declared = not source.computed and source.name in self._categorical
            if not (source.computed or declared) and source.name in table.plain:
                continue
            values = source.read(table, live, self.state, learning=True)
            if isinstance(values, dict):
                self._parts[source] = list(values)
            elif declared or isinstance(values, Labels):
                labels, seen = as_labels(values) if declared else values, self._factors.setdefault(source, _Seen())
                counts = np.bincount(labels.codes if live is None else labels.codes[live], minlength=len(labels.levels))
                seen.counts.update({labels.levels[code]: counts[code] for code in np.flatnonzero(counts).tolist()})
                seen.order.update(dict.fromkeys(labels.levels if labels.ordered else ()))
                seen.declared |= labels.declared
                seen.dated |= labels.dated

    def shared(self) -> list:
        """What another process needs to `merge`."""
        seen = (self._factors.get(source) for source in self._plan.sources)
        return [
            each and [{k: int(n) for k, n in each.counts.items()}, each.order, each.declared, each.dated]
            for each in seen
        ]

    def merge(self, everyone: list[list]) -> None:
        """Replace what this process has seen with what all have."""
        if len({len(each) for each in everyone}) > 1:
            raise InputError("the processes' tables have different columns")
        for source, found in zip(self._plan.sources, zip(*everyone, strict=True), strict=True):
            if any(found):
                counts, orders, declared, dated = zip(*filter(None, found), strict=True)
                order = dict.fromkeys(level for each in orders for level in each)
                self._factors[source] = _Seen(sum(map(Counter, counts), Counter()), order, any(declared), any(dated))

    def encoding(self, penalised: Callable[[int], bool], offset: Source | None) -> Encoding:
        """`penalised` takes the index of a term. Such a term keeps all its levels."""
        sources = {source: index for index, source in enumerate(self._plan.sources)}
        terms, shrunk = [], set(self._factors)
        spanned = {(frozenset(), frozenset())} if self._plan.intercept else set[tuple[frozenset, frozenset]]()
        for owner, term in sorted(enumerate(self._plan.terms), key=lambda each: len(each[1])):
            if len(term) == 1 and not self._factors:  # there may be thousands
                terms.append(Term((sources[term[0]],), (False,), owner))
                continue
            factors = [source for source in term if source in self._factors]
            codings = [dict.fromkeys(factors, False)]
            if self._factors and not (factors and penalised(owner)):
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
        return encoding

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
        return ordered + sorted(seen.counts.keys() - seen.order.keys(), key=level_order)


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
