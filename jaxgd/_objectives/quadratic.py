"""A quadratic objective reduced to its matrix, so that a step does not read the data."""

import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import pytree
from jaxgd._core.backend import Array, all_finite, matmul
from jaxgd._core.protocols import Evaluation, Objective, Query, Traits, evaluate


@pytree
class Quadratic(Objective):
    """f(c) + g'(x - c) + (x - c)' H (x - c) / 2 about a centre c, plus the nonsmooth penalty."""

    own_traits: Traits
    centre: Array
    at_centre: Evaluation
    compiled = True

    @classmethod
    def of(cls, objective: Objective, start: Array) -> Objective:
        """Expand about the minimum: about a far start, the values near the end would cancel."""
        first = evaluate(objective, start, hessian=True)
        assert first.hessian is not None
        if not all_finite(first.value, first.hessian):
            return objective
        scale = np.abs(np.diag(first.hessian)) ** 0.5
        scale[scale == 0] = 1
        centre = start - np.linalg.lstsq(first.hessian / np.outer(scale, scale), first.gradient / scale)[0] / scale
        return cls(
            objective.traits,
            centre,
            evaluate(objective, centre, hessian=True)._replace(is_fresh=None, hessian_point=None),
        )

    @property
    def traits(self) -> Traits:
        return self.own_traits

    def hvp(self, params: Array, direction: Array) -> Array:
        assert self.at_centre.hessian is not None
        return matmul(self.at_centre.hessian, direction)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        known = self.at_centre
        step = query.params - self.centre
        gradient_change = self.hvp(query.params, step)
        change = jnp.sum(step * (known.gradient + gradient_change / 2))
        change += self.traits.penalty.difference(self.centre, query.params)
        value = known.value + change
        gradient = known.gradient + gradient_change
        rounding = known.rounding + tolerances.rounding(step) * jnp.abs(change)
        if not hessian:
            return Evaluation(value, gradient, rounding)
        return known._replace(value=value, gradient=gradient, rounding=rounding)
