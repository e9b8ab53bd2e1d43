"""Answers that owe nothing to jaxgd: derivatives by hand, and optimality conditions in NumPy and SciPy.

Most problems here share one shape, so that each loss is compiled once for many tests.
"""

from collections import namedtuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import jaxgd

ROWS, COLUMNS = 240, 4
DELTA, TAU, POWER = 0.7, 0.8, 1.4

LOSSES = {name: name for name in jaxgd.losses.NAMED} | {
    "huber": jaxgd.losses.huber(DELTA),
    "quantile": jaxgd.losses.quantile(TAU),
    "tweedie": jaxgd.losses.tweedie(POWER),
}
KINKED = ("absolute", "quantile", "hinge")
SMOOTH = [name for name in LOSSES if name not in KINKED]


def slope(name, eta, y, alpha=None):
    """The derivative of one row's loss in eta."""
    mean = np.exp(np.minimum(eta, 700))
    match name:
        case "squared":
            return eta - y
        case "logistic":
            return special.expit(eta) - y
        case "probit":
            density = stats.norm.logpdf(eta)
            return (1 - y) * np.exp(density - stats.norm.logsf(eta)) - y * np.exp(density - stats.norm.logcdf(eta))
        case "multinomial":
            return special.softmax(eta, axis=1) - np.eye(eta.shape[1])[y]
        case "poisson":
            return mean - y
        case "gamma":
            return 1 - y / mean
        case "tweedie":
            return (mean - y) * mean ** (1 - POWER)
        case "negative_binomial":
            return (mean - y) / (1 + alpha * mean)
        case "huber":
            return np.clip(eta - y, -DELTA, DELTA)
        case "absolute":
            return np.sign(eta - y)
        case "quantile":
            return (eta > y) - TAU
        case "hinge":
            return (1 - y) * (eta > -1) - y * (eta < 1)


def problem(name, seed=0, rows=ROWS, columns=COLUMNS):
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, columns))
    X[:, 1] += 0.6 * X[:, 0]
    eta = 0.3 + X[:, :3] @ [0.8, -0.6, 0.3]
    if name in ("logistic", "probit", "hinge"):
        return X, (random.logistic(size=rows) < eta).astype(float)
    if name == "multinomial":
        return X, (np.outer(eta, [1, 0, -1]) + random.gumbel(size=(rows, 3))).argmax(1)
    if name == "gamma":
        return X, np.exp(eta) * random.gamma(3, 1 / 3, rows)
    if name in ("poisson", "tweedie", "negative_binomial"):
        return X, random.poisson(np.exp(eta) * random.gamma(2, 1 / 2, rows)).astype(float)
    return X, eta + random.standard_t(4, rows)


Fit = namedtuple("Fit", "coef intercept extra")


def frame(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    region, kind, x, z = random.integers(0, 4, rows), random.integers(0, 2, rows), *random.standard_normal((2, rows))
    eta = 0.3 + 0.4 * x - 0.2 * z + np.array([0, 0.5, -0.3, 0.1])[region] + 0.3 * kind
    return pd.DataFrame(
        {
            "x": x,
            "region": np.array(["west", "east", "north", "south"])[region],
            "z": z,
            "kind": np.array(["b", "a"])[kind],
            "small": random.integers(8, 12, rows),
            "w": random.uniform(0.5, 2, rows),
            "exposure": random.uniform(0.5, 1, rows),
            "y": eta + random.standard_normal(rows),
            "count": random.poisson(np.exp(eta)),
        }
    )


def gradient(name, model, X, y, weights=None, offset=0, l2=0):
    """The smooth part's gradient at the model, for the coefficients and for the intercept."""
    weights = np.ones(len(y)) if weights is None else weights
    eta = ((X @ model.coef + model.intercept).T + offset).T
    pull = (slope(name, eta, y, **model.extra).T * weights / weights.sum()).T
    return X.T @ pull + (l2 * model.coef.T).T, pull.sum(0)


def violation(name, model, X, y, l1=0, lower=-np.inf, upper=np.inf, **options):
    """How far the model is from the optimality conditions of a smooth loss."""
    g, g0 = gradient(name, model, X, y, **options)
    g, coef = g.T, model.coef.T
    g = np.where(coef == 0, g - np.clip(g, -l1, l1), g + l1 * np.sign(coef))
    g = np.where(((coef <= lower) & (g > 0)) | ((coef >= upper) & (g < 0)), 0, g)
    assert (coef >= lower).all() and (coef <= upper).all()
    return max(np.abs(g).max(), np.abs(g0).max())


def linear_program(name, X, y, weights=None, offset=0, l1=0, bounds=(None, None)):
    """The least objective of a piecewise-linear loss, by HiGHS."""
    rows, columns = X.shape
    weights = np.full(rows, 1 / rows) if weights is None else weights / weights.sum()
    kink, over, under = {"absolute": (y, 1, 1), "quantile": (y, 1 - TAU, TAU), "hinge": (2 * y - 1, 1 - y, y)}[name]
    # The variables: intercept, each sign of the coefficients, and eta's distance above and below the kink.
    cost = np.r_[0, np.tile(np.broadcast_to(l1, columns), 2), weights * over, weights * under]
    equalities = np.hstack([np.ones((rows, 1)), X, -X, -np.eye(rows), np.eye(rows)])
    limits = [(None, None)] + [(0, bounds[1])] * columns + [(0, bounds[0] and -bounds[0])] * columns
    found = optimize.linprog(cost, A_eq=equalities, b_eq=kink - offset, bounds=limits + [(0, None)] * 2 * rows)
    assert found.status == 0
    return found.fun


def kinked_objective(name, model, X, y, weights=None, offset=0, l1=0):
    eta = X @ model.coef + model.intercept + offset
    kink = 2 * y - 1 if name == "hinge" else y
    return np.average(slope(name, eta, y) * (eta - kink), weights=weights) + np.sum(l1 * np.abs(model.coef))


def newton(name, X, y, weights=None):
    """Coefficients and intercept of a smooth single-output loss, by Newton's method."""
    weights = np.ones(len(y)) if weights is None else weights
    X = np.asarray(X, float)
    centre = np.median(X, axis=0)
    spread = (X - centre).std(0)
    A = np.column_stack([(X - centre) / spread, np.ones(len(y))])
    theta = np.zeros(A.shape[1])
    theta[-1] = np.log(y.mean()) if name in ("poisson", "gamma") else 0
    for step in range(60):
        eta = A @ theta
        curvature = (slope(name, eta + 1e-4, y) - slope(name, eta - 1e-4, y)) / 2e-4
        move = np.linalg.solve((A.T * weights * curvature) @ A, (weights * slope(name, eta, y)) @ A)
        theta -= move * (0.3 if step < 10 else 1)
        if np.abs(move).max() < 1e-12:
            break
    return theta[:-1] / spread, theta[-1] - centre @ (theta[:-1] / spread)
