"""The expressions in a formula, such as log(exposure). They are interpreted here and never run as Python."""

import ast
import copy
import inspect
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxgd._core.errors import InputError, needs
from jaxgd._io.tables.columns import Column, Labels, Level, as_labels

LONGEST = 2000  # characters
DEEPEST = 250  # nested operations; Python's own functions on syntax trees overflow the stack at about 300
LARGEST_SETTING = 200  # a spline's degrees of freedom, say
_LARGEST_CONSTANT = 1e308  # a longer integer would overflow a float
_ELEMENTWISE_NAMES = (
    "log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power",
    "abs", "sign", "floor", "ceil", "round", "sin", "cos", "tan", "tanh", "arctan", "arcsinh",
    "minimum", "maximum", "clip", "where",
)  # fmt: skip
ELEMENTWISE = {name: getattr(np, name) for name in _ELEMENTWISE_NAMES}
_ARITY = {"power": 2, "minimum": 2, "maximum": 2, "clip": 3, "where": 3}
_BASES = ("poly", "bs", "cr", "cc")
_SIZE_ARGUMENTS = 3  # a basis takes its df and its degree among this many arguments after the column
STATEFUL = ("center", "scale", "standardize", *_BASES)  # formulaic's; they learn from the data
_TREATMENT = ("contr.treatment", "Treatment")
_OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or, ast.Invert: np.logical_not,
}  # fmt: skip

_ADVICE = {
    r" \^ ": "write a power with **",
    r"[<>=].* [&|] .*[<>=]": "put each comparison in parentheses",
    r"^offset\(": "give it as the offset option",
    rf"^(np\.)?({'|'.join(ELEMENTWISE)})\(": "that function takes other arguments here, and none by name",
}


class Scope(NamedTuple):
    """What an expression can see: columns, and what its transforms have learnt. Only `learning` adds to that."""

    column: Callable[[str], Column]
    state: dict[str, dict]
    learning: bool
    on_outside: Callable[[np.ndarray, str], None]  # takes the rows beyond a spline's range, and describes the first


# A column, a constant, or the several columns of a spline or a tuple.
type Value = Column | np.generic | str | dict[str, np.ndarray]
type _Compiled = Callable[[Scope], Value]


class Expression:
    """An expression compiled to nested closures. Making one refuses any syntax or function that is not listed here."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: list[str] = []  # once for each use
        self.state_keys: list[str] = []  # of its transforms that learn from the data, innermost first
        self.category_of: str | None = None  # the column, if C(...) is applied straight to one
        self.first_level: Level | None = None  # if C(...) names one
        if len(text) > LONGEST:
            raise InputError(f"an expression may have {LONGEST:,} characters, not {len(text):,}")
        # Python's parser knows no backticks, so outside any string `a b` becomes Q('a b').
        quoted = re.sub(r"""('[^']*'|"[^"]*")|`([^`]*)`""", lambda found: found[1] or f"Q({found[2]!r})", text)
        try:
            tree = ast.parse(quoted.strip(), mode="eval").body
            if _depth(tree) > DEEPEST:
                raise too_deep()
            self._run = self._tuple(tree.elts) if isinstance(tree, ast.Tuple) else self._compile(tree)
        except InputError:
            raise
        except (RecursionError, MemoryError):  # both are how Python's parser gives up
            raise too_deep() from None
        except (SyntaxError, ValueError, TypeError):
            raise InputError(f"{text!r} is not a column or an expression that jaxgd can read") from None

    def __call__(self, scope: Scope) -> Value:
        try:
            with np.errstate(all="ignore"):
                return self._run(scope)
        except InputError:
            raise
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise InputError(f"{self.text} failed: {' '.join(str(error).split())}") from error

    def _compile(self, node: ast.expr) -> _Compiled:
        match node:
            case ast.Constant(value=str() | int() | float() as value):
                constant = value if isinstance(value, str) else np.float64(min(value, _LARGEST_CONSTANT))
                return lambda scope: constant
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return lambda scope: np.float64(np.pi)
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", ast.unparse(node)):
                return self._lookup(ast.unparse(node))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [operand])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [left, right])
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [left, right], text_too=isinstance(op, ast.Eq | ast.NotEq))
            case ast.Call():
                return self._call(node, ast.unparse(node.func).removeprefix("np."))
        raise self._unlisted(node)

    def _call(self, node: ast.Call, name: str) -> _Compiled:
        match name, node.args, node.keywords:
            case "Q", [ast.Constant(value=str() as column)], []:
                return self._lookup(column)
            case "I", [inner], []:
                return self._compile(inner)
            case "C", [inner, *contrasts], keywords:
                self.category_of = inner.id if isinstance(inner, ast.Name) else None
                return self._category(self._compile(inner), [*(keyword.value for keyword in keywords), *contrasts])
            case _, arguments, [] if name in ELEMENTWISE and len(arguments) == _ARITY.get(name, 1):
                return self._apply(ELEMENTWISE[name], arguments)
            case _, [_, *_], _ if name in STATEFUL:
                return self._transform(node, name)
        raise self._unlisted(node)

    def _tuple(self, nodes: list[ast.expr]) -> _Compiled:
        parts = [self._compile(node) for node in nodes]
        return lambda scope: {str(index): self._numbers(part(scope)) for index, part in enumerate(parts)}

    def _lookup(self, name: str) -> _Compiled:
        self.columns.append(name)
        return lambda scope: scope.column(name)

    def _apply(self, function: Callable[..., np.ndarray], nodes: list[ast.expr], text_too: bool = False) -> _Compiled:
        operands = [self._compile(node) for node in nodes]
        convert = self._numbers_or_text if text_too else self._numbers

        def run(scope: Scope) -> np.ndarray:
            values = [convert(operand(scope)) for operand in operands]
            result = function(*values)
            # A comparison must not hide a NaN. But `where` may pass over one in the branch that it does not take.
            for value in values[:1] if function is np.where else values:
                if not isinstance(value, str) and value.dtype == np.float64 and np.isnan(value).any():
                    result = np.where(np.isnan(value), np.nan, result)
            return result

        return run

    def _numbers(self, value: Value) -> np.ndarray:
        if isinstance(value, np.ndarray | np.generic):
            return value.astype(np.float64)  # type: ignore[return-value]  # a NumPy scalar serves as an array
        kind = "a spline" if isinstance(value, dict) else "text"
        example = f", such as {value.levels[0]!r}" if isinstance(value, Labels) and value.levels else ""
        raise InputError(f"{self.text} needs numbers, but is given {kind}{example}")

    def _numbers_or_text(self, value: Value) -> np.ndarray | str:
        if isinstance(value, Labels):
            return value.as_given()
        return value if isinstance(value, str) else self._numbers(value)

    def _category(self, inner: _Compiled, options: list[ast.expr]) -> _Compiled:
        """Compile C(inner, ...), whose options may list the levels or name the reference level."""
        order: list[Level] = []
        listed: list[Level] | None = None
        for option in options:
            match option:
                case ast.List() | ast.Tuple():
                    listed = list(ast.literal_eval(option))
                    order = [*order, *listed]
                case ast.Call(func=function, args=arguments, keywords=keywords) if ast.unparse(function) in _TREATMENT:
                    reference = [*arguments, *(keyword.value for keyword in keywords)]
                    order = [*map(ast.literal_eval, reference), *order]
                case _:
                    raise InputError(f"in {self.text}, C takes only levels=[...] and contr.treatment(reference)")

        def run(scope: Scope) -> Labels:
            column = inner(scope)
            if not isinstance(column, Labels | np.ndarray):
                raise InputError(f"in {self.text}, C takes one column")
            labels = as_labels(column)
            if not scope.learning:
                return labels
            if listed is not None:
                self._require_listed(labels, listed)
            return _reordered(labels, order) if order else labels

        self.first_level = order[0] if order else None
        return run

    def _require_listed(self, labels: Labels, listed: list[Level]) -> None:
        allowed = {*listed, *map(str, listed)}
        for code in labels.used_codes():
            if labels.levels[code] not in allowed:
                raise InputError(
                    f"{self.text} does not list the level {labels.levels[code]!r}, which the data has. List it, or "
                    "drop its rows. To choose only the first level, write C(x, contr.treatment(level))"
                )

    def _transform(self, node: ast.Call, name: str) -> _Compiled:
        """Compile a call of one of formulaic's transforms, which keeps what it learns in the scope's state."""
        arguments, named = self._settings(node, name)
        inner = self._compile(node.args[0])
        key = ast.unparse(node)
        self.state_keys.append(key)

        def run(scope: Scope) -> Value:
            with needs("formula", f"{name}(...)"):
                from formulaic.transforms import TRANSFORMS
            transform: Callable = TRANSFORMS[name]  # type: ignore[assignment]  # not all its entries are functions
            state = scope.state.setdefault(key, {}) if scope.learning else copy.deepcopy(scope.state[key])
            if isinstance(state.get("constraints"), list):  # as a saved model holds it
                state["constraints"] = np.array(state["constraints"])
            values = self._numbers(inner(scope))
            if "lower_bound" in state and not scope.learning and _refuses_to_extrapolate(transform, arguments, named):
                values = _within_range(values, state["lower_bound"], state["upper_bound"], key, scope)
            result = transform(values, *arguments, _state=state, **named)
            return _named_columns(getattr(result, "__wrapped__", result))

        return run

    def _settings(self, node: ast.Call, name: str) -> tuple[list[object], dict[str, object]]:
        """Return a transform's literal arguments after the column: those by position, and those by name."""
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        arguments = [ast.literal_eval(argument) for argument in node.args[1:]]
        sizes = [named.get("df"), named.get("degree")]
        if name in _BASES:
            sizes += arguments[:_SIZE_ARGUMENTS]
        if any(isinstance(size, int | float) and size > LARGEST_SETTING for size in sizes):
            raise InputError(f"in {self.text}, df and degree are limited to {LARGEST_SETTING}")
        if any(key.startswith("_") for key in named):  # formulaic's private arguments, such as _state
            raise self._unlisted(node)
        return arguments, named

    def _unlisted(self, node: ast.expr) -> InputError:
        text = ast.unparse(node)
        for sign, advice in _ADVICE.items():
            if re.search(sign, text):
                return InputError(f"{text!r} is not allowed in a formula; {advice}")
        return InputError(
            f"{text!r} is not allowed in a formula; compute it as a column first. A formula may use "
            f"arithmetic, comparisons, C, I, Q, {', '.join([*STATEFUL, *ELEMENTWISE])}"
        )


def too_deep() -> InputError:
    """Return the error for an expression that would overflow the stack."""
    return InputError(
        f"an expression may chain or nest {DEEPEST} operations, and no more; compute it as a column first"
    )


def _depth(tree: ast.expr) -> int:
    depth = 0
    level = [tree]
    while level := [child for node in level for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]:
        depth += 1
    return depth


def _reordered(labels: Labels, order: list[Level]) -> Labels:
    """Return the labels with the levels of `order` first. A number there also stands for its text."""
    own = labels.levels if labels.ordered else sorted(labels.levels, key=level_order)
    first = [str(level) if str(level) in own else level for level in order]
    levels = list(dict.fromkeys([*first, *own]))
    code_of = {level: code for code, level in enumerate(levels)}
    new_codes = np.array([*map(code_of.get, labels.levels), -1])
    return Labels(new_codes[labels.codes], levels, declared=True, ordered=True)


def _named_columns(result: np.ndarray | dict) -> np.ndarray | dict[str, np.ndarray]:
    """Return what a transform gave as one column, or as several by name. A matrix's are numbered from 1."""
    if isinstance(result, dict):
        return {str(part): np.asarray(column) for part, column in result.items()}
    if result.ndim == 1:
        return result
    return {str(number): column for number, column in enumerate(result.T, start=1)}


def _refuses_to_extrapolate(spline: Callable, arguments: list, named: dict) -> bool:
    settings = inspect.signature(spline).bind_partial(None, *arguments, **named)
    settings.apply_defaults()
    return settings.arguments["extrapolation"] in ("raise", "na")


def _within_range(values: np.ndarray, low: float, high: float, spline: str, scope: Scope) -> np.ndarray:
    """Report the values outside a spline's range, and move each to the nearer end."""
    outside = (values < low) | (values > high)
    if outside.any():
        first = values[outside.argmax()]
        scope.on_outside(outside, f"{spline} spans {low:.10g} to {high:.10g}, but has the value {first:.10g}")
    return np.clip(values, low, high)


def level_order(level: Level) -> tuple[bool, str | tuple[float, str]]:
    """Return a key that sorts numbers first, in order of size, even when they are text."""
    if isinstance(level, str) and not re.fullmatch(r"-?\d{1,18}(\.\d+)?", level):
        return True, level
    return False, (float(level), str(level))


expression = lru_cache(maxsize=256)(Expression)
