"""A formula's text as a `ModelSpec`. formulaic parses it, once its size is known to be within the limits."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxgd._core.errors import InputError, listed, needs
from jaxgd._io.tables.encoding import Source
from jaxgd._io.tables.expressions import LONGEST, too_deep
from jaxgd._io.tables.model_spec import ModelSpec, Product

if TYPE_CHECKING:
    from formulaic import SimpleFormula
    from formulaic.parser.types import ASTNode, Token

LONGEST_FORMULA = 50 * LONGEST  # characters
MOST_TERMS = 10_000  # that a product or a power may give
MOST_MULTIPLICATIONS = 500_000  # of terms, in expanding a power; they take formulaic a few seconds
_USAGE = 'a formula has the form "y ~ a + b"'
_INTERCEPT: Product = (Source("1", computed=True),)


def parse_model(formulas: str | Mapping, available: Sequence, outputs: tuple[str, ...]) -> ModelSpec:
    """Return the terms and targets of a formula, or of one for each of a loss's named outputs.

    A single formula serves the first of them. `available` are the columns that "." stands for.
    """
    if not outputs and isinstance(formulas, str):
        return parse_formula(formulas, available)
    if not outputs:
        raise InputError(
            'a formula for each output needs a loss that names them, as in jaxgd.Loss(function, outputs=("a", "b"))'
        )
    by_output = _parse_each(_by_name(formulas, outputs), available)
    first = next(iter(by_output.values()))
    if len(outputs) == 1:
        return first
    specs = [by_output.get(name, ModelSpec([], [])) for name in outputs]
    if len({spec.intercept for spec in specs}) > 1:
        raise InputError(
            "either every output has an intercept or none does. Give each a formula with `0 +`, or leave that out"
        )
    return ModelSpec(
        [term for spec in specs for term in spec.terms],
        first.targets,
        first.intercept,
        frozenset().union(*(spec.named for spec in specs)),
        outputs,
        tuple(index for index, spec in enumerate(specs) for _ in spec.terms),
    )


def _by_name(formulas: str | Mapping, outputs: tuple[str, ...]) -> Mapping[str, str]:
    if isinstance(formulas, str):
        return {outputs[0]: formulas}
    for name in formulas:
        if name not in outputs:
            raise InputError(f"there is a formula for {name!r}, but the loss's outputs are {listed(outputs)}")
    return formulas


def _parse_each(formulas: Mapping[str, str], available: Sequence) -> dict[str, ModelSpec]:
    """Parse each formula with the one left side that they have, so that "." leaves out the target in all."""
    for formula in formulas.values():
        _require_formula(formula)
    with_target = [formula for formula in formulas.values() if not _is_one_sided(formula)]
    if len(with_target) != 1:
        raise InputError('exactly one of the formulas must name the target, as in {"a": "y ~ x", "b": "~ z"}')
    targets = parse_formula(with_target[0], available).targets
    left = " + ".join(f"{{{source.name}}}" if source.computed else f"`{source.name}`" for source in targets)
    return {
        name: parse_formula(f"{left} {formula}" if _is_one_sided(formula) else formula, available)
        for name, formula in formulas.items()
    }


def _is_one_sided(formula: str) -> bool:
    return formula.lstrip().startswith("~")


def _require_formula(formula: object) -> None:
    if not isinstance(formula, str) or "~" not in formula:
        raise InputError(f"{_USAGE}, not {formula!r}")
    if len(formula) > LONGEST_FORMULA:
        raise InputError(f"a formula may have {LONGEST_FORMULA:,} characters, not {len(formula):,}")


def parse_formula(formula: str, available: Sequence) -> ModelSpec:
    """Return the terms and targets of one formula."""
    _require_formula(formula)
    left, right, named = _expand(formula, [name for name in available if isinstance(name, str)])
    targets = _targets(formula, left, right)
    terms = [term for term in right if term != _INTERCEPT]
    return ModelSpec(terms, targets, _INTERCEPT in right, named)


def _targets(formula: str, left: list[Product], right: list[Product]) -> list[Source]:
    if any(len(term) > 1 for term in left):
        raise InputError(f"the left of {formula!r} has a product; write it as I(a * b)")
    if shared := set(left) & set(right):
        (target,) = shared.pop()
        raise InputError(f"{target.name} is on both sides of the formula")
    return [term[0] for term in left]


def _expand(formula: str, available: list[str]) -> tuple[list[Product], list[Product], frozenset]:
    """Return the terms of each side, and the names that are written out."""
    with needs("formula", "a formula"):
        import formulaic
    context = {"__formulaic_variables_available__": available}
    try:
        nodes = _children_first(formulaic.parser.DefaultFormulaParser().get_ast(formula, context=dict(context)))
        _require_few_terms(nodes, len(available))
        parsed = formulaic.Formula.from_spec(formula, context=context, ordering="none")
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise InputError(f"cannot read the formula {formula!r}: {str(error).splitlines()[0]}") from None
    except RecursionError:  # formulaic has Python parse and print each expression
        raise too_deep() from None
    left = getattr(parsed, "lhs", None)
    right = getattr(parsed, "rhs", None)
    if not (isinstance(left, formulaic.SimpleFormula) and isinstance(right, formulaic.SimpleFormula) and left):
        raise InputError(f"{_USAGE}, not {formula!r}")
    named = frozenset(node.token for node in nodes if hasattr(node, "token"))
    return _products(left), _products(right), named


def _products(side: "SimpleFormula") -> list[Product]:
    return [
        tuple(Source(factor.expr, computed=factor.eval_method.name != "LOOKUP") for factor in term.factors)
        for term in side
    ]


def _children_first(root: "ASTNode | Token | None") -> list:
    """List the nodes of a syntax tree without recursion, since a long sum is a deep tree."""
    nodes = [root]
    for node in nodes:
        nodes.extend(getattr(node, "args", ()))
    return nodes[::-1]


def _require_few_terms(nodes: list, columns: int) -> None:
    """Bound the number of terms that each operator gives, without forming any."""
    terms: dict[int, int] = {}
    for node in nodes:
        if not hasattr(node, "operator"):
            terms[id(node)] = 1
            continue
        operands = [terms[id(operand)] for operand in node.args]
        match node.operator.symbol, operands:
            case ".", []:
                count = columns
            case "-", [kept, _]:
                count = kept
            case ":", [left, right]:
                count = _within_limit(left * right)
            case "*", [left, right]:
                count = _within_limit(left + right + left * right)
            case "**" | "^", [base, _]:
                count = _terms_of_power(base, str(node.args[1]))
            case _:
                count = sum(operands)
        terms[id(node)] = count


def _terms_of_power(base: int, exponent: str) -> int:
    """Return the number of terms in a power of a sum. formulaic forms all base ** exponent, though few differ."""
    if not (exponent.isdecimal() and 0 < float(exponent) < math.inf):
        raise InputError("in a formula, ** takes a whole number above 0. For the power of a column, write I(x ** 0.5)")
    power = int(exponent)
    log_multiplications = math.log(power) + power * math.log(max(base, 1))
    if log_multiplications > math.log(MOST_MULTIPLICATIONS):
        raise InputError(
            f"a sum of {base:,} terms to the power {power:,} takes too long to expand; "
            f"the limit is {MOST_MULTIPLICATIONS:,} multiplications. For the power of a column, write I(x ** 2)"
        )
    return _within_limit(sum(math.comb(base, size) for size in range(1, min(base, power) + 1)))


def _within_limit(terms: int) -> int:
    if terms > MOST_TERMS:
        raise InputError(f"a product in the formula expands to {terms:,} terms or more; the limit is {MOST_TERMS:,}")
    return terms
