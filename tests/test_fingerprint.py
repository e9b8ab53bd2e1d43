"""A function is traced again unless nothing that it can read has changed."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import tracing

SETTINGS = {"centre": [1.0]}
MODULE = types.ModuleType("settings")


def helper():
    return SETTINGS["centre"][0]


def by_global(centre):
    SETTINGS["centre"][0] = centre
    return lambda x: (x - helper()) ** 2


def by_module(centre):
    MODULE.centre = centre
    return lambda x: (x - MODULE.centre) ** 2


def by_attribute(centre):
    helper.centre = centre
    return lambda x: (x - helper.centre) ** 2


def by_array(centre, held=np.zeros(3)):  # noqa: B008
    held[:] = centre
    return lambda x: jnp.sum((x - held) ** 2)


def by_seed(centre):
    np.random.seed(int(centre))
    return lambda x: (x - np.random.get_state()[1][0].item()) ** 2


@pytest.mark.parametrize(
    "make",
    [
        by_global,
        by_module,
        by_attribute,
        by_array,
        by_seed,
        lambda centre: lambda x, at=centre: (x - at) ** 2,
        lambda centre: lambda x, *, at=jnp.asarray(centre): (x - at) ** 2,  # noqa: B008
        lambda centre: functools.partial(lambda x, at: (x - at) ** 2, at=centre),
        lambda centre: lambda x: sum((x - centre) ** 2 for _ in range(2)),
    ],
)
def test_a_change_anywhere_is_seen(make):
    assert [jaxgd.minimize(make(centre), 0.0).params for centre in (1.0, 2.0, 1.0)] == pytest.approx([1, 2, 1])


def test_a_kept_trace_does_not_share_the_users_array():
    def about(held):
        return lambda x: jnp.sum((x - held) ** 2)

    first = np.full(2, 7.0)
    jaxgd.minimize(about(first), 0.0)
    first[:] = 0
    assert jaxgd.minimize(about(np.full(2, 7.0)), 0.0).params == pytest.approx(7)


def test_plain_functions_are_traced_once_for_each_shape(monkeypatch):
    traced, original = [], tracing._trace
    monkeypatch.setattr(tracing, "_trace", lambda *args: traced.append(args) or original(*args))
    for size in (2, 2, 3, 2):
        found = jaxgd.minimize(lambda x, at: jax.nn.softplus(x - at).sum() - x.sum() / math.e, [0] * size, args=(0.5,))
        assert found.params == pytest.approx([0.5 - math.log(math.e - 1)] * size)
    assert len(traced) == 2
