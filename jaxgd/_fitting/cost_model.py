"""What each route costs, as measured on two cores of a CPU. Only the choice of route rests on these numbers.

A cell is one entry of a dense X, and a product is one multiplication in forming a Hessian.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.backend import PyTree
from jaxgd._design.sparse import FLOPS_PER_PAIR
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import is_small
from jaxgd._fitting.spec import Spec

# Numbers of parameters.
CHEAP_HESSIAN = 256  # up to here, a Hessian costs too little to be worth avoiding
DENSE_LIMIT = 2048  # the most for which one is formed unasked; factorising it takes about 50 ms
NEWTON_LIMIT = 4 * DENSE_LIMIT  # and when one is needed; it then takes 0.5 GB
NONSMOOTH_NEWTON_LIMIT = 3 * CHEAP_HESSIAN  # each face of a penalty costs Newton another factorisation
AUTODIFF_HESSIAN_LIMIT = 200  # for a user's function, whose Hessian costs a gradient for each
FIRST_WORKING_SET = 128  # sizes are few and far between, because each one compiles
PARAMS_PER_LBFGS_STEP = 8  # so many steps of L-BFGS cost about what Newton's faces would
PRODUCTS_BEFORE_HESSIAN = 3000  # Newton-CG needs a few hundred, unless the columns are nearly collinear
_FEWEST_PRODUCTS = 500
_HESSIANS_WITH_RARE_LEVELS = 20  # that a fit forms or factorises, if some levels have no events
_PARAMS_FOR_BLAS_THREADS = 32  # with fewer, BLAS does not wake its threads

# Compiling the loss.
_HOT_ROWS = 100_000  # over all the fits
_SMOOTHED_FIT = 30  # takes as many evaluations as so many others
_ROWS_PER_CALL = 1000  # a call of the interpreter costs as much as these

# Damped Newton, on a copy of small data.
_SMALL_FIT_CELLS = 1_000_000  # beyond, two cores and a sample's head start save more than Python costs
_SMALL_FIT_PRODUCTS = 2e8
_FEWEST_COLUMNS = 6  # the loss costs as much as reading these
_ARGUMENT_POWER = 1.5  # its derivatives grow with its arguments, between their number and its square
_WARM_START_GAIN = 4  # the general route gains this much sooner from a warm start, or with groups
EXPENSIVE_HESSIAN = 3e6  # products, from which an old Hessian is used again while that is quicker
PRODUCTS_PER_CELL = 20  # BLAS does so many in the time that a gradient reads one cell

# A pass over the rows. The first three are the loss and the bookkeeping, in cells.
_DENSE_ROW = 20
_SPARSE_ROW = 30
_SPARSE_ENTRY = 4
_HESSIAN_OVERHEAD = 1.5  # in gradients. In all, a Hessian costs three passes at 50 columns and twenty at 500
# A dense Gram matrix costs n_params^2 / (speed * columns * outputs^power) gradients; BLAS is slower on few columns.
_DENSE_GRAM_SPEED = 27
_NARROWEST_GRAM = 16
_OUTPUT_POWER = 0.75
# A sparse block is made dense, or else fills a whole matrix.
_DENSIFY_COLUMNS = 100
_CLEARING_SPEED = 70
_SPARSE_SAMPLE_ROWS = 256
_STREAM_READING = 4  # reading is most of a pass over a stream, so a Hessian costs this much less in passes
FLOAT32_HESSIAN_COST = 6  # passes, from which float32 products pay: 1.2x at 100,000 x 500
_FLOAT32_SHARE = 0.55  # of the time that they then take
COMPILED_LOOP_CELLS = 400_000  # they stay in the cache, so that a compiled loop over one block is quickest

# Subsampling.
_WORTH_SAMPLING = 1e7  # cells saved, which take as long to read as the steps on the samples take
# Rows for each parameter: in all, in the Hessian's sample, and in the first. Fewer leave a sample nearly singular.
_ROWS_PER_PARAM = 16
_FINE_ROWS_PER_PARAM = 10
_COARSE_ROWS_PER_PARAM = 12
# The limits of a sample.
_FEWEST_BLOCKS = 4
_FEWEST_ROWS = 2048
_LONGEST_STRIDE = 256
_MOST_COARSER = 16
# A usual fit without a sample, and with one.
_NEWTON_HESSIANS = 5
_SAMPLED_PASSES = 5
_QUADRATIC_PASSES = 2  # a quadratic needs only one Hessian and one check
_SAMPLE_ERROR = 1.5  # times parameters over sampled rows, it is about the share of the gap that a pass leaves
_GAP_TO_REACH = 1e-11

# A loss with one kink.
INTERIOR_POINT_LIMIT = 2 * CHEAP_HESSIAN  # parameters
INTERIOR_POINT_CELLS = 1 << 25  # that are copied, which is 256 MB
SHORTEST_SCREENING_STRIDE = 3  # with a shorter one, the two programs together are as large as the whole
_RARER_ROWS_PER_PARAM = 4  # that a sample has on the rarer side of the kink, at least

# Wide data. The row space costs n^2 / (p times this) gradients.
_SPAN_IN_GRADIENTS = 2
_QUADRATIC_SPAN_IN_GRADIENTS = 16
_FEWEST_GRADIENTS = 100
LASSO_GRAM_LIMIT = 2 * DENSE_LIMIT  # columns, up to which a lasso path forms the whole Gram matrix
LASSO_COPIED_CELLS = 1 << 27  # 1 GB, for the columns in use
FOLD_GRAM_CELLS = 1 << 26  # for the Gram matrices of all the folds
HESSIAN_REUSES = 5  # strengths of a path that one Hessian serves
MOST_CANDIDATES = LASSO_GRAM_LIMIT  # columns that a path copies
_STEP_OVERHEAD = 300_000  # cells that could be read in the time that Python takes over one step of a path

# Curves and the bootstrap.
BLOCKED_CURVE_POINTS = 60_000  # from here, blocks on all cores beat one compiled loop
MANY_UNFINISHED_CURVES = 10  # that a batch leaves. Such curves take a hundred steps each, and so repay a compiled loop
CURVE_SAMPLE_BLOCKS = 24
UPLOADED_CURVE_POINTS = 4096  # fewer are quicker to hand to each compiled call than to place on the device once
ACCELERATED_FUNCTION_CELLS = 1 << 20  # in a function's largest array, over all its starts; fewer stay on the host
UPLOADED_POINTS = 1 << 21  # of many curves together, from which they go to an accelerator
# Beyond, a fit that starts from a sample is quicker.
_BATCHED_REFIT_PRODUCTS = 3e7
_BATCHED_REFIT_ROWS = 100_000
_DEVICE_REFITS = 256  # at once, at most


class PassCosts(NamedTuple):
    """What a pass over the rows costs."""

    row: float  # for a gradient, in cells
    hessian: float  # in gradients


def pass_costs(spec: Spec) -> PassCosts:
    """Return the costs for the kind and the shape of this X."""
    X = spec.data.X
    outputs = spec.layout.n_outputs
    if is_sparse(X) and not is_small(X.shape):
        return _sparse_costs(X, outputs)
    layout = spec.layout
    # X multiplies the zeros outside the blocks too.
    size = layout.n_params + layout.n_features * (outputs - layout.coef_shape[1])
    gram = size**2 / (_DENSE_GRAM_SPEED * max(X.shape[1], _NARROWEST_GRAM) * outputs**_OUTPUT_POWER)
    return PassCosts(size + _DENSE_ROW, _HESSIAN_OVERHEAD + gram)


def _sparse_costs(X: PyTree, outputs: int) -> PassCosts:
    n_features = X.shape[1]
    lengths = np.diff(X[:_SPARSE_SAMPLE_ROWS].tocsr().indptr)
    row = _SPARSE_ROW + _SPARSE_ENTRY * lengths.mean() * outputs
    by_pairs = int(lengths.max()) ** 2 * FLOPS_PER_PAIR / 2
    products = min(by_pairs, n_features * (n_features + _DENSIFY_COLUMNS)) + n_features**2 / _CLEARING_SPEED
    output_pairs = outputs * (outputs + 1) / 2
    return PassCosts(row, _HESSIAN_OVERHEAD + products * output_pairs / (PRODUCTS_PER_CELL * row))


def hessian_cost(spec: Spec, costs: PassCosts) -> float:
    """Return the cost of a Hessian in passes, reading included."""
    return costs.hessian / _STREAM_READING if spec.is_streamed else costs.hessian


def loss_is_hot(spec: Spec, n_fits: int) -> np.bool_:
    """Return whether so many fits evaluate the loss on enough rows to repay compiling it, whatever it is."""
    n_evaluating = 1 if spec.loss_is_quadratic() else n_fits  # fits of a quadratic share their evaluations
    if n_fits > 1 and spec.may_kink():
        n_evaluating *= _SMOOTHED_FIT
    return np.greater(n_evaluating * max(spec.n_samples, _ROWS_PER_CALL), _HOT_ROWS)


def is_small_fit(spec: Spec) -> bool:
    """Return whether Python's overhead would be most of the general solver's time."""
    layout = spec.layout
    arguments = layout.n_outputs + 2 * layout.n_extras
    cells = spec.n_samples * max(layout.n_features, _FEWEST_COLUMNS) * arguments**_ARGUMENT_POWER
    if is_sparse(spec.data.X):
        cells *= 2  # the general route would not make it dense
    products = spec.n_samples * layout.n_params**2
    if spec.init is not None or spec.penalties.groups is not None:
        products *= _WARM_START_GAIN
    return spec.rows is None and not spec.is_on_device and cells <= _SMALL_FIT_CELLS and products <= _SMALL_FIT_PRODUCTS


def products_before_hessian(spec: Spec, costs: PassCosts) -> int:
    """Return how many products cost as much as a fit with Hessians; 0 if that is too few for Newton-CG to succeed.

    Only a sparse X counts. A dense one has its Hessians from samples, and more often has correlated columns.
    """
    if not is_sparse(spec.data.X) or spec.is_streamed or spec.is_on_device or spec.loss_is_quadratic():
        return 0
    products = int(_HESSIANS_WITH_RARE_LEVELS * costs.hessian)
    return min(products, PRODUCTS_BEFORE_HESSIAN) if products >= _FEWEST_PRODUCTS else 0


def has_room_for_candidates(spec: Spec) -> bool:
    """Return whether a path may copy the columns that it could need."""
    return spec.n_samples * min(spec.layout.n_features, MOST_CANDIDATES) <= LASSO_COPIED_CELLS


def candidates_hessian_cost(size: int, n_columns: int, n_rows: int) -> float:
    """Return the cost of a Hessian of this size, in steps on a copy of so many columns and rows."""
    return n_rows * size * (_HESSIAN_OVERHEAD + size / _DENSE_GRAM_SPEED) / (n_rows * n_columns + _STEP_OVERHEAD)


def row_space_in_gradients(spec: Spec, n_spanned: int) -> int:
    """Return how many gradients cost about as much as a fit in the span of so many rows and outputs."""
    speed = _QUADRATIC_SPAN_IN_GRADIENTS if spec.loss_is_quadratic() else _SPAN_IN_GRADIENTS
    return max(_FEWEST_GRADIENTS, n_spanned**2 // (spec.layout.n_params * speed))


def sample_strides(spec: Spec, costs: PassCosts, n_blocks: int) -> list[int]:
    """Return the strides of the samples that pay, if any: for a first answer, and then for the Hessian."""
    n_samples = spec.n_samples
    n_params = spec.layout.n_params
    if spec.data.X.shape[0] < _ROWS_PER_PARAM * n_params or n_blocks < _FEWEST_BLOCKS:
        return []
    if spec.penalties.constraints is not None and spec.loss_is_quadratic() and not spec.is_streamed:
        return []  # one quadratic program solves it, where a sample would take several
    hessian = hessian_cost(spec, costs)
    unsampled = hessian - _QUADRATIC_PASSES if spec.loss_is_quadratic() else _NEWTON_HESSIANS * hessian
    if not spec.is_streamed and (unsampled - _SAMPLED_PASSES) * n_samples * costs.row < _WORTH_SAMPLING:
        return []
    longest = n_blocks // _FEWEST_BLOCKS
    if spec.is_streamed:  # a pass is expensive, so use all of the sample that is at hand
        fine = max(2, round(n_samples / spec.data.X.shape[0]))
    else:
        strides = np.arange(
            2, max(2, min(n_samples // (_FINE_ROWS_PER_PARAM * n_params), longest, _LONGEST_STRIDE)) + 1
        )
        rate = np.minimum(_SAMPLE_ERROR * n_params * (strides - 1) / n_samples, 0.5)
        full_passes = np.log(_GAP_TO_REACH / strides) / np.log(rate)
        on_the_sample = 2 + hessian * (_FLOAT32_SHARE if hessian > FLOAT32_HESSIAN_COST else 1)
        fine = int(strides[(full_passes + on_the_sample / strides).argmin()])
    if spec.is_on_device:  # there a second sample would save less time than its programs take to compile
        return [fine]
    coarse = min(n_samples // max(_COARSE_ROWS_PER_PARAM * n_params, _FEWEST_ROWS), longest, _MOST_COARSER * fine)
    return [coarse, fine] if coarse >= 2 * fine else [fine]


def fewest_sampled_rows(n_params: int, rarer_share: float) -> float:
    """Return the least sample for a loss with one kink, when this share of the rows lies on one side of it."""
    return max(_FEWEST_ROWS, _RARER_ROWS_PER_PARAM * n_params / rarer_share)


def blas_threads_help(spec: Spec) -> bool:
    """Return whether to leave BLAS its threads: if factorisations are most of the work, or if they would stay idle."""
    if spec.is_streamed:  # other processes, or a later run, must repeat each step to the bit on other cores
        return False
    layout = spec.layout
    rank = min(layout.n_params, spec.n_samples * layout.n_outputs)
    factors_dominate = DENSE_LIMIT / 2 < rank <= DENSE_LIMIT and spec.penalties.is_smooth
    stay_idle = layout.n_params < _PARAMS_FOR_BLAS_THREADS and spec.rows is None and is_small(spec.data.X.shape)
    return factors_dominate or stay_idle


def refits_in_batches(spec: Spec) -> bool:
    """Return whether many fits of this size are quickest in one compiled loop."""
    n_params = spec.layout.n_params
    is_short = spec.n_samples <= _BATCHED_REFIT_ROWS and spec.n_samples * n_params**2 <= _BATCHED_REFIT_PRODUCTS
    return is_short and n_params <= CHEAP_HESSIAN


def device_refits_at_once(spec: Spec, most_cells: int, count: int) -> int:
    """Return how many of so many resamples an accelerator should fit together; 0 if they are quicker one by one.

    Their Hessians share the products of each pair of columns, which pays if they outnumber the columns.
    """
    layout = spec.layout
    affordable = 2 * most_cells // max(spec.n_samples, layout.n_params**2)  # few arrays are as large as their weights
    size = min(_DEVICE_REFITS, padded_size(count), affordable)
    return size if size > layout.n_features and layout.n_params <= CHEAP_HESSIAN else 0
