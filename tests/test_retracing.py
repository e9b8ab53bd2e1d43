"""A function is traced on every call, so a change to anything that it reads is seen."""

import functools
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd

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


def test_a_change_in_a_method_of_the_parameters_is_seen():
    class Point(NamedTuple):
        x: float

        def cost(self):
            return (self.x - helper()) ** 2

    for centre in (1.0, 5.0):
        SETTINGS["centre"][0] = centre
        assert jaxgd.minimize(lambda point: point.cost(), Point(0.0)).params.x == pytest.approx(centre)


def test_objects_that_resent_being_looked_at():
    class Config(dict):
        __getattr__ = dict.__getitem__

    class Sample:
        def __init__(self, x):
            self.x, self.count = x, len(x)

    jax.tree_util.register_pytree_node(Sample, lambda each: ([each.x], None), lambda _, leaves: Sample(*leaves))
    config = Config(centre=2.0)
    assert jaxgd.minimize(lambda x: (x - config.centre) ** 2, 0.0).params == pytest.approx(2)
    found = jaxgd.minimize(lambda x, each: jnp.sum((x - each.x) ** 2), 0.0, args=(Sample(np.arange(4.0)),))
    assert found.params == pytest.approx(1.5)


def test_no_kept_trace_shares_the_users_array():
    def about(held):
        return lambda eta, y: (eta - y - held) ** 2

    first = np.array(7.0)
    jaxgd.fit(np.zeros((9, 0)), np.zeros(9), about(first))
    first += 10
    assert jaxgd.fit(np.zeros((999, 0)), np.zeros(999), about(np.array(7.0))).intercept == pytest.approx(7)
