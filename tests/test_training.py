"""Training with `minimize`, against the loops that it replaces."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((96, 3))
Y = X @ [1.0, -2, 0.5] + 0.1 * RANDOM.standard_normal(96)
ZERO = np.zeros(3)


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def by_hand(optimiser, params, batches, fun=squares):
    state = optimiser.init(params)
    for batch in batches:
        updates, state = optimiser.update(jax.grad(fun)(params, *batch), state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    "solver",
    [
        optax.adam(optax.linear_schedule(0.1, 0, 40)),
        optax.MultiSteps(optax.adam(0.1), 4),
        jaxgd.GradientDescent(0.01, 0.9),
        jaxgd.LBFGS(),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 10])
def test_going_on_equals_one_run(solver, batch_size):
    options = {"args": (X, Y), "batch_size": batch_size}
    steps = 2 if isinstance(solver, jaxgd.LBFGS) else 15
    if batch_size and isinstance(solver, jaxgd.LBFGS):
        with pytest.raises(jaxgd.InputError, match="line search"):
            jaxgd.minimize(squares, ZERO, solver=solver, max_steps=steps, **options)
        return
    first = jaxgd.minimize(squares, ZERO, solver=solver, max_steps=steps, **options)
    whole = jaxgd.minimize(squares, ZERO, solver=solver, max_steps=2 * steps, **options)
    assert_allclose(jaxgd.minimize(squares, first, max_steps=steps, **options).params, whole.params, 1e-12)
    unpickled = pickle.loads(pickle.dumps(first))
    assert_allclose(
        jaxgd.minimize(squares, unpickled, solver=solver, max_steps=steps, **options).params, whole.params, 1e-12
    )


def test_a_step_on_each_new_batch_is_the_optax_loop():
    adam = optax.adam(0.1)
    batches = list(zip(np.split(X, 6), np.split(Y, 6), strict=True))
    run = ZERO
    for batch in batches:
        run = jaxgd.minimize(squares, run, args=batch, solver=adam, max_steps=1)
    with jax.enable_x64(True):
        assert_allclose(run.params, by_hand(adam, jnp.zeros(3), batches), 1e-10)


def test_going_on_keeps_what_held_the_parameters():
    options = {"args": (X, Y), "fixed": "params[0]", "bounds": (-0.5, None), "batch_size": 8, "seed": 3}
    options |= {"solver": optax.adam(0.1), "penalty": lambda w: jnp.sum(w**2)}
    first = jaxgd.minimize(squares, ZERO, max_steps=20, **options)
    whole = jaxgd.minimize(squares, ZERO, max_steps=40, **options)
    assert_allclose(jaxgd.minimize(squares, first, args=(X, Y), max_steps=20).params, whole.params, 1e-12)
    assert jaxgd.minimize(squares, first, args=(X, Y), fixed=[], solver=jaxgd.Newton()).params[0] > 0.3
    with pytest.raises(jaxgd.InputError, match="left out the earlier result's penalty"):
        jaxgd.minimize(squares, pickle.loads(pickle.dumps(first)), args=(X, Y), max_steps=20)


def test_a_flax_module_trains_its_parameters_alone():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

    def fun(model, X, y):
        return jnp.mean((model(X)[:, 0] - y) ** 2)

    options = {"args": (X, Y), "solver": optax.adam(0.05), "max_steps": 200}
    with pytest.raises(jaxgd.InputError, match="own state"):
        jaxgd.minimize(fun, model, **options)
    model.eval()
    trained = jaxgd.minimize(fun, model, **options).params
    assert fun(trained, X, Y) < 0.02 and (trained.layers[0].var[...] == 1).all()


def test_an_epoch_sees_each_row_once():
    def fun(w, rows, scale):
        return -jnp.sum(scale * w[rows])

    run = jaxgd.minimize(fun, np.zeros(12), args=(np.arange(12), 1.0), solver=optax.sgd(1.0), batch_size=4, max_steps=6)
    assert run.params.tolist() == [2] * 12 and run.value == -24
    run = jaxgd.minimize(squares, ZERO, args=(X, Y), batch_size=32, max_steps=300)
    assert_allclose(run.params, np.linalg.lstsq(X, Y)[0], atol=0.02)


@pytest.mark.parametrize("solver", [None, optax.adam(0.01)])
def test_aux_and_a_callback_that_stops(solver):
    def fun(w):
        return squares(w, X, Y) + jnp.sum(w**4), {"size": jnp.abs(w).sum()}

    seen = []

    def callback(result):
        seen.append(result)
        assert jnp.zeros(1).dtype == np.float32
        return len(seen) == 3

    run = jaxgd.minimize(fun, ZERO, has_aux=True, callback=callback, solver=solver)
    assert run.status == jaxgd.Status.STOPPED and run.steps == seen[-1].steps == (3 if solver is None else 60)
    for result in (*seen, run):
        assert result.aux["size"] == pytest.approx(np.abs(result.params).sum())
    later = jaxgd.minimize(fun, run, has_aux=True, max_steps=40)
    assert_allclose(
        later.params, jaxgd.minimize(fun, ZERO, has_aux=True, solver=solver, max_steps=run.steps + 40).params, 1e-9
    )
    inside = jax.jit(lambda start: jaxgd.minimize(fun, start, has_aux=True))(jnp.zeros(3))
    assert inside.aux["size"] == pytest.approx(np.abs(inside.params).sum())
    with pytest.raises(jaxgd.InputError, match="has_aux"):
        jaxgd.minimize(fun, ZERO)
    with pytest.raises(jaxgd.InputError, match="pair"):
        jaxgd.minimize(squares, ZERO, args=(X, Y), has_aux=True)


def test_an_equinox_model_comes_out_as_it_went_in():
    layers = [eqx.nn.MLP(3, "scalar", 8, 1, jnp.tanh, key=jax.random.key(0)), eqx.nn.Dropout(0.25, inference=True)]
    model = eqx.nn.Sequential(layers)

    def fun(model, X, y):
        return jnp.mean((jax.vmap(model)(X) - y) ** 2)

    adam = optax.adam(0.01)
    trained = jaxgd.minimize(fun, model, args=(X, Y), solver=adam, max_steps=30).params
    arrays, others = eqx.partition(model, eqx.is_inexact_array)
    expected = by_hand(
        adam, arrays, [(X.view(), Y.view())] * 30, lambda arrays, *data: fun(eqx.combine(arrays, others), *data)
    )
    assert eqx.tree_equal(trained, eqx.combine(expected, others), typematch=True, rtol=1e-3, atol=1e-5)
    assert fun(jaxgd.minimize(fun, model, args=(X, Y), max_steps=50).params, X, Y) < 0.05


def test_other_leaves_are_left_alone():
    start = {
        "w": ZERO,
        "b": 0,
        "order": np.array([2, 1, 0]),
        "key": jax.random.key(1),
        "name": "line",
        "link": jnp.asarray,
    }

    def fun(p):
        return jnp.mean((p["link"](X @ p["w"][p["order"]] + p["b"]) - Y) ** 2)

    run = jaxgd.minimize(fun, start, bounds=({"b": 1}, None))
    assert list(run.params) == list(start) and all(run.params[name] is start[name] for name in list(start)[2:])
    assert_allclose(run.params["w"][::-1], np.linalg.lstsq(X, Y - 1)[0])
    assert jaxgd.minimize(lambda p: jnp.sum((p - 0.5) ** 2), np.array([1, 2])).params.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("make", [jaxgd.GradientDescent, optax.sgd])
def test_grad_through_a_set_number_of_steps(make):
    def steps(start, rate, target):
        return jaxgd.minimize(lambda x: (x - target) ** 2, start, solver=make(rate), max_steps=3, tol=0).params

    assert_allclose(jax.grad(steps, (0, 1, 2))(0.0, 0.1, 1.0), [0.8**3, 6 * 0.8**2, 1 - 0.8**3], 1e-5)
    assert_allclose(jax.grad(steps, (0, 1))(1.0, 0.1, 1.0), [0.8**3, 0], 1e-5)

    def of_fit(rate):
        return jaxgd.fit(np.ones((2, 1)), np.ones(2), intercept=False, solver=make(rate), max_steps=3, tol=0).coef[0]

    assert jax.grad(of_fit)(0.1) == pytest.approx(3 * 0.9**2, 1e-5)


def test_optimisers_with_parameters_of_their_own():
    best = np.linalg.lstsq(X, Y)[0]
    sam = optax.contrib.sam(optax.sgd(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.01)))
    for solver in (
        sam,
        optax.noisy_sgd(0.01, 1e-3, key=0),
        optax.lookahead(optax.sgd(0.1), 5, 0.5),
        optax.contrib.sophia(0.01),
        optax.contrib.schedule_free_sgd(0.1),
    ):
        assert_allclose(
            jaxgd.minimize(squares, ZERO, args=(X, Y), solver=solver, max_steps=1000).params, best, atol=0.02
        )
    masked = optax.multi_transform({"on": optax.sgd(0.1), "off": optax.set_to_zero()}, {"b": "off", "a": "on"})
    run = jaxgd.minimize(
        lambda p: (p["a"] - 1) ** 2 + (p["b"] - 2) ** 2, {"b": 0.0, "a": 0.0}, solver=masked, max_steps=200
    )
    assert run.params == {"b": 0, "a": pytest.approx(1)}
