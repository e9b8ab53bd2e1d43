"""A uniform sample of bounded size from rows that go by once, however they are sorted."""

from typing import Any

import numpy as np

from jaxgd._design.blocks import Data
from jaxgd._design.storage import is_sparse
from jaxgd._io.streams.chunks import row_bytes, stacked
from jaxgd._io.streams.processes import Processes

SAMPLE_BYTES = 96 << 20


class Reservoir:
    """Each row draws a key, and those below `share` are kept. `share` falls as the room runs out."""

    def __init__(self, processes: Processes) -> None:
        self._processes, self._room = processes, SAMPLE_BYTES / processes.count
        self._random = np.random.default_rng(processes.index)
        self._parts: list[tuple[Data, np.ndarray]] = []
        self.share, self._bytes = 1.0, 0.0

    def add(self, chunk: Data) -> None:
        keys = self._random.random(chunk.X.shape[0])
        self._keep(chunk, keys)
        while self._bytes > self._room:
            self._thin(0.75 * self.share)

    def _keep(self, rows: Data, keys: np.ndarray) -> None:
        if len(chosen := np.flatnonzero(keys < self.share)):
            self._parts.append((rows.take(chosen), keys[chosen]))
            self._bytes += len(chosen) * row_bytes(rows)

    def _thin(self, share: float) -> None:
        parts, self._parts, self.share, self._bytes = self._parts[::-1], [], share, 0
        while parts:
            self._keep(*parts.pop())

    def sample(self) -> Data | None:
        """Of the rows of every process; None if there are none."""
        if (share := min(self._processes.gather("share", self.share))) < self.share:
            self._thin(share)
        own, self._parts = stacked([part for part, _ in self._parts]) if self._parts else None, []
        if self._processes.count == 1:
            return own
        parts = [_received(*each) for each in self._processes.gather("sample", own and _sendable(own)) if each]
        return stacked(parts) if parts else None


def _sendable(data: Data) -> tuple:
    if not is_sparse(data.X):
        return data
    X = data.X.tocsr()
    return [(X.data, X.indices, X.indptr), X.shape], *data[1:]


def _received(X: Any, *others: Any) -> Data:
    from scipy import sparse

    return Data(sparse.csr_array(*X) if isinstance(X, list) else X, *others)
