"""Penalties for `penalty=`: the base class for your own, and MCP and SCAD."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array, Scalar
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced


class Penalty:
    """A function of the coefficients that is added to the mean loss. A subclass gives `value`.

    Autodiff finds the rest, including the slope on each side of a kink. Each coefficient may have one kink
    of its own, as |coef - kinks| has. A plain function `penalty(coef)` is the same, with any kinks at zero.

    Attributes:
        kinks: where they lie; a number, or an array shaped like `coef`.
        strength: optional. If a subclass has it, `fit_path` fits at each value of its grid in place of it;
            or times it, if it has an entry for each column. With a table it may go by term, as `l1` may.
        keeps_all_levels: whether a factor keeps a column for its first level, as it does under `l1`.

    >>> import jax.numpy as jnp, jaxgd
    >>> class NearOne(jaxgd.Penalty):
    ...     kinks = 1.0
    ...     def value(self, coef):
    ...         return 0.5 * jnp.abs(coef - 1).sum()
    >>> jaxgd.fit([0, 1, 2, 3], [0, 1.2, 2.4, 3.6], penalty=NearOne()).coef.tolist()
    [1.0]
    """

    kinks: ArrayLike = 0.0
    keeps_all_levels: ClassVar[bool] = False

    def value(self, coef: Array) -> Scalar:
        """Return the penalty, in JAX. `coef` has the shape of `model.coef`."""
        raise InputError(f"{type(self).__name__} must define value(self, coef)")

    def with_strength(self, strength: float) -> Self:
        """Return a copy for one place in a path. A single `strength` is replaced, and several are multiplied."""
        own = self.strength  # type: ignore[attr-defined]
        if isinstance(own, Mapping):
            return replace_strength(self, {name: strength * factor for name, factor in own.items()})
        factors = np.asarray(own, np.float64) if np.size(own) > 1 else np.ones(np.shape(own))
        return replace_strength(self, strength * factors)


def replace_strength[P: Penalty](penalty: P, strength: object) -> P:
    """Return a copy of the penalty that has this `strength`."""
    changed = copy.copy(penalty)
    object.__setattr__(changed, "strength", strength)  # a subclass may be a frozen dataclass
    return changed


@dataclass(frozen=True)
class _FoldedConcave(Penalty):
    """A lasso near zero that levels off, so that large coefficients are not shrunk."""

    strength: ArrayLike | Mapping | None = None  # None is for `fit_path`
    gamma: float = 0.0
    keeps_all_levels: ClassVar[bool] = True
    least_gamma: ClassVar[int]

    def _settings(self, coef: Array) -> tuple[Array, Array]:
        """Return the strength for each row of `coef`, and gamma. As arrays, their values are not compiled in."""
        name = type(self).__name__
        gamma = self.gamma if is_traced(self.gamma) else np.array(self.gamma, float)
        if not is_traced(gamma) and not self.least_gamma < gamma < np.inf:
            raise InputError(f"{name} needs gamma > {self.least_gamma}, not {self.gamma}")
        strength = self.strength if is_traced(self.strength) else _read_strength(name, self.strength)
        if strength.shape not in ((), coef.shape[:1]):
            raise InputError(
                f"strength has shape {strength.shape}; give one number, or one for each of {len(coef)} columns"
            )
        return strength.reshape(-1, *[1] * (coef.ndim - 1)), gamma.reshape(1)


def _read_strength(name: str, given: object) -> np.ndarray:
    if given is None:
        raise InputError(f"{name} needs a strength, as in {name}(0.1), except in fit_path")
    strength = real_array(f"{name}'s strength", given).astype(float)
    is_valid = (strength >= 0) & (strength < np.inf)
    reject(f"{name}'s strength", strength, ~is_valid, "it must be finite and >= 0", ("column",))
    return strength


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MCP(_FoldedConcave):
    """The minimax concave penalty (Zhang, 2010). Its slope falls from `strength` at 0 to none at gamma * strength.

    With t = min(|coef|, gamma * strength), it is the sum of strength * t - t^2 / (2 gamma).
    """

    gamma: float = 3.0
    least_gamma: ClassVar[int] = 1

    def value(self, coef: Array) -> Scalar:
        strength, gamma = self._settings(coef)
        size = jnp.minimum(jnp.abs(coef), gamma * strength)
        return jnp.sum(strength * size - size**2 / (2 * gamma))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SCAD(_FoldedConcave):
    """The smoothly clipped absolute deviation (Fan and Li, 2001): a lasso up to `strength`, which then levels off.

    With t = min(|coef|, gamma * strength), it is the sum of strength * t - max(t - strength, 0)^2 / (2 (gamma - 1)).
    """

    gamma: float = 3.7
    least_gamma: ClassVar[int] = 2

    def value(self, coef: Array) -> Scalar:
        strength, gamma = self._settings(coef)
        size = jnp.minimum(jnp.abs(coef), gamma * strength)
        return jnp.sum(strength * size - jnp.maximum(size - strength, 0) ** 2 / (2 * (gamma - 1)))


NAMED = {"mcp": MCP, "scad": SCAD}
