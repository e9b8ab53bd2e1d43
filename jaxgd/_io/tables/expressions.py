"""The expressions in a formula, such as log(exposure). They are interpreted here and never run as Python."""

import ast
import copy
import inspect
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.errors import InputError, needs
from jaxgd._io.tables.columns import Column, Labels, as_labels

LONGEST = 2000  # characters
DEEPEST = 250  # nested operations; Python's own functions on syntax trees overflow the stack at about 300
LARGEST_SETTING = 200  # a spline's degrees of freedom, say
ELEMENTWISE = {
    name: getattr(np, name)
    for name in [
        "log",
        "log2",
        "log10",
        "log1p",
        "exp",
        "exp2",
        "expm1",
        "sqrt",
        "cbrt",
        "square",
        "power",
        "abs",
        "sign",
        "floor",
        "ceil",
        "round",
        "sin",
        "cos",
        "tan",
        "tanh",
        "arctan",
        "arcsinh",
        "minimum",
        "maximum",
        "clip",
        "where",
    ]
}
_ARITY = {"power": 2, "minimum": 2, "maximum": 2, "clip": 3, "where": 3}
STATEFUL = ("center", "scale", "standardize", "poly", "bs", "cr", "cc")  # formulaic's; they learn from the data
_OPERATORS: dict[type, Callable[..., Any]] = {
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


class Expression:
    """Making one checks all of it against the list. It gives a column, or a dict of them for a spline or a tuple."""

    def __init__(self, text: str) -> None:
        self.text, self.columns, self.stateful = text, list[str](), False
        self.category_of: str | None = None  # the column, if C(...) is applied straight to one
        self.first_level: Any = None  # if C(...) names one
        if len(text) > LONGEST:
            raise InputError(f"an expression may have {LONGEST:,} characters, not {len(text):,}")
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

    def __call__(self, scope: Scope) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._run(scope)
        except InputError:
            raise
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise InputError(f"{self.text} failed: {' '.join(str(error).split())}") from error

    def _compile(self, node: ast.expr) -> Callable[[Scope], Any]:
        match node:
            case ast.Constant(value=str() | int() | float() as value):
                constant = value if isinstance(value, str) else np.float64(min(value, 1e308))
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

    def _call(self, node: ast.Call, name: str) -> Callable[[Scope], Any]:
        match name, node.args, node.keywords:
            case "Q", [ast.Constant(value=str() as column)], []:
                return self._lookup(column)
            case "I", [inner], []:
                return self._compile(inner)
            case "C", [inner, *contrasts], keywords:
                self.category_of = inner.id if isinstance(inner, ast.Name) else None
                return self._category(self._compile(inner), contrasts, keywords)
            case _, arguments, [] if name in ELEMENTWISE and len(arguments) == _ARITY.get(name, 1):
                return self._apply(ELEMENTWISE[name], arguments)
            case _, [inner, *arguments], keywords if name in STATEFUL:
                named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                settings = [ast.literal_eval(argument) for argument in arguments]
                for size in (
                    named.get("df"),
                    named.get("degree"),
                    *settings[: 3 * (name in ("poly", "bs", "cr", "cc"))],
                ):
                    if isinstance(size, int | float) and size > LARGEST_SETTING:
                        raise InputError(f"in {self.text}, df and degree are limited to {LARGEST_SETTING}")
                if not any(key.startswith("_") for key in named):
                    return self._transform(name, self._compile(inner), settings, named, ast.unparse(node))
        raise self._unlisted(node)

    def _tuple(self, nodes: list[ast.expr]) -> Callable[[Scope], dict]:
        parts = [self._compile(node) for node in nodes]
        return lambda scope: {str(index): self._plain(part(scope)) for index, part in enumerate(parts)}

    def _lookup(self, name: str) -> Callable[[Scope], Column]:
        self.columns.append(name)
        return lambda scope: scope.column(name)

    def _apply(self, function: Callable[..., Any], nodes: list, text_too: bool = False) -> Callable[[Scope], Any]:
        operands = [self._compile(node) for node in nodes]

        def run(scope: Scope) -> Any:
            values = [self._plain(operand(scope), text_too) for operand in operands]
            found = function(*values)
            for value in values[: 1 if function is np.where else None]:  # a comparison must not hide a NaN
                if getattr(value, "dtype", None) == np.float64 and np.isnan(value).any():
                    found = np.where(np.isnan(value), np.nan, found)
            return found

        return run

    def _plain(self, value: Any, text_too: bool = False) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.astype(np.float64)
        if text_too and not isinstance(value, dict):
            return value.as_given() if isinstance(value, Labels) else value
        example = f", such as {value.levels[0]!r}" if isinstance(value, Labels) and value.levels else ""
        raise InputError(
            f"{self.text} needs numbers, but is given {'a spline' if isinstance(value, dict) else 'text'}{example}"
        )

    def _category(self, inner: Callable, contrasts: list, keywords: list[ast.keyword]) -> Callable[[Scope], Labels]:
        order: list = []
        listed: list | None = None
        for option in [*(keyword.value for keyword in keywords), *contrasts]:
            match option:
                case ast.List() | ast.Tuple():
                    listed = list(ast.literal_eval(option))
                    order = [*order, *listed]
                case ast.Call(func=func, args=given, keywords=named) if ast.unparse(func) in (
                    "contr.treatment",
                    "Treatment",
                ):
                    order = [*map(ast.literal_eval, [*given, *(keyword.value for keyword in named)]), *order]
                case _:
                    raise InputError(f"in {self.text}, C takes only levels=[...] and contr.treatment(reference)")

        def run(scope: Scope) -> Labels:
            labels = as_labels(inner(scope))
            if listed is not None and scope.learning:
                self._require_listed(labels, listed)
            if not (order and scope.learning):
                return labels
            own = labels.levels if labels.ordered else sorted(labels.levels, key=level_order)
            levels = list(dict.fromkeys([*(str(each) if str(each) in own else each for each in order), *own]))
            index = {level: code for code, level in enumerate(levels)}
            return Labels(np.array([*map(index.get, labels.levels), -1])[labels.codes], levels, True, True)

        self.first_level = order[0] if order else None
        return run

    def _require_listed(self, labels: Labels, listed: list) -> None:
        allowed = {*listed, *map(str, listed)}
        for code in np.flatnonzero(np.bincount(labels.codes[labels.codes >= 0])):
            if labels.levels[code] not in allowed:
                raise InputError(
                    f"{self.text} does not list the level {labels.levels[code]!r}, which the data has. List it, or "
                    "drop its rows. To choose only the first level, write C(x, contr.treatment(level))"
                )

    def _transform(self, name: str, inner: Callable, arguments: list, named: dict, key: str) -> Callable[[Scope], Any]:
        self.stateful = True

        def run(scope: Scope) -> Any:
            with needs("formula", f"{name}(...)"):
                from formulaic.transforms import TRANSFORMS
            state = scope.state.setdefault(key, {}) if scope.learning else copy.deepcopy(scope.state[key])
            if isinstance(state.get("constraints"), list):  # as a saved model holds it
                state["constraints"] = np.array(state["constraints"])
            transform: Any = TRANSFORMS[name]
            values = self._plain(inner(scope))
            if "lower_bound" in state and not scope.learning and _refuses_to_extrapolate(transform, arguments, named):
                values = _within_range(values, state["lower_bound"], state["upper_bound"], key, scope)
            found = transform(values, *arguments, _state=state, **named)
            found = getattr(found, "__wrapped__", found)
            if isinstance(found, dict):
                return {str(part): np.asarray(values) for part, values in found.items()}
            return found if found.ndim == 1 else {str(index + 1): values for index, values in enumerate(found.T)}

        return run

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
    return InputError(
        f"an expression may chain or nest {DEEPEST} operations, and no more; compute it as a column first"
    )


def _depth(tree: ast.expr) -> int:
    depth, level = 0, [tree]
    while level := [child for node in level for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]:
        depth += 1
    return depth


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


def level_order(level: Any) -> tuple[bool, Any]:
    """Numbers first, in order of size, even when they are text."""
    if isinstance(level, str) and not re.fullmatch(r"-?\d{1,18}(\.\d+)?", level):
        return True, level
    return False, (float(level), str(level))


expression = lru_cache(maxsize=256)(Expression)
