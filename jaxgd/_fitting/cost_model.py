"""What a pass over the rows costs, as measured on a CPU. Only the choice of route rests on it."""

from typing import Any, NamedTuple

import numpy as np

from jaxgd._design.sparse import FLOPS_PER_PAIR
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import is_small


class Costs(NamedTuple):
    row: float  # of a gradient, in the time that one cell of a dense X takes
    hessian: float  # in gradients


def costs(X: Any, outputs: int, size: int) -> Costs:
    """`size` counts the parameters."""
    width = X.shape[1]
    if not is_sparse(X) or is_small(X.shape):  # a Hessian costs three passes at 50 columns and twenty at 500
        return Costs(size + 20, 1.5 + size**2 / (27 * max(width, 16) * outputs**0.75))
    lengths = np.diff(X[:256].tocsr().indptr)
    mean, longest = lengths.mean(), int(lengths.max())
    row, flops = 30 + 4 * mean * outputs, min(longest**2 * FLOPS_PER_PAIR / 2, width * (width + 100))
    flops += width**2 / 70  # each block fills a whole matrix
    return Costs(row, 1.5 + flops * outputs * (outputs + 1) / (2 * 20 * row))
