"""A quadratic objective reduced to its matrix, so that a step does not read the data."""

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import epsilon, pytree
from jaxgd._core.backend import Array, matmul
from jaxgd._core.protocols import Evaluation, Goal, Objective, Query, evaluate


@pytree
class Quadratic:
    goal: Goal
    centre: Array
    at_centre: Evaluation
    compiled = True

    @classmethod
    def of(cls, objective: Objective, start: Array) -> "Objective":
        """Expand about the minimum: about a far start, the values near the end would cancel."""
        first = evaluate(objective, start, hessian=True)
        assert first.hessian is not None
        if not np.isfinite(first.value + first.hessian.sum()):
            return objective
        inv_scale = np.abs(np.diag(first.hessian)) ** 0.5
        inv_scale[inv_scale == 0] = 1
        centre = (
            start
            - np.linalg.lstsq(first.hessian / np.outer(inv_scale, inv_scale), first.gradient / inv_scale)[0] / inv_scale
        )
        at_centre = evaluate(objective, centre, hessian=True)._replace(fresh=None, coverage=None)
        return cls(objective.goal, centre, at_centre)

    def curve(self, params: Array, direction: Array) -> Array:
        return matmul(self.at_centre.hessian, direction)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        known, step = self.at_centre, query.params - self.centre
        turn = self.curve(query.params, step)
        change = jnp.sum(step * (known.gradient + turn / 2)) + self.goal.penalty.change(self.centre, query.params)
        noise = known.noise + 4 * epsilon(step) * jnp.abs(change)
        found = known._replace(value=known.value + change, gradient=known.gradient + turn, noise=noise)
        return found if hessian else Evaluation(*found[:3])
