"""A uniform sample of bounded size from rows that go by once, however they are sorted."""

from functools import partial

import jax
import numpy as np

from jaxgd._design.blocks import Data
from jaxgd._design.resident import fetch_rows
from jaxgd._design.storage import is_sparse
from jaxgd._io.streams.chunks import row_bytes, stacked
from jaxgd._io.streams.processes import Processes

SAMPLE_BYTES = 96 << 20  # of the sample, over all processes
_THINNING = 0.75  # the part of a full sample that is kept


class Reservoir:
    """A Bernoulli sample at a falling rate. Each row draws a uniform key, and those below `share` are kept."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._capacity = SAMPLE_BYTES / processes.count
        self._random = np.random.default_rng(processes.index)
        self._parts: list[tuple[Data, np.ndarray]] = []  # rows, with their keys
        self._bytes = 0.0
        self.share = 1.0

    def add(self, chunk: Data, count: int) -> None:
        """Draw from the first `count` rows of the chunk."""
        while self.share * count * row_bytes(chunk) > self._capacity:  # a large one would not be copied only to go
            self._thin(_THINNING * self.share)
        keys = self._random.random(count)
        self._keep(chunk, keys)
        while self._bytes > self._capacity:
            self._thin(_THINNING * self.share)

    def _keep(self, rows: Data, keys: np.ndarray) -> None:
        chosen = np.flatnonzero(keys < self.share)
        if len(chosen):
            self._parts.append((jax.tree.map(partial(fetch_rows, rows=chosen), rows), keys[chosen]))
            self._bytes += len(chosen) * row_bytes(rows)

    def _thin(self, share: float) -> None:
        waiting = self._parts[::-1]
        self._parts = []
        self._bytes = 0
        self.share = share
        while waiting:  # each part is freed once it is thinned
            self._keep(*waiting.pop())

    def sample(self) -> Data | None:
        """Return the sample of the rows of every process, and empty the reservoir; None if there are no rows."""
        common_share = min(self._processes.gather("share", self.share))
        if common_share < self.share:
            self._thin(common_share)
        own = stacked([rows for rows, _ in self._parts]) if self._parts else None
        self._parts = []
        if self._processes.count == 1:
            return own
        messages = self._processes.gather("sample", None if own is None else _as_message(own))
        parts = [_of_message(message) for message in messages if message]
        return stacked(parts) if parts else None


def _as_message(data: Data) -> tuple:
    """Return rows as plain arrays. A sparse X becomes a list of the arguments of `csr_array`."""
    if not is_sparse(data.X):
        return data
    X = data.X.tocsr()
    return [(X.data, X.indices, X.indptr), X.shape], data.y, data.weights, data.offset


def _of_message(message: tuple) -> Data:
    from scipy import sparse

    X, y, weights, offset = message
    return Data(sparse.csr_array(*X) if isinstance(X, list) else X, y, weights, offset)
