"""A value that changes after a fit, or between two, never gives a wrong answer."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxgd
from jaxgd import InputError

X, Y = oracle.problem("squared")
SETTING = {"value": 1.0}
HELD = np.ones(1)


def shifted(x):
    return x - SETTING["value"]


def step(total, x):
    return total + shifted(x), None


def body(index, x):
    return shifted(x)


@jax.custom_jvp
def with_a_rule(x):
    return compiled(x)


with_a_rule.defjvp(lambda primals, tangents: (with_a_rule(*primals), tangents[0]))
compiled, checkpointed, of_an_array = jax.jit(shifted), jax.checkpoint(shifted), jax.jit(lambda x: x - HELD[0])
HELPERS = {
    "scan": lambda x: jax.lax.scan(step, 0.0, x[None])[0],
    "fori_loop": lambda x: jax.lax.fori_loop(0, 1, body, x),
    "cond": lambda x: jax.lax.cond(x > 0, shifted, shifted, x),
    "map": lambda x: jax.lax.map(shifted, x[None])[0],
    "checkpoint": lambda x: checkpointed(x),
    "jit": lambda x: compiled(x),
    "jit of an array": lambda x: of_an_array(x),
    "jit under vmap": lambda x: jax.vmap(compiled)(x[None])[0],
    "custom_jvp": lambda x: with_a_rule(x),
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_a_helper_that_jax_caches_sees_a_new_value(helper):
    loss = jax.jit(lambda eta, y: (helper(eta) - y) ** 2)
    for value in (1.0, 3.0, 1.0):
        SETTING["value"] = HELD[0] = value
        assert jaxgd.minimize(lambda x: helper(x) ** 2, 0.5).params == pytest.approx(value)
        assert jaxgd.fit(X[:, :0], Y, loss).intercept == pytest.approx(Y.mean() + value)


def test_an_unchanged_helper_compiles_nothing(compilations):
    jaxgd.minimize(lambda x: compiled(x) ** 2, 0.5)
    compilations.clear()
    jaxgd.minimize(lambda x: compiled(x) ** 2, 0.5)
    assert not compilations


class Ridge(jaxgd.Penalty):
    def value(self, coef):
        return SETTING["value"] * coef @ coef / 2


@pytest.mark.parametrize("options", [{}, {"solver": jaxgd.LBFGS()}, {"loss": "absolute"}], ids=str)
def test_a_penalty_sees_a_new_value(options):
    for SETTING["value"] in (0.1, 2.0):
        expected = jaxgd.fit(X, Y, l2=SETTING["value"], **options).coef
        assert_allclose(jaxgd.fit(X, Y, penalty=Ridge(), **options).coef, expected, atol=1e-5)


def line(p, x):
    return p * compiled(x)


def test_a_curve_predicts_as_it_was_fitted_or_refuses():
    x, curves = np.linspace(4, 5, 20), []
    for SETTING["value"] in (1.0, 2.0):
        curves.append(jaxgd.fit_curve(line, x, 3 * shifted(x), 1.0))
        assert_allclose(curves[-1].predict([7.0]), 3 * shifted(7.0))
    first, second = curves
    assert_allclose(first.predict(x + 1), 3 * x)
    assert_allclose(pickle.loads(pickle.dumps(second)).predict(x), 3 * (x - 2))
    for call in (lambda: first.predict([7.0]), lambda: pickle.loads(pickle.dumps(first)).predict(x)):
        with pytest.raises(InputError, match="changed since the fit"):
            call()


def squared(eta, y):
    return (eta - y) ** 2


def test_a_mean_stays_as_it_was_fitted(tmp_path):
    scale = np.array([2.0])
    loss, SETTING["value"] = jaxgd.Loss(squared, mean=lambda eta: (scale * shifted(eta))[0]), 1.0
    model, path = jaxgd.fit(X, Y, loss), jaxgd.fit_path(X, Y, loss, l1=[0.1, 0])
    expected = 2 * (model.linear_predictor(X) - 1)
    assert_allclose(jax.jit(model.predict)(X), expected, atol=1e-5)
    scale[0] = SETTING["value"] = 5.0
    assert_allclose([model.predict(X), path.model(1).predict(X)], [expected] * 2, atol=1e-9)

    model.save(tmp_path / "m.json")
    jaxgd.load(tmp_path / "m.json").save(tmp_path / "m.json")
    with pytest.raises(InputError, match="not the one that the model was fitted with"):
        jaxgd.load(tmp_path / "m.json", loss)
    with pytest.raises(InputError, match="mean of its own"):
        jaxgd.load(tmp_path / "m.json", squared).predict(X)
    scale[0], SETTING["value"] = 2.0, 1.0
    assert_allclose(jaxgd.load(tmp_path / "m.json", loss).predict(X), expected)


def test_a_bare_function_leaves_a_listed_mean_in_place(tmp_path):
    model = jaxgd.fit(X, Y, jaxgd.Loss(squared, mean=lambda eta: jnp.exp(eta)))
    model.save(tmp_path / "m.json")
    assert_allclose(jaxgd.load(tmp_path / "m.json", squared).predict(X), np.exp(model.linear_predictor(X)))


@pytest.mark.parametrize("rows", [oracle.ROWS, 300_000])
@pytest.mark.parametrize("form", ["array", "table", "sparse", "checkpoint"])
def test_changes_in_place_that_leave_the_objective_as_it_was(form, rows, tmp_path):
    """The last column's coefficient is held at zero, and the objective ignores the scale of the weights."""
    features, y = oracle.problem("squared", rows=rows)
    given = sparse.csr_array(features) if form == "sparse" else features
    column = given.data[3::4] if form == "sparse" else features[:, 3]
    if form == "table":
        given = dict(zip("abcd", features.T, strict=True)) | {"c": np.where(features[:, 2] > 0, "up", "down")}
    weights, options = 1.0 + np.arange(rows) % 3, {"checkpoint": tmp_path / "c"} if form == "checkpoint" else {}
    model = jaxgd.fit(given, y, weights=weights, bounds=([None, None, None, 0], [None, None, None, 0]), **options)
    for name, array in (("weights", weights), ("X", column)):
        array *= 2
        with pytest.raises(InputError, match=rf"changed since the fit \({name}\)"):
            model.summary()
        array /= 2
    assert np.isfinite(model.summary().stderr[:4]).all()


def test_a_curves_weights_changed_in_place():
    weights = np.ones(len(Y))
    curve = jaxgd.fit_curve(lambda p, x: p * x, X[:, 0], Y, 1.0, weights=weights)
    weights /= weights.sum()
    with pytest.raises(InputError, match="changed since the fit"):
        curve.summary()
