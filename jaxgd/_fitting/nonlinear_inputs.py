"""The bounds, constraints and penalties of `minimize` and `fit_curve`, checked and made flat."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import allows_no_value, reject
from jaxgd._core.backend import Array, PyTree, namespace
from jaxgd._core.bounds import require_two_sides
from jaxgd._core.constraints import Given, read_constraints, stacked_rows
from jaxgd._core.errors import InputError, suggestion
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Bounds, Nonsmooth
from jaxgd._core.packing import Packing, outline_of
from jaxgd._core.partition import Partition
from jaxgd._fitting.validation import GivenPenalty, read_penalty
from jaxgd._objectives.added_terms import AddedTerms, Lagrangian
from jaxgd._objectives.custom_penalty import CustomPenalty
from jaxgd._objectives.flat import Flat
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.penalties import Penalties
from jaxgd.penalties import Penalty


class Restrictions(NamedTuple):
    """The arguments that hold the parameters back, as they were given."""

    bounds: PyTree = None
    fixed: PyTree = None
    constraints: PyTree = None
    l1: PyTree = 0
    penalty: GivenPenalty = None

    def read(self, packing: Packing, partition: Partition, start: Array) -> tuple[Nonsmooth, AddedTerms, Penalties]:
        """Return their nonsmooth and their smooth terms, and the penalties alone."""
        sides = _read_bounds(self.bounds, packing, partition)
        if (fixed := read_fixed(partition.parameters_of(self.fixed), packing)).any():
            sides = _with_fixed(sides or (-np.inf, np.inf), fixed, start, packing)
        penalties = Penalties(
            l1=_read_l1(partition.parameters_of(self.l1), packing),
            custom=_read_penalty(self.penalty, packing, partition),
        )
        layout = Layout.shared(packing.size, n_outputs=1, n_extras=0, intercept=False)
        kinks = penalties.nonsmooth(layout, np.ones(packing.size, start.dtype)).terms
        nonsmooth = Nonsmooth(kinks if sides is None else (*kinks, Bounds(*sides)))
        lagrangian = _read_lagrangian(self.constraints, packing, partition, nonsmooth.project_on_domain(start))
        return nonsmooth, AddedTerms(penalties.custom, lagrangian), penalties


def _per_parameter(given: PyTree, packing: Packing, default: float, usage: str) -> Array:
    """Return a flat vector from None, a number, or a pytree like the parameters that may leave some out."""
    like = packing.structure.unflatten(list(map(np.zeros, packing.shapes)))
    try:
        return packing.join(_flat_side(given, like, default)).astype(float)
    except (ValueError, TypeError) as error:
        raise InputError(f"{usage}: {error}") from None


def _read_bounds(bounds: PyTree, packing: Packing, partition: Partition) -> tuple[Array, Array] | None:
    if bounds is None:
        return None
    usage = "bounds must be (lower, upper), each None, a number, or shaped like init"
    require_two_sides(bounds, usage)
    lower, upper = (
        _per_parameter(partition.parameters_of(side), packing, end, usage)
        for side, end in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    if namespace(lower, upper) is np and (is_empty := allows_no_value(lower, upper)).any():
        index = int(is_empty.argmax())
        raise InputError(f"bounds for {packing.name(index)} allow no value: {lower[index]} to {upper[index]}")
    return lower, upper


def read_fixed(fixed: PyTree, packing: Packing) -> np.ndarray:
    """Mark the flat parameters that are named, or that a mask marks. A name covers all that lies under it."""
    if fixed is None:
        return np.zeros(packing.size, bool)
    names = [fixed] if isinstance(fixed, str) else fixed
    if isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names):
        labels = packing.labels()
        marked = np.zeros(packing.size, bool)
        for name in names:
            matches = [bool(re.match(re.escape(name) + r"($|[.\[])", label)) for label in labels]
            if not any(matches):
                raise InputError(f"fixed names {name!r}, which is not a parameter; {suggestion(name, labels)}")
            marked |= matches
        return marked
    usage = "fixed must be names, or a mask of True and False that is shaped like init"
    if any(is_traced(leaf) or np.asarray(leaf).dtype != bool for leaf in jax.tree.leaves(fixed)):
        raise InputError(f"{usage}. A fixed parameter takes its value from init")
    return np.asarray(_per_parameter(fixed, packing, 0, usage)) > 0


def _with_fixed(sides: tuple, fixed: np.ndarray, start: Array, packing: Packing) -> tuple[Array, Array]:
    """Return the bounds with both sides at the start for the fixed parameters."""
    lower, upper = sides
    xp = namespace(start, lower, upper)
    if xp is np and (is_outside := fixed & ((start < lower) | (start > upper))).any():
        index = int(is_outside.argmax())
        raise InputError(f"{packing.name(index)} is fixed at {start[index]}, which is outside its bounds")
    return xp.where(fixed, start, lower), xp.where(fixed, start, upper)


def _read_l1(l1: PyTree, packing: Packing) -> PyTree:
    if l1 is None or (isinstance(l1, int) and l1 == 0):
        return None
    strength = _per_parameter(l1, packing, 0, "l1 must be a number, or shaped like init")
    if not isinstance(strength, np.ndarray):
        return strength
    reject("l1", strength, ~((strength >= 0) & (strength < np.inf)), "it must be finite and >= 0", ("parameter",))
    return strength if strength.any() else None


def _read_penalty(penalty: GivenPenalty, packing: Packing, partition: Partition) -> CustomPenalty | None:
    """A function takes `params` as `fun` does. A `Penalty` takes one array: the only one, or all made flat."""
    if isinstance(penalty, Penalty):
        return read_penalty(penalty, packing.shapes[0] or (1,) if len(packing.shapes) == 1 else (packing.size,))
    if callable(penalty) and not isinstance(penalty, type):
        penalty = partial(_of_flat, partition.of_parameters(penalty), packing)
    return read_penalty(penalty, (packing.size,))


def _of_flat(function: Callable[[PyTree], Array], packing: Packing, flat: Array) -> Array:
    return function(packing.unpack(flat))


def _read_lagrangian(constraints: PyTree, packing: Packing, partition: Partition, start: Array) -> Lagrangian | None:
    given = read_constraints(constraints, packing.size)

    def part(each: Given) -> tuple[Flat | Array, int]:
        if each.matrix is not None:
            return each.matrix, len(each.matrix)
        assert each.function is not None
        name = f"the function of {each.name}"
        function, _ = Flat.of(
            name, partition.of_parameters(each.function), packing.unpack(start), (), bool(partition.types)
        )
        if outline_of(function.traced.program.result) is not None:
            raise InputError(f"{name} returns a dict, whose order is lost; return an array or a list")
        return function, int(np.prod(function.traced.shape))

    read = list(map(part, given))
    if not any(count for _, count in read):
        return None
    parts, counts = zip(*read, strict=True)
    lower, upper, names = stacked_rows(given, counts)
    return Lagrangian(parts, lower, upper, np.zeros(len(lower)), np.ones(len(lower)), names)


def _flat_side(side: PyTree, like: PyTree, default: float) -> list[Array]:
    """Return one flat array for each leaf of `like`."""
    if not isinstance(like, np.ndarray):
        return [flat for part, child in _children(side, like) for flat in _flat_side(part, child, default)]
    if is_traced(side):
        return [jnp.broadcast_to(side, like.shape).ravel()]
    cells = np.array(side, object)
    cells[cells == None] = default  # noqa: E711
    return [np.broadcast_to(cells.astype(float), like.shape).ravel()]


def _children(side: PyTree, like: PyTree) -> list[tuple[PyTree, PyTree]]:
    """Pair each child of `like` with its bound. A number or None covers a subtree; a dict may omit keys."""
    children, structure = jax.tree.flatten(like, is_leaf=lambda node: node is not like)
    if side is None or isinstance(side, int | float | np.bool_) or getattr(side, "shape", None) == ():
        return [(side, child) for child in children]
    if isinstance(like, tuple | list) and isinstance(side, tuple | list):
        return list(zip(side, like, strict=True))
    if isinstance(like, dict) and isinstance(side, dict):
        if unknown := side.keys() - like.keys():
            raise ValueError(f"init has no {unknown.pop()!r}")
        side = type(like)(zip(like, map(side.get, like), strict=True))
    return list(zip(structure.flatten_up_to(side), children, strict=True))  # type: ignore[attr-defined]


def box(penalty: Nonsmooth, n_params: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper bounds."""
    lower, upper = (np.asarray(penalty.project_on_domain(np.full(n_params, end))) for end in (-np.inf, np.inf))
    return lower, upper
