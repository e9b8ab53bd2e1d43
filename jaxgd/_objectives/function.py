"""Any function of a pytree, as an objective of one flat vector."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._core.arrays import epsilon, probe_vector, pytree, static
from jaxgd._core.backend import Array, Scalar, absolute, diagonal, namespace
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.protocols import Evaluation, Objective, Query
from jaxgd._objectives.added_terms import AddedTerms
from jaxgd._objectives.flat import Flat

_START_SHARE = 1e-2  # of its start that a parameter's size counts, so that one whose optimum is 0 has a size too


@pytree
class FunctionTraits:
    """The `Traits` of a function of which nothing is known."""

    penalty: Nonsmooth
    start: Array
    start_value: Scalar
    may_have_plateaus: bool = static(default=False)
    hessian_cost = 0
    strong_convexity = None
    may_have_saddles = True

    def tolerance_scale(self, params: Array, evaluation: Evaluation, hvp: Callable[[Array], Array]) -> Scalar:
        """Return the smaller of the fall so far and the value's size; either may be huge for no good reason."""
        xp = namespace(params)
        fall = abs(self.start_value - evaluation.value)
        probe = probe_vector(len(params)).astype(params.dtype)

        def by_size(size: Array) -> Array:
            return epsilon(params) ** 0.5 * abs(size * probe * hvp(size * probe)).sum()

        # Both vanish at a minimum of zero, where only the size of the parameters sets a scale. One that has rightly
        # become tiny has a vast curvature, so what its start adds is limited to the fall.
        with_start = xp.minimum(by_size(absolute(params) + _START_SHARE * absolute(self.start)), fall)
        return xp.maximum(xp.minimum(fall, abs(evaluation.value)), xp.maximum(by_size(absolute(params)), with_start))


@pytree
class FunctionObjective(Objective):
    """A function that returns one number."""

    function: Flat
    own_traits: FunctionTraits
    added: AddedTerms = AddedTerms()
    compiled = True

    @property
    def traits(self) -> FunctionTraits:
        return self.own_traits

    @property
    def is_adaptive(self) -> bool:
        return bool(self.function.accuracy.noise)

    def smooth_value(self, params: Array) -> Array:
        return self.function(params).reshape(()) + self.added.value(params)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        x = query.params

        def gradient_of(x: Array) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(self.smooth_value)(x)
            return gradient, (value, gradient)

        matrix, (value, gradient) = (jax.jacfwd(gradient_of, has_aux=True) if hessian else gradient_of)(x)
        penalty = self.traits.penalty
        value = value + penalty.value(x)
        gradient = penalty.finite_where_blocked(x, gradient)
        # The terms that may have cancelled in the value are guessed from its Taylor series about zero.
        terms = jnp.abs(gradient * x).sum()
        if hessian:
            terms += jnp.nan_to_num(jnp.abs(diagonal(matrix)) * x**2, posinf=0).sum()
        size = jnp.abs(value) + terms
        accuracy = self.function.accuracy
        rounding = accuracy.rounding(x) * size + accuracy.noise_floor(terms)
        # A sum of squares has the noise of its terms, times their residuals.
        noise = accuracy.noise * jnp.sqrt(jnp.abs(value) * size) if accuracy.noise else None
        return Evaluation(value, gradient, rounding, matrix if hessian else None, noise=noise)

    @jit
    def hvp(self, params: Array, direction: Array) -> Array:
        return jax.jvp(jax.grad(self.smooth_value), (params,), (direction,))[1]
