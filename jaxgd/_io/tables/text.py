"""Columns that should not become features: numbers that failed to parse, dates, ids, and levels spelt two ways."""

import re
import unicodedata
from collections.abc import Callable, Hashable

import numpy as np

from jaxgd._core.errors import InputError

# A column is taken for an id if it has at least this many values, and (for text) this share of its cells differ.
_FEWEST_FOR_AN_ID = 8
_DISTINCT_SHARE_OF_AN_ID = 0.8
_MAJORITY = 0.5
_SAMPLED_LEVELS = 2000  # about this many are matched against a pattern, which bounds the time for a column
_MOST_LEVELS_TO_COMPARE = 1000  # among more, two spellings that look alike are to be expected
_LONGEST_CODE = 2  # characters; in a code such as "a" or "Aa", case may carry meaning
_DECLARE = "If it is a category, say so with the categorical option"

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


def looks_like_a_number(cell: object) -> bool:
    """Return whether a person would read the cell as a number, whatever its marks, currency or percent sign."""
    return not isinstance(cell, str) or bool(_NUMBER.fullmatch(cell.strip()) and not _looks_like_a_date(cell))


def _looks_like_a_date(cell: object) -> bool:
    return isinstance(cell, str) and bool(_DATE.fullmatch(cell.strip()))


def mostly(levels: list, counts: np.ndarray, test: Callable[[object], bool]) -> bool:
    """Return whether half of the levels pass the test, or half of the cells do."""
    step = max(1, len(levels) // _SAMPLED_LEVELS)
    passed = np.array([test(level) for level in levels[::step]])
    if not passed.any():
        return False
    share_of_levels = passed.mean()
    share_of_cells = np.average(passed, weights=counts[::step])
    return bool(max(share_of_levels, share_of_cells) >= _MAJORITY)


def named_like_an_id(name: Hashable) -> bool:
    """Return whether it is "Id", "IDpol", "PassengerId", "customer_no" or the like; but not "paid" or "width"."""
    words = re.findall(r"ID(?![A-Z])|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", str(name))
    return bool(_ID_NAME.search(" ".join(words).lower()))


def require_other_than_an_id(name: Hashable, values: np.ndarray) -> None:
    """Check a column of numbers that is named like an id, and is a feature only because it is in the table."""
    if len(values) >= _FEWEST_FOR_AN_ID and (values % 1 == 0).all() and len(np.unique(values)) == len(values):
        raise InputError(
            f"column {name!r} has a different whole number in each row, and is named like an id. Drop it. "
            "If it is a feature, name it in a formula, or in --features"
        )


def require_category(name: Hashable, levels: list, counts: np.ndarray, dated: bool) -> None:
    """Check a column of text that the user has not declared a category. `counts` has the rows of each level."""
    if dated or mostly(levels, counts, _looks_like_a_date):
        example = next(filter(_looks_like_a_date, levels), levels[0])
        raise InputError(
            f"column {name!r} holds dates, times or durations, such as {example!r}. "
            f"Drop it or make it a number, such as days since a start. {_DECLARE}"
        )
    if mostly(levels, counts, looks_like_a_number):
        _require_whole_codes(name, levels)
    if len(levels) <= _MOST_LEVELS_TO_COMPARE:
        _require_one_spelling(name, levels)
    if len(levels) >= _FEWEST_FOR_AN_ID and len(levels) > _DISTINCT_SHARE_OF_AN_ID * counts.sum():
        raise InputError(
            f"column {name!r} has {len(levels):,} different values in {int(counts.sum()):,} rows, like an id. "
            f"Drop it. {_DECLARE}"
        )


def _require_whole_codes(name: Hashable, levels: list) -> None:
    """Check text that mostly reads as numbers. Whole ones may be codes; any other means that parsing failed."""
    others = [level for level in levels if isinstance(level, str) and not _WHOLE.fullmatch(level)]
    if not others:
        return
    word = next((level for level in others if not looks_like_a_number(level)), None)
    if word is None:
        cause = f"numbers as text, such as {others[0]!r}; convert them, minding the decimal and thousands marks"
    else:
        cause = f"{word!r}, among numbers; make that a missing value"
    raise InputError(f"column {name!r} holds {cause}. {_DECLARE}")


def _require_one_spelling(name: Hashable, levels: list) -> None:
    spellings: dict[str, str] = {}
    for level in levels:
        if not isinstance(level, str) or len(level) <= _LONGEST_CODE:
            continue
        first = spellings.setdefault(_plain_spelling(level), level)
        if first != level:
            raise InputError(
                f"column {name!r} holds both {first!r} and {level!r}. If they are one level, spell it one way; "
                "if not, name the column in the categorical option"
            )


def _plain_spelling(level: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", level).split()).rstrip(".\0").casefold()
