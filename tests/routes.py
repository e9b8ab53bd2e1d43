"""A fit by a chosen route, whatever the planner would pick for data of that size."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

import jaxgd
from jaxgd._design import placement
from jaxgd._fitting import damped_newton, first_order, linear_remedies, planner

COPIES = 200  # of each row, which leaves the optimum where it is and makes the data tall
PER_ROW = ("weights", "offset")


def forced(*routes):
    """A context in which every fit tries these routes, in order."""
    return mock.patch.object(planner, "plan", lambda problem, settings: list(routes))


def by(*routes):
    def fit(X, y, loss="squared", **options):
        with forced(*routes):
            return jaxgd.fit(X, y, loss, **options)

    return fit


def subsampled(X, y, loss="squared", **options):
    options |= {name: np.tile(options[name], COPIES) for name in PER_ROW if name in options}
    route = partial(linear_remedies.by_newton, strides=[7])
    with mock.patch.object(placement, "KEPT_CELLS", 0):  # so that compiled code reads it in place
        return by(route)(np.tile(X, (COPIES, 1)), np.tile(y, COPIES), loss, **options)


def transformed(transform):
    def fit(X, y, loss="squared", **options):
        with jax.enable_x64(True):
            model = transform(lambda X: jaxgd.fit(X, y, loss, **options), np.array(X, float))
            found = {name: np.asarray(getattr(model, name)) for name in ("coef", "intercept", "value")}
            found |= {name: np.flatnonzero(getattr(model, name)).tolist() for name in ("unbounded", "dependent")}
            extra = {name: np.asarray(value) for name, value in model.extra.items()}
            return SimpleNamespace(**found, extra=extra, status=jaxgd.Status(int(model.status)))

    return fit


EAGER = {
    "damped Newton": by(damped_newton.by_damped_newton, planner.trust_region),
    "trust-region Newton": by(planner.trust_region),
    "subsampled": subsampled,
    "Newton-CG": by(linear_remedies.by_newton_cg),
    "L-BFGS": by(first_order.by_lbfgs),
}
TRACED = {
    "jit": transformed(lambda fit, X: jax.jit(fit)(X)),
    "vmap": transformed(lambda fit, X: jax.tree.map(lambda leaf: leaf[1], jax.vmap(fit)(np.stack([2 * X, X])))),
}
ROUTES = EAGER | TRACED
