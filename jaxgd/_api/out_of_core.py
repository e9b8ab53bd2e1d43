"""A fit on rows that come in batches, belong to several processes, or need a checkpoint."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import jax

from jaxgd._api.report import solved
from jaxgd._api.request import Request
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.blocks import Data, Rows
from jaxgd._design.placement import arrange
from jaxgd._design.resident import split_by_rows
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.validation import Options
from jaxgd._io.streams.batches import Batches
from jaxgd._io.streams.checkpoint import Checkpoint, Checkpointed
from jaxgd._io.streams.processes import AllReducedRows, Processes, SharedRows
from jaxgd._io.streams.serial import digest
from jaxgd._io.streams.source import Source
from jaxgd._io.tables.encoding import Encoding
from jaxgd._io.tables.reading import Dropped
from jaxgd._io.types import UserData
from jaxgd._solvers.run import Settings
from jaxgd.losses import Loss
from jaxgd.model import Model
from jaxgd.targets import Target


def fit_source(
    batches: Callable[[], Iterable[UserData]] | None,
    given: Data,
    loss: Loss,
    options: Options,
    settings: Settings,
    processes: Processes,
    checkpoint: str | os.PathLike | None,
    accelerator: jax.Device | None = None,
) -> Model:
    """Return the model that fits the rows of all the processes.

    With no `batches`, `given` is this process's rows. With them, it is what applies to every batch.
    `accelerator` is where rows that are given whole may be copied to.
    """
    own = _own_batches(batches, given, loss, options)
    options = Options(**own.learn_columns(processes, options._asdict()))
    source = Source(own, processes, settings.progress)
    sample = source.first_pass()
    assert source.seen is not None
    counts, checksums, dropped_by_process = zip(*processes.gather("rows", (*source.seen, own.dropped)), strict=True)
    dropped = sum((Dropped(*each) for each in dropped_by_process), Dropped())
    if sample is None:
        raise InputError(f"there are no rows to fit. {dropped}".strip())

    request = Request(loss, sample, options, own.encoding, dropped)
    spec, target = _spec_of_sample(request, own.classes.target)
    n_rows = sum(counts)
    if n_rows == spec.n_samples and checkpoint is None and processes.devices is None:  # the sample is all of them
        source.confirm()
        return solved(request, spec, target, settings)

    rows, spec = _lay_out(source, spec, batches is not None, accelerator)
    settings_digest = _settings_digest(spec, options, settings, own.encoding)
    _require_agreement(processes, settings_digest)
    record = _open(checkpoint, processes, {"data": digest((counts, checksums)), "settings": settings_digest})
    sample_rows = arrange(spec.data)
    if record is not None:
        rows = None if rows is None else Checkpointed(rows, record, "all")
        sample_rows = Checkpointed(sample_rows, record, "sample")
    sample_rows = SharedRows(sample_rows, processes)
    all_rows = AllReducedRows(rows, processes, sample_rows, spec.n_samples / n_rows)
    spec = replace(spec, rows=all_rows, n_streamed=n_rows, sample_rows=sample_rows)
    if batches is not None:
        settings = replace(settings, progress=False)  # the source shows the progress of each pass
    model = solved(request, spec, target, settings)
    if record is not None:
        record.is_recording = False
    _require_agreement(processes, digest(model.params))
    return model


def _own_batches(
    batches: Callable[[], Iterable[UserData]] | None, given: Data, loss: Loss, options: Options
) -> Batches:
    """Return this process's batches. Rows that were given whole are a single batch."""
    reading = {
        "loss": loss,
        "intercept": options.intercept,
        "categorical": options.categorical,
        "missing": options.missing,
    }
    return Batches(batches or (lambda: [given]), given, loss, reading)


def _spec_of_sample(request: Request, classes: Target) -> tuple[Spec, Target]:
    """Return the spec and the target of a sample. A classifier's has the `classes` of all the rows, already coded."""
    if not request.loss.classifies:
        return request.spec()
    target = classes._replace(values=request.data.y)
    loss = replace(request.loss, target=lambda *_: target)
    return replace(request, loss=loss).spec()


def _lay_out(source: Source, spec: Spec, streamed: bool, accelerator: jax.Device | None) -> tuple[Rows | None, Spec]:
    """Return this process's rows, or None if it has none; and the spec, with their checksum if they are in memory."""
    assert source.seen is not None
    n_rows, _ = source.seen
    if n_rows == 0:
        return None, spec
    if streamed:
        return source.streamed(), spec
    rows, checksum = source.in_memory(accelerator)
    return rows, replace(spec, checksum=checksum)


def _settings_digest(spec: Spec, options: Options, settings: Settings, encoding: Encoding | None) -> str:
    """Return a digest of everything but the data that decides the steps of a fit."""
    problem = (spec.loss, spec.layout, spec.extras, vars(spec.penalties), spec.init, options.standardize)
    solver_settings = repr(replace(settings, progress=None))
    columns = None if encoding is None else encoding.names
    return digest((problem, solver_settings, columns))


def _require_agreement(processes: Processes, own_digest: str) -> None:
    """Raise unless every process has the same digest. It is sent as the label of an exchange, which must match."""
    processes.gather(own_digest, None)


def _open(path: str | os.PathLike | None, processes: Processes, digests: dict[str, str]) -> Checkpoint | None:
    """Return this process's own checkpoint, if one was asked for."""
    suffix = f".{processes.index}" if processes.index > 0 else ""
    return None if path is None else Checkpoint(Path(f"{os.fspath(path)}{suffix}"), digests)


def mesh_of(X: UserData) -> jax.sharding.Mesh | None:
    """Return the devices of a JAX array that lies on several; None for anything else."""
    if not isinstance(X, jax.Array) or is_traced(X) or len(X.devices()) == 1:
        return None
    return jax.sharding.Mesh(sorted(X.devices(), key=lambda device: device.id), "rows")


def own_rows(array: UserData) -> UserData:
    """Return this process's rows of a JAX array that spans processes; anything else as it is."""
    if isinstance(array, tuple):
        return tuple(map(own_rows, array))
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    if any(shard.data.shape[1:] != array.shape[1:] or shard.replica_id for shard in array.addressable_shards):
        raise InputError("an array that spans processes must be split by rows alone; or give each process its own rows")
    return split_by_rows(array)
