"""Every built-in loss: optimal by an independent check, and indifferent to what should not matter."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from oracle import KINKED, LOSSES, ROWS, SMOOTH
from scipy import special

import jaxgd


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_losses_reach_a_zero_gradient(name):
    for seed in range(5):
        X, y = oracle.problem(name, seed)
        model = jaxgd.fit(X, y, LOSSES[name], l2=0.01 * seed)
        assert model.status == jaxgd.Status.CONVERGED
        assert oracle.violation(name, model, X, y, l2=0.01 * seed) < 1e-8


@pytest.mark.parametrize("name", KINKED)
def test_kinked_losses_match_a_linear_program(name):
    for seed in range(5):
        X, y = oracle.problem(name, seed)
        model = jaxgd.fit(X, y, LOSSES[name])
        assert oracle.kinked_objective(name, model, X, y) == pytest.approx(model.value, abs=1e-13)
        assert model.value == pytest.approx(oracle.linear_program(name, X, y), abs=1e-10)


def assert_same_fit(name, first, second, X_first, X_second):
    assert second.value == pytest.approx(first.value, rel=1e-9)
    if name not in KINKED:  # whose optimum need not be unique
        assert_allclose(second.predict(X_second), first.predict(X_first), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_units_origins_and_row_order_do_not_matter(name):
    for seed in range(4):
        random = np.random.default_rng(seed)
        X, y = oracle.problem(name, seed)
        moved = (X + random.normal(0, 1e3, 4)) * 10 ** random.uniform(-8, 8, 4)
        order = random.permutation(ROWS)
        plain, changed = jaxgd.fit(X, y, LOSSES[name]), jaxgd.fit(moved[order], y[order], LOSSES[name])
        assert_same_fit(name, plain, changed, X, moved)


@pytest.mark.parametrize("name", LOSSES)
def test_weights_are_counts_on_any_scale(name):
    for seed in range(3):
        random = np.random.default_rng(seed)
        X, y = oracle.problem(name, seed)
        counts = random.multinomial(ROWS, np.full(ROWS, 1 / ROWS))
        repeated = jaxgd.fit(X.repeat(counts, 0), y.repeat(counts), LOSSES[name], l2=0.01)
        weighted = jaxgd.fit(X, y, LOSSES[name], l2=0.01, weights=counts * 10 ** random.uniform(-60, 60))
        assert_same_fit(name, repeated, weighted, X, X)


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (False, True), ("no", "yes"), (1, 2)])
def test_two_classes_may_have_any_labels(labels):
    X, y = oracle.problem("logistic")
    given = np.array(labels)[y.astype(int)]
    model, expected = jaxgd.fit(X, given, "logistic"), oracle.newton("logistic", X, y)
    assert_allclose(model.coef, expected[0], rtol=1e-8)
    assert (model.classify(X) == np.array(labels)[(X @ expected[0] + expected[1] > 0).astype(int)]).all()


def test_proportions_with_weights_equal_the_rows_they_stand_for():
    X, _ = oracle.problem("logistic")
    random = np.random.default_rng(0)
    trials = random.integers(1, 9, ROWS)
    wins = random.binomial(trials, special.expit(X[:, 0]))
    expected = oracle.newton("logistic", np.r_[X, X], np.repeat([1.0, 0.0], ROWS), np.r_[wins, trials - wins])
    assert_allclose(jaxgd.fit(X, wins / trials, "logistic", weights=trials).coef, expected[0], rtol=1e-8)


def test_multinomial_takes_text_and_sums_to_zero():
    X, y = oracle.problem("multinomial")
    model = jaxgd.fit(X, np.array(["a", "b", "c"], object)[y], "multinomial")
    assert model.classes.tolist() == ["a", "b", "c"]
    assert_allclose([*model.coef.sum(1), model.intercept.sum()], 0, atol=1e-12)
    assert_allclose(model.predict(X), special.softmax(X @ model.coef + model.intercept, axis=1), atol=1e-14)


def test_negative_binomial_dispersion_is_stationary():
    X, y = oracle.problem("negative_binomial")
    model = jaxgd.fit(X, y, "negative_binomial")
    size, mean = 1 / model.extra["alpha"], model.predict(X)
    score = special.psi(y + size) - special.psi(size) - np.log1p(mean / size) + (mean - y) / (size + mean)
    assert abs(score.mean()) < 1e-9


def test_offset_is_needed_to_predict():
    X, y = oracle.problem("poisson")
    offset = np.linspace(-2, 2, ROWS)
    model = jaxgd.fit(X, y, "poisson", offset=offset)
    assert oracle.violation("poisson", model, X, y, offset=offset) < 1e-8
    assert_allclose(model.predict(X, offset=offset), np.exp(X @ model.coef + model.intercept + offset))
    with pytest.raises(jaxgd.InputError, match="offset"):
        model.predict(X)


@pytest.mark.parametrize("name", ["absolute", "quantile"])
def test_a_minimum_that_is_a_flat_stretch(name):
    for seed in range(5):
        X, y = oracle.problem(name, seed)
        model = jaxgd.fit(X, y, oracle.LOSSES[name], l1=10)
        assert model.value == pytest.approx(oracle.linear_program(name, X, y, l1=10), rel=1e-12)


def test_a_loss_that_holds_an_array_is_not_taken_for_a_quadratic():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = X @ [1, -0.5, 0.2] + rng.normal(size=200)
    scale = np.ones(1)
    model = jaxgd.fit(X, y, lambda eta, y: (scale * jnp.logaddexp(eta - y, y - eta)).sum())
    assert np.abs(X.T @ np.tanh(X @ model.coef + model.intercept - y)).max() < 1e-6
