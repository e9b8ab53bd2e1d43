"""The examination of a candidate for any function: where curvature has vanished, try points further off.

A zero gradient and a flat Hessian fit an inflection, a plateau and a valley with no end as well as a
minimum. Only values tell them apart. They are taken along the last step, along each axis that has no
curvature, and along mixtures of those, at distances that grow fourfold.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon, limits
from jaxgd._core.backend import Array, Flag, Scalar, absolute, like, matmul, namespace, update_if
from jaxgd._core.jit import jit
from jaxgd._core.protocols import Objective, Query
from jaxgd._fitting.verdict import Candidate, Examination, Finding
from jaxgd._solvers.base import Diagnostics

_DISTANCES = np.array([[1], [-1]]) * 4.0 ** np.arange(24)  # multiples of a direction, on each side
_AXIS_LENGTH = 1e-6  # of the parameter's size, so that the distances reach 1e8 times it
_ADAPTIVE_REACH = 0.5  # of the parameter's size
# A term such as x y z shows only along a mixture of axes.
_MOST_AXES = 20
_MIXTURES = 12
_NEAREST = 3  # distances at each of which a continuous function has another value
# Of a parameter's peak.
_NO_CURVATURE = 1e-12
_NO_CURVATURE_ULPS = 4
_SLOW_RATE = 0.1  # of one gap to the last; it is 0.125 at a cubic's inflection
_CANCELLED = 1e6  # a ratio of squares, so effects a thousand times their sum
_NOISE_IN_GAP = 1e-4  # of the value's rounding. A gap that is made of the gradient's rounding is far smaller still
_EXACT = 1e-20  # of the curvature along x: a larger value is not zero, however large its rounding is taken to be
_LONG_PATH = 100  # steps
_STILL = 1e-9  # of a parameter; a smaller part of the last step is rounding
_ERROR_MARGIN = 1e3  # the rounding and the gap are estimates, so a change in value must be well beyond both
_SCALE_MARGIN = 1e-10  # and beyond this share of the tolerance scale
# The steps are steady if the last few are nearly as long as the few before.
_STEADY_STEPS = 5
_STEADY_SHARE = 0.9
# Newton's gap falls by 1/e a step along an exponential tail, by less along a power's, and by more near a minimum.
_TAIL_RATES = (0.35, 0.7)


class Approach(NamedTuple):
    """How the solver came to the candidate."""

    direction: Array
    is_steady: Flag  # its steps were not getting shorter

    @classmethod
    def of_path(cls, x: Array, found: Diagnostics, path: np.ndarray | None) -> "Approach":
        if path is None:
            return cls.of_rate(found)
        lengths = np.abs(np.diff(path[-2 * _STEADY_STEPS - 1 :], axis=0)).max(axis=1, initial=0)
        earlier = lengths[:-_STEADY_STEPS].sum()
        is_steady = np.bool_(
            len(path) >= 2 * _STEADY_STEPS and lengths[-_STEADY_STEPS:].sum() > _STEADY_SHARE * earlier > 0
        )
        has_underflowed = not found.step.any()
        return cls(x - path[max(-3, -len(path))] if has_underflowed else found.step, is_steady)

    @classmethod
    def of_rate(cls, found: Diagnostics) -> "Approach":
        """For a run that kept no path."""
        has_underflowed = (found.gap == 0) & found.step.any()
        return cls(found.step, has_underflowed | ((found.rate > _TAIL_RATES[0]) & (found.rate < _TAIL_RATES[1])))


class FunctionExaminer(NamedTuple):
    """What is known of a function or a curve besides the candidate."""

    objective: Objective
    path: np.ndarray | None = None  # the iterates, if they were recorded
    probes: bool = True  # if not, doubts are only reported
    is_gauss_newton: bool = False  # its matrix cannot show a saddle, so a singular one calls for the exact Hessian
    is_convex: Flag = np.True_  # as far as earlier runs have seen
    start: np.ndarray | None = None  # of the first run, for a search on the host

    def examine(self, candidate: Candidate) -> Examination:
        xp = namespace(candidate.x)
        x = candidate.x
        found = candidate.diagnostics
        is_done = candidate.is_optimal & xp.equal(found.bandwidth, 0)
        no_curvature = tolerances.attainable(_NO_CURVATURE, x, _NO_CURVATURE_ULPS)
        free = ~self.objective.traits.penalty.active(x)
        is_flat = free & ~(found.diagonal > no_curvature * found.peak)
        least_pivot = tolerances.attainable(tolerances.SINGULAR_PIVOT, x, 1 / epsilon(x) ** (1 / 3))
        is_low = is_done & (is_flat | (free & ~found.has_pivot_above(least_pivot))).any()
        is_resolved = (found.pivots > no_curvature * found.diagonal) & (found.diagonal > 0)
        is_singular = is_done & self.is_gauss_newton & ~is_resolved.all()

        probed = _Probed(np.False_, np.False_, np.False_, np.False_, x, xp.zeros(len(x), bool))
        if self.probes:
            # An adaptive solver's noise slows the last steps even at a true minimum.
            is_slow = is_done & (found.rate >= _SLOW_RATE) & (not self.objective.is_adaptive)
            is_doubtful = (is_low | is_slow) & ~is_singular
            probed = update_if(
                is_doubtful, lambda blank: self._probe(candidate._replace(x=blank.restart), is_flat), probed
            )
        is_cancelling: Flag = np.False_
        if self.start is not None and is_done and not is_singular and not (is_resolved | ~free).all():
            is_cancelling = self._has_run_off(candidate, self.start)
            if is_cancelling and not probed.parameters.any():
                effects = np.sqrt(found.diagonal) * abs(x)
                probed = probed._replace(parameters=effects == effects.max())
        findings = {
            Finding.CANCELLATION: is_cancelling,
            Finding.LOW_CURVATURE: is_low,
            Finding.SINGULAR: is_singular,
            Finding.NO_DERIVATIVE: probed.has_jumps,
            Finding.LOWER_POINT: probed.has_lower_point,
            Finding.UNBOUNDED: probed.is_endless,
            Finding.PLATEAU: probed.is_plateau,
        }
        is_convex = self.is_convex & ~found.saw_negative_curvature
        return Examination(findings, probed.parameters, probed.restart, is_convex, np.False_)

    def _has_run_off(self, candidate: Candidate, start: np.ndarray) -> Flag:
        """Return whether x is still moving along a valley that a singular Hessian no longer resolves.

        So ends a * exp(-r t) + c as r goes to 0, with a and c huge and opposite. That valley bends, so no straight
        probe finds its lower points. There are three signs. The gap is more than noise, or x has drifted for very many
        steps, unlike that of a fit which is merely ill-conditioned. x has grown, unlike that of a function which
        ignores its scale. And H x is nearly zero.
        """
        x = np.asarray(candidate.x)
        found = candidate.diagnostics
        has_drifted = self.path is not None and len(self.path) > _LONG_PATH
        if has_drifted:  # the sign is then clear enough for a valley that only some parameters run along
            x = np.where(x**2 > _CANCELLED * start**2, x, 0)
        squared_effects = found.diagonal * x**2
        total = float(squared_effects.sum())  # the curvature along x, if nothing cancelled
        is_large = _CANCELLED * squared_effects > total
        has_grown = total > _CANCELLED * (found.diagonal * start**2)[is_large].sum()
        is_exact_fit = absolute(candidate.value) <= min(_ERROR_MARGIN * found.rounding, _EXACT * total)
        if is_exact_fit or not has_grown or (found.gap <= _NOISE_IN_GAP * found.rounding and not has_drifted):
            return np.False_
        return np.bool_(total > _CANCELLED * abs(x @ np.asarray(self.objective.hvp(candidate.x, x))))

    def _probe(self, candidate: Candidate, is_flat: Array) -> "_Probed":
        xp = namespace(candidate.x)
        x = candidate.x
        found = candidate.diagnostics
        margin = _ERROR_MARGIN * (found.rounding + found.gap) + _SCALE_MARGIN * found.tolerance_scale
        margin = margin + float(limits(x.dtype).tiny) / epsilon(x)  # nor is a value that is about to underflow exact
        approach = Approach.of_path(x, found, self.path)
        step = xp.where(absolute(approach.direction) > _STILL * absolute(x), approach.direction, 0)
        far_end = self.objective.traits.penalty.project_on_domain(xp.where(step < 0, -xp.inf, xp.inf).astype(x.dtype))
        is_open = ((step != 0) & xp.isinf(far_end)).any()  # beyond a bound, the value only seems level
        chosen = xp.argsort(~is_flat, stable=True)[:_MOST_AXES]
        is_axis = (chosen[:, None] == xp.arange(len(x))) & is_flat
        axes = xp.where(is_axis, max(_AXIS_LENGTH, epsilon(x) ** 0.5) * xp.maximum(abs(x), 1), 0)
        along_axes = _Profiles.along(self.objective, candidate, axes, margin)
        # A parameter under `stop_gradient` changes the value smoothly but has no derivative. It is meant to stay.
        is_frozen = along_axes.has_no_slope & along_axes.is_continuous
        has_jumps = along_axes.has_no_slope & ~along_axes.is_continuous & along_axes.changes
        axes = xp.where(is_frozen[:, None], 0, axes)
        shares = np.random.default_rng(0).standard_normal((_MIXTURES, len(axes))).astype(x.dtype)
        mixtures = xp.where(axes.any(1).sum() > 1, matmul(shares, axes), 0)
        others = _Profiles.along(self.objective, candidate, xp.concatenate([step[None], mixtures]), margin)

        directions = xp.concatenate([step[None], mixtures, axes])
        lower = xp.concatenate([others.is_lower, along_axes.is_lower & ~is_frozen[:, None, None]])
        first = xp.where(lower.ravel(), xp.arange(lower.size), lower.size - 1).min()
        move = xp.asarray(_DISTANCES, x.dtype).ravel()[first % _DISTANCES.size] * directions[first // _DISTANCES.size]
        is_endless = others.is_level[0, 0] & approach.is_steady & is_open
        is_level = (along_axes.is_level & ~is_frozen[:, None])[:, :, None] & is_axis[:, None]
        on_plateau = self._on_plateau(candidate, is_flat, is_level.any(0))

        is_jumping = (has_jumps[:, None] & is_axis).any(0)
        parameters = xp.where(is_endless, abs(step) == abs(step).max(), on_plateau)
        is_minimum = ~is_jumping.any() & ~lower.any()
        return _Probed(
            has_jumps=is_jumping.any(),
            has_lower_point=lower.any() & ~is_jumping.any(),
            is_endless=is_minimum & is_endless,
            is_plateau=is_minimum & ~is_endless & on_plateau.any(),
            restart=_moved(self.objective, x, move),
            parameters=xp.where(is_jumping.any(), is_jumping, parameters),
        )

    def _on_plateau(self, candidate: Candidate, is_flat: Array, is_level: Array) -> Array:
        """Mark the parameters whose lack of effect spoils the point. `is_level` has a row for each side."""
        found = candidate.diagnostics
        traits = self.objective.traits
        # A bound may be why another parameter has no effect, as an amplitude of zero is.
        is_interior = ~(traits.penalty.active(candidate.x) & ~traits.penalty.fixed(candidate.x)).any()
        on_one_side = is_level.any(0) & (is_flat.all() | (is_interior & traits.may_have_plateaus))
        has_lost_its_effect = is_level.all(0) & (found.peak > 0) & is_interior
        is_exact_fit = absolute(candidate.value) <= _ERROR_MARGIN * found.rounding
        return (on_one_side | has_lost_its_effect) & namespace(is_level).logical_not(is_exact_fit)


class _Probed(NamedTuple):
    has_jumps: Flag
    has_lower_point: Flag
    is_endless: Flag
    is_plateau: Flag
    restart: Array
    parameters: Array


class _Profiles(NamedTuple):
    """What the values show along each of some directions. All is false for a direction of zero."""

    is_lower: Array  # by side and distance: the point is lower, and is reached without climbing
    is_level: Array  # by side: the value never rises
    changes: Array
    is_continuous: Array
    has_no_slope: Array  # anywhere

    @classmethod
    def along(cls, objective: Objective, candidate: Candidate, directions: Array, margin: Scalar) -> "_Profiles":
        xp = namespace(candidate.x)
        values, slopes = (like(candidate.x, each) for each in _values_along(objective, candidate.x, directions))
        is_direction = xp.any(directions, axis=1)
        rises = xp.where(is_direction[:, None, None], values - candidate.value, xp.nan)
        has_climbed = xp.cumsum(~(rises <= margin), axis=2) > 0
        return cls(
            is_lower=(rises < -margin) & ~has_climbed,
            is_level=~has_climbed[..., -1],
            changes=(abs(rises) > margin).any((1, 2)),
            is_continuous=(xp.diff(values[..., :_NEAREST]) != 0).all(2).any(1),
            has_no_slope=is_direction & ((slopes == 0) | ~xp.isfinite(values)).all((1, 2)),
        )


def _moved(objective: Objective, x: Array, move: Array) -> Array:
    """Return x after the move, within its bounds. A function with a solver of its own is tried only near x."""
    if objective.is_adaptive:
        xp = namespace(x, move)
        reach = _ADAPTIVE_REACH * xp.where(x == 0, 1, abs(x))
        move = xp.clip(move, -reach, reach)
    return objective.traits.penalty.project_on_domain(x + move)


@jit
def _values_along(objective: Objective, x: Array, directions: Array) -> tuple[Array, Array]:
    """Return the value, and its derivative along the direction, by direction, side and distance."""

    def at(direction: Array, distance: Array) -> tuple[Scalar, Array]:
        point = _moved(objective, x, distance * direction)
        evaluation = objective.evaluate(Query.first(point), False)
        return evaluation.value, jnp.where(direction == 0, 0, evaluation.gradient * direction).sum()

    def along(direction: Array) -> tuple[Array, Array]:
        distances = _DISTANCES.ravel().astype(x.dtype)
        nothing = (jnp.zeros_like(distances), jnp.zeros_like(distances))
        return jax.lax.cond(
            direction.any(), lambda: jax.lax.map(lambda far: at(direction, far), distances), lambda: nothing
        )

    values, slopes = jax.lax.map(along, directions)
    return values.reshape(-1, *_DISTANCES.shape), slopes.reshape(-1, *_DISTANCES.shape)
