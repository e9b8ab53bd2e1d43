"""Each feature as a call whose answer must be the same on any device.

A feature takes `put`, which places an array, and returns numbers. X has ROWS x COLUMNS cells.
"""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxgd

ROWS, COLUMNS = 6007, 40
TOLERANCE = 2e-5  # of the largest number in an answer
FEATURES: dict[str, Callable[[Callable], Any]] = {}

_random = np.random.default_rng(0)
X = _random.standard_normal((ROWS, COLUMNS)) * np.geomspace(0.1, 10, COLUMNS) + np.arange(COLUMNS) % 3
X[:, 0] += 1e4
ETA = (X - X.mean(0)) / X.std(0) @ (np.arange(COLUMNS) % 4 == 1) / 4
REAL = ETA + _random.standard_normal(ROWS)
BINARY = 1.0 * (_random.logistic(size=ROWS) < ETA)
COUNTS = _random.poisson(np.exp(ETA / 2)).astype(float)
WEIGHTS = _random.uniform(0.5, 2, ROWS)
SPARSE = sparse.hstack([X[:, :2], sparse.random_array((ROWS, 300), density=0.012, rng=_random)], format="csr")
TABLE = {"y": COUNTS, "x": X[:, 0], "z": X[:, 1], "w": WEIGHTS * (np.arange(ROWS) % 50 > 0)}
TABLE |= {name: _random.integers(levels, size=ROWS).astype(str) for name, levels in (("a", 80), ("b", 4))}
TIMES = np.linspace(0, 6, 50)


def feature(function: Callable[[Callable], Any]) -> Callable[[Callable], Any]:
    FEATURES[function.__name__.replace("_", " ")] = function
    return function


def on_device(array: np.ndarray) -> jax.Array:
    with jax.enable_x64(True):
        return jnp.asarray(array.view())


def answer(name: str, put: Callable = np.asarray) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxgd.FitWarning)
        return np.concatenate([np.ravel(part) for part in jax.tree.leaves(FEATURES[name](put))])


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest error, with each number measured against its own size or the typical one. NaN must match NaN."""
    sizes = np.maximum(np.abs(expected), np.nanmean(np.abs(expected)))
    return float(np.where(np.isnan(found) & np.isnan(expected), 0, np.abs(found - expected) / sizes).max())


def _described(model: jaxgd.Model, **options: Any) -> tuple:
    return model.coef, model.value, model.summary(**options).stderr[1:]


@feature
def least_squares(put: Callable) -> Any:
    return _described(jaxgd.fit(put(X), put(REAL)), cov="robust")


@feature
def logistic_with_labels(put: Callable) -> Any:
    model = jaxgd.fit(put(X), put(np.where(BINARY, 7, -2)), "logistic")
    return model.coef, model.classes


@feature
def float32_data(put: Callable) -> Any:
    return jaxgd.fit(put(X.astype(np.float32)), put(BINARY > 0), "logistic").coef


@feature
def weights_and_offset(put: Callable) -> Any:
    return jaxgd.fit(put(X), put(COUNTS), "poisson", weights=put(WEIGHTS), offset=put(ETA / 3)).coef


@feature
def multinomial(put: Callable) -> Any:
    return jaxgd.fit(put(X), put(np.minimum(COUNTS, 2).astype(int)), "multinomial").coef


@feature
def own_loss_and_penalty(put: Callable) -> Any:
    prior = put(np.linspace(0, 0.1, COLUMNS))

    def loss(eta: Any, y: Any, scale: Any) -> Any:
        return jnp.log(scale) + jnp.logaddexp((y - eta) / scale, (eta - y) / scale)

    extra = {"scale": jaxgd.positive(1.0)}
    return jaxgd.fit(put(X), put(REAL), loss, extra=extra, penalty=lambda coef: ((coef - prior) ** 2).sum()).coef


@feature
def median_regression(put: Callable) -> Any:
    return jaxgd.fit(put(X), put(REAL), "absolute").value


@feature
def collinear_and_separated_columns(put: Callable) -> Any:
    is_rare = (np.arange(ROWS) % 300 == 0) & (COUNTS == 0)
    model = jaxgd.fit(put(np.column_stack([X[:, :-2], X[:, 1] - X[:, 2], is_rare])), put(COUNTS), "poisson")
    return model.coef[:-1], model.dependent, model.unbounded


@feature
def missing_values(put: Callable) -> Any:
    holed = X.copy()
    holed[::97, 3] = np.nan
    model = jaxgd.fit(put(holed), put(REAL), missing="drop")
    return model.coef


@feature
def prediction(put: Callable) -> Any:
    return jaxgd.fit(X[:500], BINARY[:500], "logistic", l2=0.1).predict(put(X))


@feature
def clustered_errors(put: Callable) -> Any:
    model = jaxgd.fit(put(X), put(REAL))
    return model.summary(clusters=np.arange(ROWS) % 7).stderr[1:], model.summary(clusters=np.arange(ROWS) // 2).stderr[
        1:
    ]


@feature
def bootstrap(put: Callable) -> Any:
    return jaxgd.fit(put(X), put(BINARY), "logistic").summary("bootstrap", replicates=48).draws[:, 1:]


@feature
def cross_validated_lasso(put: Callable) -> Any:
    path = jaxgd.fit_path(put(X), put(REAL), cv=3, count=8, standardize=True)
    return path.coef, path.cv_loss


@feature
def logistic_path(put: Callable) -> Any:
    path = jaxgd.fit_path(put(X), put(BINARY), "logistic", cv=2, l1=[0.03, 0.01])
    return path.coef, path.cv_loss


@feature
def wide_lasso(put: Callable) -> Any:
    wide = X[:6000].reshape(400, -1)
    return jaxgd.fit(put(wide), put(wide[:, 5] + REAL[:400]), l1=0.1, standardize=True).coef


@feature
def working_sets(put: Callable) -> Any:
    wide = X[:6000].reshape(400, -1)
    return jaxgd.fit(put(wide), put(1.0 * (wide[:, 21] + REAL[:400] > 0)), "logistic", l1=0.04, standardize=True).coef


@feature
def sparse_matrix(put: Callable) -> Any:
    return _described(jaxgd.fit(SPARSE, REAL, weights=TABLE["w"]), cov="robust")


@feature
def table_with_factors(put: Callable) -> Any:
    return _described(jaxgd.fit(TABLE, "y ~ x + a + b * z", "poisson", weights="w"))


@feature
def optax_line_search(put: Callable) -> Any:
    import optax

    standardised = (X - X.mean(0)) / X.std(0)
    return jaxgd.fit(put(standardised), put(BINARY), "logistic", solver=optax.lbfgs()).value


@feature
def mini_batches(put: Callable) -> Any:
    solver = jaxgd.GradientDescent(batch_size=64)
    return jaxgd.fit(put(X), put(BINARY), "logistic", solver=solver, max_steps=200, tol=0).coef


@feature
def checkpoint(put: Callable) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return jaxgd.fit(put(X), put(BINARY), "logistic", checkpoint=Path(folder, "fit.ckpt")).coef


def _wave(params: Any, x: Any) -> Any:
    return params[0] * jnp.sin(params[1] * x)


@feature
def many_starts(put: Callable) -> Any:
    y = 2 * np.sin(4 * TIMES) + REAL[:50] / 10
    return jaxgd.fit_curve(_wave, put(TIMES), put(y), np.ones(2), bounds=(0, 6), starts=128).params


@feature
def many_curves(put: Callable) -> Any:
    sizes = 2 + ETA[:4000] / 4
    y = sizes[:, None] * np.sin(TIMES) + np.resize(REAL, (4000, 50)) / 10
    fits = jaxgd.fit_curves(_wave, TIMES, put(y), np.ones((4000, 2)))
    return fits.params, fits.stderr


@feature
def large_function(put: Callable) -> Any:
    def objective(coef: Any, X: Any, y: Any) -> Any:
        return jnp.mean(jnp.logaddexp(0, X @ coef - y) + jnp.logaddexp(0, y - X @ coef))

    return jaxgd.minimize(objective, np.zeros(COLUMNS), args=(put(X), put(REAL))).params
