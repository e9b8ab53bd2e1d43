"""A fit by a chosen route, whatever the planner would pick for data of that size."""

from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

import jaxgd
from jaxgd._fitting import damped_newton as brisk
from jaxgd._fitting import planner
from jaxgd._fitting import subsample as sampling

COPIES = 200  # of each row, which leaves the optimum where it is and makes the data tall
PER_ROW = ("weights", "offset")


def damped_newton(X, y, loss, **options):
    return jaxgd.fit(X, y, loss, **options)


def trust_region(X, y, loss, **options):
    with mock.patch.object(brisk, "MOST_CELLS", 0):
        return jaxgd.fit(X, y, loss, **options)


def subsampled(X, y, loss, **options):
    options |= {name: np.tile(options[name], COPIES) for name in PER_ROW if name in options}
    with mock.patch.object(sampling, "_WORTH_SAMPLING", -np.inf):
        return trust_region(np.tile(X, (COPIES, 1)), np.tile(y, COPIES), loss, **options)


def matrix_free(X, y, loss, **options):
    with mock.patch.object(planner, "_with_all_columns", planner._by_lbfgs):
        return jaxgd.fit(X, y, loss, **options)


def _transformed(transform):
    def fit(X, y, loss, **options):
        with jax.enable_x64(True):
            model = transform(lambda X: jaxgd.fit(X, y, loss, **options), np.array(X, float))
            found = {name: np.asarray(getattr(model, name)) for name in ("coef", "intercept", "value")}
            extra = {name: np.asarray(value) for name, value in model.extra.items()}
            return SimpleNamespace(**found, extra=extra, status=jaxgd.Status(int(model.status)))

    return fit


EAGER = {each.__name__: each for each in (damped_newton, trust_region, subsampled, matrix_free)}
TRACED = {
    "jit": _transformed(lambda fit, X: jax.jit(fit)(X)),
    "vmap": _transformed(lambda fit, X: jax.tree.map(lambda leaf: leaf[1], jax.vmap(fit)(np.stack([2 * X, X])))),
}
ROUTES = EAGER | TRACED
