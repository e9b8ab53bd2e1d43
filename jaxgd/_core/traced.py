"""A user's function once it is traced: its code as a value, and the arrays that it closed over. `tracing` makes one."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import derivatives, jax_internals, tolerances
from jaxgd._core.arrays import epsilon, pytree, static
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.packing import Packing, from_real_parts

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr

# JAX reuses a trace only under the value of this context that it was made under.
cache_context = jax.make_user_context(None)


class Inputs(NamedTuple):
    """The leaves of a trace's arguments."""

    types: tuple[jax.ShapeDtypeStruct, ...]
    is_parameter: tuple[bool, ...]

    @classmethod
    def of(cls, closed: PyTree, args: tuple, named: dict) -> "Inputs":
        counts = [len(jax.tree.leaves(part)) for part in (args[0], args[1:], named)]
        types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals[-sum(counts) :])
        return cls(types, tuple(np.repeat([True, False, True], counts).tolist()))

    def split(self, leaves: PyTree) -> tuple[list, list]:
        """Return the parameters, and the others."""
        marked = list(zip(leaves, self.is_parameter, strict=True))
        return [leaf for leaf, mark in marked if mark], [leaf for leaf, mark in marked if not mark]


@dataclass(frozen=True)
class Program:
    """The code. Equal code shares one compiled program."""

    jaxpr: "Jaxpr" = field(compare=False)
    key: tuple
    inputs: Inputs = field(compare=False)
    context: object = field(compare=False)  # the value of `cache_context` that it was traced under
    is_narrow: bool = False  # it was traced with x64 off, whatever the caller's setting
    support: derivatives.Support = derivatives.Support()  # noqa: RUF009
    # The shapes of a result that is a pytree or complex. The code returns its `real_parts` as one vector.
    result: PyTree = field(compare=False, default=None)
    # Equal to no other trace's. The jaxpr may refer to a small array of the user's, which can change later.
    identity: object = field(compare=False, default_factory=object)

    def run(self, constants: list[Array], leaves: list[Array]) -> jax.Array:
        if self.is_narrow:
            leaves = [jnp.asarray(leaf, each.dtype) for leaf, each in zip(leaves, self.inputs.types, strict=True)]
        with cache_context(self.context):  # a custom derivative's helpers are traced only now
            return jax_internals.evaluate(self.jaxpr, constants, leaves)

    def of_vector(self, x: Array, others: list[Array]) -> Array:
        """Return the flat result of the flat parameters. `others` are the constants, and then the other leaves."""
        n_constants = len(others) - self.inputs.is_parameter.count(False)
        parameters = iter(Packing.of(self.inputs.split(self.inputs.types)[0]).unpack(x))
        rest = iter(others[n_constants:])
        leaves = [next(parameters if mark else rest) for mark in self.inputs.is_parameter]
        leaves = [jnp.asarray(leaf, each.dtype) for leaf, each in zip(leaves, self.inputs.types, strict=True)]
        return self.run(others[:n_constants], leaves).ravel().astype(x.dtype)

    @cached_property
    def accuracy(self) -> tolerances.Accuracy:
        noise = tolerances.ADAPTIVE_NOISE if jax_internals.may_be_adaptive(self.jaxpr) else 0.0
        return tolerances.Accuracy(jax_internals.coarsest_epsilon(self.jaxpr), noise)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:  # each compiled call asks for it
        return hash(self.key)

    @cached_property
    def text(self) -> str:
        """The key with no memory addresses, so that it is the same in any process."""
        return re.sub("0x[0-9a-f]{6,}", "", repr(self.key))


@pytree
class Traced:
    """A traced function that returns one array. The arrays it closed over are passed as data."""

    constants: list[Array]
    least_sizes: Array | None  # of the flat parameters, if some derivative is taken from differences
    program: Program = static()

    def __call__(self, *args: PyTree, **named: PyTree) -> jax.Array:
        program = self.program
        leaves = jax.tree.leaves((args, named))
        if self.least_sizes is None:
            return program.run(self.constants, leaves)
        parameters, others = program.inputs.split(leaves)
        x = jnp.concatenate(list(map(jnp.ravel, parameters)), dtype=float)
        step = max(program.accuracy.epsilon, epsilon(x)) ** (1 / 3)
        function = derivatives.completed(program.of_vector, program.support, step)
        return jnp.reshape(function(x, jnp.asarray(self.least_sizes, x.dtype), [*self.constants, *others]), self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return jax_internals.output_shape(self.program.jaxpr)

    def restored(self, output: np.ndarray) -> PyTree:
        """Return what the function itself would have, given the output of a call."""
        return output if self.program.result is None else from_real_parts(output, self.program.result)

    def copied(self) -> "Traced":
        """Return it with its own arrays, since the user may write to one that the function closes over."""
        constants = [np.array(each) if isinstance(each, np.ndarray) else each for each in self.constants]
        return replace(self, constants=constants)

    def cells(self) -> int:
        """Return the size of its largest array, computed or closed over, as a measure of the work in one call."""
        return max([jax_internals.largest_value(self.program.jaxpr), *map(np.size, self.constants)])

    def digest(self) -> str:
        """Return a hash of the code and of the arrays that it closed over."""
        content = repr((self.program.text, list(map(jax_internals.array_key, self.constants))))
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()

    def is_quadratic(self) -> bool:
        """Return whether the code is a polynomial of degree two or less in its first argument."""
        return jax_internals.is_quadratic(self.program.jaxpr, len(self.constants))

    def is_piecewise(self) -> bool:
        """Return whether the code chooses between branches, so that it may have a kink."""
        return jax_internals.is_piecewise(self.program.jaxpr)
