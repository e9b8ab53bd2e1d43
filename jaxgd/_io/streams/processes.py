"""The processes of a `jax.distributed` job, which each run the whole fit on sums that they share.

They take the same steps because they see the same sums. Every exchange names its subject and can
carry an error, so a process that fails or strays stops the others at their next one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np

from jaxgd._core import errors
from jaxgd._core.arrays import padded_size
from jaxgd._design.blocks import Kernel, Rows, Sums, add_up
from jaxgd._design.scaling import Scaling
from jaxgd._io.streams.serial import digest, pack, unpack

FIRST_BYTES = 1 << 14  # most messages fit in one exchange of this size
_HEADER_BYTES = 8  # hold the length of a message
_KNOWN_ERRORS = ("InputError", "NoOptimumError", "ConvergenceError")  # keep their type in the other processes


class Processes:
    """The processes of a fit. Without a mesh that spans several, there is just this one, and nothing is exchanged."""

    def __init__(self, mesh: jax.sharding.Mesh | None) -> None:
        if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
            raise errors.InputError(
                f'mesh must be a jax.sharding.Mesh, such as Mesh(jax.devices(), "rows"), not {mesh!r}'
            )
        self.devices = None if mesh is None else mesh.local_devices
        self.count = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
        if mesh is not None and (self.count not in (1, jax.process_count()) or not self.devices):
            raise errors.InputError("mesh must hold devices of this process alone, or of every process")
        self.index = jax.process_index() if self.count > 1 else 0
        self._stopped = False  # an exchange has failed, so the others know and would not join another

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise in every process an error that occurs in one."""
        self._stopped = False
        try:
            yield
        except Exception as error:
            if self.count > 1 and not self._stopped:
                self._stopped = True
                _all_gather(pack({"error": type(error).__name__, "message": str(error)}))
            raise

    def gather[T](self, subject: str, value: T) -> list[T]:
        """Return each process's value, in order. A named tuple from an exchange arrives as a plain one."""
        if self.count == 1:
            return [value]
        content = pack({"subject": subject, "value": value})
        self._stopped = True
        messages = list(map(unpack, _all_gather(content)))
        for index, message in enumerate(messages):
            if "error" in message:
                kind = getattr(errors, message["error"]) if message["error"] in _KNOWN_ERRORS else errors.JaxgdError
                raise kind(f"process {index} stopped with {message['error']}: {message['message']}")
        if any(message["subject"] != subject for message in messages):
            raise errors.InputError(
                "the processes are not doing the same fit. They need the same columns, loss and options, "
                "the same software, and the same kind of processor"
            )
        self._stopped = False
        return [message["value"] for message in messages]


def _all_gather(content: bytes) -> list[bytes]:
    """Return each process's bytes. All must send the same size, so a long message takes a second exchange."""
    from jax.experimental import multihost_utils

    def exchange(part: bytes, size: int) -> list[bytes]:
        padded = np.frombuffer(part.ljust(size, b"\0"), np.uint8)
        try:
            return [row.tobytes() for row in np.asarray(multihost_utils.process_allgather(padded))]
        except (ValueError, RuntimeError) as error:
            raise errors.JaxgdError(f"another process has ended or cannot be reached: {error}") from error

    framed = len(content).to_bytes(_HEADER_BYTES, "little") + content
    received = exchange(framed[:FIRST_BYTES], FIRST_BYTES)
    ends = [_HEADER_BYTES + int.from_bytes(each[:_HEADER_BYTES], "little") for each in received]
    if max(ends) > FIRST_BYTES:
        received = exchange(framed, padded_size(max(ends)))
    return [each[_HEADER_BYTES:end] for each, end in zip(received, ends, strict=True)]


@dataclass(frozen=True)
class SharedRows:
    """Rows that every process holds. The first sums them for all, since other cores would round differently."""

    rows: Rows
    processes: Processes
    small = False

    @property
    def blocks(self) -> int:
        return self.rows.blocks

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        return _all_reduce(self.processes, self.rows if self.processes.index == 0 else None, kernel, scaling, stride)

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return self.rows.map_rows(kernel, scaling)


def _all_reduce(processes: Processes, own: Rows | None, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
    """Return the total over each process's rows, to the same bits in all."""
    with processes.together():
        sums = None if own is None else own.sum_blocks(kernel, scaling, stride)
        subject = digest((kernel, scaling, stride)) if processes.count > 1 else ""
        return add_up([Sums(*part) for part in processes.gather(subject, sums) if part is not None])


@dataclass(frozen=True)
class AllReducedRows:
    """The rows of every process. A stride reads a sample of them, which each process holds alike."""

    own: Rows | None  # None if this process has no rows
    processes: Processes
    sample: Rows
    share: float  # of all the rows, in the sample
    small = False

    @property
    def blocks(self) -> int:
        return round(self.sample.blocks / self.share)

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        if stride > 1:
            sample_stride = max(1, min(round(stride * self.share), self.sample.blocks))
            return self.sample.sum_blocks(kernel, scaling, sample_stride)
        return _all_reduce(self.processes, self.own, kernel, scaling)

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        """Return the kernel's values for the sample's rows only."""
        return self.sample.map_rows(kernel, scaling)
