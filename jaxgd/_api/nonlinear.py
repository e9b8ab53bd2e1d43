"""What `minimize` and `fit_curve` share: where a function runs, and from how many starts."""

import numbers
import operator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax
import numpy as np

from jaxgd._core.backend import Array, PyTree
from jaxgd._core.packing import Packing
from jaxgd._core.partition import Partition
from jaxgd._core.result import Result
from jaxgd._fitting.augmented_lagrangian import Nonlinear
from jaxgd._fitting.descent import descend
from jaxgd._fitting.messages import result_of
from jaxgd._fitting.multistart import Starts, from_many_starts
from jaxgd._fitting.planner import device_for
from jaxgd._objectives.flat import Flat
from jaxgd._solvers.run import Run, Settings


def running_on(device: jax.Device | None) -> AbstractContextManager:
    """Make this the default device, unless it is None."""
    return nullcontext() if device is None else jax.default_device(device)


def read_starts(function: Flat, partition: Partition, starts: PyTree, seed: int) -> Starts | None:
    """Return the starts with the device to run them on. Together they may repay an accelerator where one does not."""
    if starts is None:
        return None
    count = starts if isinstance(starts, numbers.Integral) else operator.length_hint(starts, 1)
    if isinstance(starts, list | tuple):
        starts = list(map(partition.parameters_of, starts))
    return Starts(starts, seed, device_for(function, int(count)))


def solved(
    objective: Nonlinear, partition: Partition, start: np.ndarray, starts: Starts | None, settings: Settings
) -> tuple[Result, Run]:
    """Return the result as a user gets it, and the run that it is of."""
    unpack = partial(whole_params, objective.function.packing, partition)
    if starts is not None:
        return from_many_starts(objective, start, starts, settings, unpack)
    run = descend(objective, start, settings)
    return result_of(run, unpack), run


def whole_params(packing: Packing, partition: Partition, flat: Array) -> PyTree:
    """Return flat parameters in the form that `init` had."""
    return partition.merged(packing.unpack(flat))
