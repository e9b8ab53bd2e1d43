"""A fit on rows that come in batches, belong to several processes, or need a checkpoint."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgd._api.report import solved
from jaxgd._api.request import Request
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import inside_transformation, is_traced
from jaxgd._design.blocks import Data, Rows
from jaxgd._design.placement import arrange, shards_in_order
from jaxgd._fitting.spec import Options
from jaxgd._io.streams.batches import Batches
from jaxgd._io.streams.checkpoint import Checkpointed
from jaxgd._io.streams.processes import AllReducedRows, Processes
from jaxgd._io.streams.serial import digest
from jaxgd._io.streams.source import Source
from jaxgd._io.tables.reading import Dropped
from jaxgd._solvers.run import Settings
from jaxgd.losses import Loss
from jaxgd.model import Model


def fit_source(
    batches: Callable[[], Any] | None,
    given: Data,
    loss: Loss,
    options: Options,
    settings: Settings,
    processes: Processes,
    checkpoint: str | os.PathLike | None,
) -> Model:
    """With no `batches`, `given` is this process's rows. With them, it is what applies to every batch."""
    if inside_transformation():
        raise InputError("fit_batches does not run inside a JAX transformation")
    reading = {"intercept": options.intercept, "categorical": options.categorical, "missing": options.missing}
    own = Batches(batches or (lambda: [given]), given, loss, reading | {"several_as_tuple": not loss.pure})
    options = Options(**own.learn_columns(processes, options._asdict()))
    source = Source(own, processes, settings.progress)
    sample = source.first_pass()
    assert source.seen is not None
    counts, checksums, dropped = zip(*processes.gather("rows", (*source.seen, own.dropped)), strict=True)
    dropped = sum((Dropped(*each) for each in dropped), Dropped())
    if sample is None:
        raise InputError(f"there are no rows to fit. {dropped}".strip())

    request = Request(loss, sample, options, own.encoding, dropped)
    target = own.classes.target._replace(values=sample.y)
    spec, target = replace(request, loss=replace(loss, target=lambda *_: target) if loss.classifies else loss).spec()
    total = sum(counts)
    if total == spec.n_samples and checkpoint is None and processes.devices is None:  # the sample is all of them
        source.confirm()
        return solved(request, spec, target, settings)

    rows: Rows | None = None
    if source.seen[0] and batches:
        rows = source.streamed()
    elif source.seen[0]:
        rows, checksum = source.resident()
        spec = replace(spec, checksum=checksum)
    problem = spec.loss, spec.layout, spec.extras, spec.l1, spec.l2, spec.groups, spec.bounds, spec.init
    rest = [options.standardize, *filter(None, [spec.penalty, spec.penalty_code])]
    manner = repr(replace(settings, progress=None))
    same = digest(((*problem, *rest), manner, own.encoding and own.encoding.names))
    processes.gather(same, None)
    if checkpoint is not None and rows is not None:
        path = Path(f"{os.fspath(checkpoint)}{f'.{processes.index}' * bool(processes.index)}")
        rows = Checkpointed(rows, path, {"data": digest((counts, checksums)), "settings": same})
    spec = replace(spec, rows=AllReducedRows(rows, processes, arrange(spec.data), spec.n_samples / total), total=total)
    model = solved(request, spec, target, replace(settings, progress=False) if batches else settings)
    if isinstance(rows, Checkpointed):
        rows.recording = False
    processes.gather(digest(model.params), None)
    return model


def mesh_of(X: Any) -> Any:
    """The devices of a JAX array that lies on several."""
    if not isinstance(X, jax.Array) or is_traced(X) or len(X.devices()) == 1:
        return None
    return jax.sharding.Mesh(sorted(X.devices(), key=lambda device: device.id), "rows")


def own_rows(array: Any) -> Any:
    """Of a JAX array that spans processes, this one's rows."""
    if isinstance(array, tuple):
        return tuple(map(own_rows, array))
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    shards = shards_in_order(array)
    if any(shard.data.shape[1:] != array.shape[1:] or shard.replica_id for shard in shards):
        raise InputError("an array that spans processes must be split by rows alone; or give each process its own rows")
    return np.concatenate([np.asarray(shard.data) for shard in shards])
