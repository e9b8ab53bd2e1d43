"""Every route to a linear model's optimum gives the same answer."""

import numpy as np
import oracle
import pytest
from routes import ROUTES

import jaxgd

GRADIENT = 1e-5  # what a gap of 1e-10, the default, allows
PENALTIES = {"plain": {}, "elastic net": {"l1": 0.02, "l2": 0.01}, "bounds": {"bounds": (-0.2, 0.3), "l2": 0.01}}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", oracle.SMOOTH)
def test_smooth_losses_reach_a_zero_gradient(name, route):
    X, y = oracle.problem(name)
    model = ROUTES[route](X, y, oracle.LOSSES[name])
    assert model.status == jaxgd.Status.CONVERGED
    assert oracle.violation(name, model, X, y) < GRADIENT


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("penalty", PENALTIES)
def test_weights_offsets_and_penalties(penalty, route):
    X, y = oracle.problem("poisson")
    random, given = np.random.default_rng(0), PENALTIES[penalty]
    rows = {"weights": 1.0 * random.poisson(2, len(y)), "offset": random.normal(0, 0.3, len(y))}
    model = ROUTES[route](X, y, "poisson", **rows, **given)
    lower, upper = given.get("bounds", (-np.inf, np.inf))
    strengths = {key: given.get(key, 0) for key in ("l1", "l2")}
    assert oracle.violation("poisson", model, X, y, lower=lower, upper=upper, **rows, **strengths) < GRADIENT
