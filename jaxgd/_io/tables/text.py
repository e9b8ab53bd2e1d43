"""Columns that should not become features: numbers that failed to parse, dates, ids, and levels spelt two ways."""

import re
import unicodedata
from typing import Any

import numpy as np

from jaxgd._core.errors import InputError

FEWEST_FOR_AN_ID = 8
_WHOLE = re.compile(r"-?\d+")
_NUMBER = re.compile(r"[-+(\u2212]?\s*[$€£¥]?\s*[-+]?(\d[\d\s.,'\u2019]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?-?")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{2,4}}|\d{{4}}[-/.]\d\d?[-/.]\d\d?|"
    rf"\d\d?[- ]{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}|{_MONTH}[- ]\d{{2,4}})([T ].*)?",
    re.IGNORECASE,
)
_ENTITY = (
    "(account|acct|case|claim|client|company|contract|cust|customer|emp|employee|event|family|firm|hh|house|household|"
    "invoice|item|listing|loan|member|obs|order|participant|passenger|pat|patient|person|player|pol|policy|product|"
    "property|rec|record|resp|respondent|row|sample|school|seq|serial|shop|site|store|student|study|subj|subject|"
    "ticket|transaction|unique|unit|user|visit)"
)
# Of a name as lower-case words. A trend such as "day", "day_number" or "time_index" does not match.
_ID_NAME = re.compile(
    rf"\b(id|uid|uuid|guid|pk|identifier)\b|^{_ENTITY} ?(id|no|nr|num|number|key|index)$|^id{_ENTITY}$|"
    r"^(idno|idnr|idnum|pid|seqn|no|nr|index|idx|row|row ?names|serial|unnamed 0( \d)?|level 0)$"
)


def looks_like_a_number(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(_NUMBER.fullmatch(cell.strip()) and not looks_like_a_date(cell))


def looks_like_a_date(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_DATE.fullmatch(cell.strip()))


def mostly(levels: list, counts: np.ndarray, test: Any) -> bool:
    """Whether half of the levels pass the test, or half of the cells do."""
    step = max(1, len(levels) // 2000)
    passed = np.array([test(level) for level in levels[::step]])
    return bool(passed.any() and max(passed.mean(), np.average(passed, weights=counts[::step])) >= 0.5)


def named_like_an_id(name: Any) -> bool:
    """Whether it is "Id", "IDpol", "PassengerId", "customer_no" or the like; but not "paid" or "width"."""
    words = re.findall(r"ID(?![A-Z])|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", str(name))
    return bool(_ID_NAME.search(" ".join(words).lower()))


def require_other_than_an_id(name: Any, values: np.ndarray) -> None:
    """For a column of numbers that is named like an id, and is a feature only because it is in the table."""
    if len(values) >= FEWEST_FOR_AN_ID and (values % 1 == 0).all() and len(np.unique(values)) == len(values):
        raise InputError(
            f"column {name!r} has a different whole number in each row, and is named like an id. Drop it. "
            "If it is a feature, name it in a formula, or in --features"
        )


def _plain_spelling(level: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", level).split()).rstrip(".\0").casefold()


def require_category(name: Any, levels: list, counts: np.ndarray, dated: bool) -> None:
    """For a column of text that the user has not declared a category. `counts` are its levels'."""
    declare = "If it is a category, say so with the categorical option"
    if dated or mostly(levels, counts, looks_like_a_date):
        example = next(filter(looks_like_a_date, levels), levels[0])
        raise InputError(
            f"column {name!r} holds dates, times or durations, such as {example!r}. "
            f"Drop it or make it a number, such as days since a start. {declare}"
        )
    if mostly(levels, counts, looks_like_a_number):
        odd = [level for level in levels if isinstance(level, str) and not _WHOLE.fullmatch(level)]
        if odd:
            word = next((level for level in odd if not looks_like_a_number(level)), None)
            cause = (
                f"{word!r}, among numbers; make that a missing value"
                if word is not None
                else f"numbers as text, such as {odd[0]!r}; convert them, minding the decimal and thousands marks"
            )
            raise InputError(f"column {name!r} holds {cause}. {declare}")
    spellings: dict[str, str] = {}
    for level in (level for level in levels if len(levels) <= 1000 and isinstance(level, str) and len(level) > 2):
        if (other := spellings.setdefault(_plain_spelling(level), level)) != level:
            raise InputError(
                f"column {name!r} holds both {other!r} and {level!r}. If they are one level, spell it one way; "
                "if not, name the column in the categorical option"
            )
    if len(levels) >= FEWEST_FOR_AN_ID and len(levels) > 0.8 * counts.sum():
        raise InputError(
            f"column {name!r} has {len(levels):,} different values in {int(counts.sum()):,} rows, like an id. "
            f"Drop it. {declare}"
        )
