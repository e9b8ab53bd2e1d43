"""The examination of a linear model's candidate, and the proof of separation.

Under separation the objective has a direction of recession: no row's loss rises along it, however far it
is followed, and some rows' still falls (Albert and Anderson, 1984, for the logistic loss). Lost curvature
only suggests such a direction. The proof is row by row, and nearly separated data fails it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon, probe_vector
from jaxgd._core.backend import Array, Flag, PyTree, Scalar, absolute, cond, namespace, update_if, while_loop
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Status
from jaxgd._core.tiered import tiered
from jaxgd._design.blocks import Block, Sums
from jaxgd._fitting.pilot import LossProperties
from jaxgd._fitting.verdict import Candidate, Examination, Finding
from jaxgd._objectives.evaluators import LinearObjective
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._solvers.hessian import Hessian, hessian_of

# The Hessian is taken this many steps on, where an exponential tail's curvature has fallen by e^30 and so
# counts as vanished; or nearer, if the loss is not finite there.
_STEPS_AHEAD = np.array([30, 10, 0])
_STEPS_IN_A_DIRECTION = 20  # as far as a fit has usually come by the time that its gap is small
_JUMP = 2  # the multiple of a proven direction to go on from; the separated rows' losses are then below 1e-25
_MULTIPLES = np.array([-1, 0, 0.05, _JUMP, 30, 1e3, 1e7])  # of a direction, at which each row's slope is taken
_FAR = _MULTIPLES[-1]
_FADING = 2e4  # a slope that falls by less between the last two multiples, which differ by 1e4, never sums to an end
_ABRUPT = 1e-3  # of its slope further back, above which a row's slope has not begun to fade
# What a slope can be off by: relatively; as a difference of probabilities; and for an extra parameter, on which
# rows pull both ways. Each has a floor in units in the last place, for float32.
_SLOPE_ERROR = 1e-6
_PROBABILITY_ERROR = 1e-9
_EXTRA_ERROR = 1e-6
_SLOPE_ULPS = 100
_PROBABILITY_ULPS = 10
_NO_SLOPE = 1e-12


class LinearExaminer(NamedTuple):
    """What is known of a linear model besides the candidate."""

    model: LinearModel
    properties: LossProperties
    watched: Array  # marks the parameters with no kink to hold them, which need curvature of their own
    column_sizes: Scalar  # how far a unit of each parameter moves the eta of a row that has it
    objective: LinearObjective | None = None  # for the proof of separation; without it, doubts are only reported
    singular_pivot: float = 0.0  # below which the columns must be examined first; 0 once they have been
    may_lag: bool = False  # the Hessian may be from another point, and differ from this one's
    is_warm_start: bool = False
    is_at_limit: Flag = np.False_
    least_peak: Scalar = 0.0  # the curvature that a cold start would have seen, where that is known

    def examine(self, candidate: Candidate) -> Examination:
        xp = namespace(candidate.x)
        peak = xp.maximum(candidate.diagnostics.peak, xp.where(self.is_warm_start, self.least_peak, 0))
        candidate = candidate._replace(diagnostics=candidate.diagnostics._replace(peak=peak))
        findings = self._doubts(candidate)
        no_recession = _Recession(np.False_, np.False_, np.False_, candidate.x, xp.zeros(len(candidate.x), bool))
        recession = no_recession
        if (objective := self.objective) is not None:
            recession = update_if(
                self._needs_proof(candidate, findings),
                lambda blank: _find_recession(objective, candidate._replace(x=blank.restart)),
                no_recession,
            )
        is_separated = recession.is_proven & ~recession.is_endless & ~recession.is_complete
        findings[Finding.UNBOUNDED] = recession.is_proven & recession.is_endless
        findings[Finding.COMPLETE_SEPARATION] = recession.is_proven & ~recession.is_endless & recession.is_complete
        findings[Finding.SEPARATION] = is_separated
        is_convex = self.properties.is_convex
        if self.model.custom is not None:
            is_convex = is_convex & self.model.custom.is_convex & ~candidate.diagnostics.saw_negative_curvature
        return Examination(
            findings, recession.parameters, recession.restart, is_convex, self.is_at_limit | is_separated
        )

    def _doubts(self, candidate: Candidate) -> dict[Finding, Flag]:
        """Return what the diagnostics alone show."""
        xp = namespace(candidate.x)
        found = candidate.diagnostics
        layout = self.model.layout
        # A smoothed kink has singular Hessians at the best of times, and a limit is known to have.
        is_regular = xp.equal(found.bandwidth, 0) & ~self.is_at_limit
        is_done = is_regular & candidate.is_optimal
        watched = self.watched
        if self.model.custom is not None and self.model.custom.has_kinks:
            watched = watched | _movable(self.model, candidate.x)
        unshrunk = watched & layout.is_linear & (self.model.ridge == 0)

        def exceeds(move: Scalar, limit: float) -> Flag:
            return (unshrunk & (absolute(move) * self.column_sizes > limit * self.properties.residual_scale)).any()

        def has_pivot_below(share: float) -> Flag:
            return is_regular & (watched & ~found.has_pivot_above(share)).any()

        typical = self.properties.curvature * self.column_sizes**2
        has_faded = (watched & layout.is_linear & (found.peak < tolerances.FADED_CURVATURE * typical)).any()
        is_slow = found.rate >= tolerances.FAST_RATE
        return {
            Finding.LOW_CURVATURE: has_pivot_below(tolerances.SUSPECT_PIVOT),
            Finding.SINGULAR: has_pivot_below(self.singular_pivot) & (self.singular_pivot > 0),
            Finding.STALE_HESSIAN: (is_done & self.may_lag & exceeds(found.hessian_distance, tolerances.HESSIAN_RANGE)),
            Finding.UNSETTLED: is_done & (is_slow | exceeds(found.step, tolerances.SETTLED_STEP)),
            Finding.FADED_AT_START: is_done & self.is_warm_start & self.properties.is_convex & has_faded,
            Finding.PLATEAU: is_done & ~self.properties.is_convex & ~found.peak.any(),
        }

    def _needs_proof(self, candidate: Candidate, findings: dict[Finding, Flag]) -> Flag:
        found = candidate.diagnostics
        is_stopped = (candidate.status == Status.STALLED) | (candidate.status == Status.MAX_STEPS)
        has_moved = (found.rate > 0) | (candidate.status == Status.STALLED)
        # Fading curvature, and not a kink, may be what sent a smooth loss to be smoothed.
        is_smoothed = found.bandwidth > 0
        was_misled = candidate.is_optimal & is_smoothed & ~self.properties.is_piecewise_linear
        is_doubtful = candidate.is_optimal & (findings[Finding.LOW_CURVATURE] | findings[Finding.UNSETTLED])
        is_premature = findings[Finding.SINGULAR] | findings[Finding.STALE_HESSIAN] | self.is_at_limit
        return ((is_stopped & has_moved & (found.bandwidth == 0)) | was_misled | is_doubtful) & ~is_premature


class _Recession(NamedTuple):
    is_proven: Flag
    is_endless: Flag  # some row's loss falls without bound
    is_complete: Flag  # no row is left to inform the other parameters
    restart: Array
    parameters: Array  # marks those that move


class _RowCounts(NamedTuple):
    """How many rows do each of these along a direction."""

    falling: Array
    came_down: Array  # their loss was clearly higher, back along it
    rising: Array
    endless: Array
    informative: Array
    undefined: Array  # at the jump


def _find_recession(objective: LinearObjective, candidate: Candidate) -> _Recession:
    """Try the flat part of the way that the fit has come, then that of the way it is going, then the whole way."""
    xp = namespace(candidate.x)
    model = objective.model
    x = candidate.x
    found = candidate.diagnostics
    scale = xp.sqrt(xp.where(found.peak > 0, found.peak, 1))
    movable = _movable(model, x)
    flat_part = _hessian_ahead(objective, x, found.step).null_projector(scale, movable)
    guides = xp.stack([x, _STEPS_IN_A_DIRECTION * found.step, x])

    def attempt(last: tuple[Array, _Recession]) -> tuple[Array, _Recession]:
        number, blank = last
        # A loss that turns NaN far out stops the fit before any curvature is lost.
        is_whole = number == len(guides) - 1
        direction = cond(is_whole, lambda: xp.where(movable, x, 0), lambda: flat_part(guides[number]))
        counts = _RowCounts(*objective.sum_blocks(Partial(_count_rows, model, x, direction)).by_row)
        is_proven = (counts.falling > 0) & (counts.came_down > 0) & (counts.rising == 0)
        if (polyhedron := model.traits.penalty.polyhedron) is not None:
            is_proven = is_proven & (polyhedron.max_step(x, direction) == np.inf)

        def moving() -> Array:
            span = cond(is_whole, lambda: direction, lambda: flat_part(probe_vector(len(x)).astype(x.dtype) / scale))
            return _support(model, span, scale) | _support(model, direction, scale)

        restart = x + xp.where(counts.undefined > 0, 0, _JUMP) * direction
        parameters = cond(is_proven, moving, lambda: blank.parameters)
        return number + 1, _Recession(is_proven, counts.endless > 0, counts.informative == 0, restart, parameters)

    nothing = _Recession(np.False_, np.False_, np.False_, x, xp.zeros(len(x), bool))
    start: PyTree = (np.int32(0), nothing)
    return while_loop(xp, lambda last: ~last[1].is_proven & (last[0] < len(guides)), attempt, start)[1]


def _hessian_ahead(objective: LinearObjective, x: Array, step: Array) -> Hessian:
    """Return the Hessian at the furthest of a few points ahead at which it is finite."""
    xp = namespace(x)
    points = x + _STEPS_AHEAD[:, None].astype(x.dtype) * step

    def at(number: Array) -> tuple[Array, Array]:
        hessian = evaluate(objective, points[number], hessian=True).hessian
        assert hessian is not None
        return number, hessian

    def is_unusable(last: tuple[Array, Array]) -> Flag:
        return (last[0] < 0) | (~xp.isfinite(last[1]).all() & (last[0] < len(points) - 1))

    start: PyTree = (np.int32(-1), xp.zeros(x.shape * objective.form.value, x.dtype))
    number, hessian = while_loop(xp, is_unusable, lambda last: at(last[0] + 1), start)
    return hessian_of(objective, points[number], hessian)


def _movable(model: LinearModel, x: Array) -> Array:
    """Mark the parameters that no penalty or bound keeps from going on the way they have gone."""
    xp = namespace(x)
    penalty = model.traits.penalty
    has_no_bound = xp.isinf(penalty.project_on_domain(xp.where(x < 0, -xp.inf, xp.inf).astype(x.dtype)))
    far = _FAR * xp.where(x == 0, 1, x)
    kink_slope = penalty.gradient(far)
    slope = kink_slope + model.custom_gradient(far)  # they cancel where MCP has levelled off
    is_level = abs(slope) <= epsilon(x) ** 0.5 * abs(kink_slope)
    return has_no_bound & is_level & (model.ridge == 0) & ~penalty.active(x)


def _support(model: LinearModel, direction: Array, scale: Array) -> Array:
    """Mark the parameters of the user's own columns that have a part in the direction."""
    intercept, coef, extras = model.layout.split(direction)
    sizes = absolute(model.layout.join(*model.scaling.unmix(intercept, coef), extras) * scale)
    return sizes > max(tolerances.NEGLIGIBLE_SHARE, epsilon(direction) ** 0.5) * sizes.max()


def _count_rows(model: LinearModel, x: Array, direction: Array, block: Block) -> Sums:
    arguments = model.arguments(x, block)
    move = model.arguments(direction, block._replace(offset=None))
    return Sums((), _follow(model.loss, absolute(direction).sum(), arguments, move, block.y, block.weights))


@partial(tiered, rows_from=2)
def _follow(loss: RowLoss, length: Array, arguments: Array, move: Array, y: PyTree, weights: Array) -> Array:
    """Return a `_RowCounts` for each row, from its slope at several multiples of `move`."""
    move = jnp.where(jnp.abs(move) > epsilon(move) ** 0.5 * length, move, 0)
    terms = jax.vmap(lambda multiple: loss.terms(arguments + multiple * move, y, False))(_MULTIPLES.astype(move.dtype))
    rises = jnp.where(move == 0, 0, terms.slope * move).sum(1)
    sizes = jnp.nan_to_num(jnp.abs(terms.slope), posinf=0)
    is_output = np.arange(len(arguments))[:, None] < loss.n_outputs
    of_probability = tolerances.attainable(_PROBABILITY_ERROR, move, _PROBABILITY_ULPS)
    of_extra = tolerances.attainable(_EXTRA_ERROR, move, _SLOPE_ULPS)
    rounding = jnp.where(is_output, of_probability, of_extra) * jnp.minimum(sizes[0], 1)
    margins = ((tolerances.attainable(_SLOPE_ERROR, move, _SLOPE_ULPS) * sizes + rounding) * jnp.abs(move)).sum(1)

    backwards, here, near, at_jump, _, far, farthest = rises
    # A hinge's slope ends too, but at once and at a true minimum. Wait until a slope has faded.
    ends_abruptly = (here < -_ABRUPT * jnp.abs(backwards) - margins[1]) & (far == 0)
    is_settled = (is_output & (move != 0)).any(0) & (sizes[-2] <= rounding + _NO_SLOPE).all(0)
    counts = _RowCounts(
        falling=near < 0,
        came_down=~(backwards >= -margins[0]),
        rising=(rises > margins)[1:].any(0) | ends_abruptly,
        endless=(farthest < -margins[-1]) & (farthest < far / _FADING),
        informative=~is_settled,
        undefined=~jnp.isfinite(at_jump + terms.value[_MULTIPLES.tolist().index(_JUMP)]),
    )
    return jnp.where(jnp.stack(counts) & (weights > 0), 1, 0).astype(move.dtype)
