"""jaxgd and its peers on a linear-model workload. A peer that is not installed is left out."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from bench.linear import Linear
from bench.sessions import Session
from bench.timing import Contender, installed


def logistic(eta: Any, y: Any) -> Any:
    return jnp.logaddexp(0, eta) - y * eta


def ours(work: Linear) -> Contender:
    loss = jaxgd.losses.quantile(work.tau) if work.loss == "quantile" else work.loss

    def run(_: None) -> tuple:
        model = jaxgd.fit(work.X, work.y, (lambda eta, y: logistic(eta, y)) if work.as_function else loss, l1=work.l1)
        return model.coef, model.intercept

    return Contender("jaxgd", run, [None])


def scikit_learn(work: Linear) -> Iterator[Contender]:
    from sklearn import linear_model

    def contender(name: str, make: Callable[[float], Any], standardised: bool = False, **options: Any) -> Contender:
        X = work.standardised[0] if standardised else work.X

        def run(tol: float) -> tuple:
            model = make(tol).fit(X, work.y)
            answer = np.squeeze(model.coef_.T), np.squeeze(model.intercept_)
            return work.unstandardise(*answer) if standardised else answer

        return Contender(f"scikit-learn {name}{', given standardised columns' * standardised}", run, **options)

    def glm(solver: str) -> Callable[[float], Any]:
        common = {"solver": solver, "max_iter": 1000}
        if work.loss == "poisson":
            return lambda tol: linear_model.PoissonRegressor(alpha=0, tol=tol, **common)
        penalty = {"C": 1 / (work.l1 * len(work.y)), "l1_ratio": 1} if work.l1 else {"C": np.inf}
        return lambda tol: linear_model.LogisticRegression(tol=tol, **penalty, **common)

    if work.loss == "squared":
        yield contender("Ridge(0, cholesky)", lambda _: linear_model.Ridge(0, solver="cholesky"), tolerances=[None])
    elif work.l1:
        yield contender("newton-cd-gram", glm("newton-cd-gram"))
    elif work.loss != "quantile":
        newton, lbfgs = (
            contender("newton-cholesky", glm("newton-cholesky")),
            contender("lbfgs", glm("lbfgs"), bool(work.classes)),
        )
        yield from (lbfgs, newton) if work.classes or work.columns == "unit" else (newton, lbfgs)


def glum(work: Linear) -> Iterator[Contender]:
    from glum import GeneralizedLinearRegressor

    def run(tol: float) -> tuple:
        family = {"squared": "normal", "logistic": "binomial"}.get(work.loss, work.loss)
        model = GeneralizedLinearRegressor(family=family, alpha=work.l1, l1_ratio=1, gradient_tol=tol).fit(
            work.X, work.y
        )
        return model.coef_, model.intercept_

    if work.loss in ("squared", "logistic", "poisson"):
        yield Contender("glum", run)


def statsmodels(work: Linear) -> Iterator[Contender]:
    import statsmodels.api as sm

    def run(tol: float) -> tuple:
        X = np.column_stack([work.X, np.ones(len(work.X))])
        if work.loss == "quantile":
            params = sm.QuantReg(work.y, X).fit(work.tau, p_tol=tol, max_iter=5000).params
        elif work.loss == "squared":
            params = sm.OLS(work.y, X).fit().params
        else:
            model = (sm.Logit if work.loss == "logistic" else sm.Poisson)(work.y, X, check_rank=False)
            params = model.fit(tol=tol, disp=0, skip_hessian=True).params
        return params[:-1], params[-1]

    if not work.l1 and not work.classes:
        yield Contender(f"statsmodels{' QuantReg' * (work.loss == 'quantile')}", run)


def quantreg(work: Linear) -> Iterator[Contender]:
    if work.loss == "quantile":
        session = Session("quantreg", np.column_stack([work.X, np.ones(len(work.X))]), work.y, work.tau)
        for method in ("pfn", "pfnb"):
            yield Contender(f"quantreg {method}", session.runner(f"quantreg_{method}", lambda b: (b[:-1], b[-1])))


def _general(name: str, work: Linear, solve: Callable[..., Any]) -> Iterator[Contender]:
    """A minimiser that takes any function. It is compiled once per tolerance, outside the timing."""
    losses = {
        "logistic": logistic,
        "poisson": lambda e, y: jnp.exp(e) - y * e,
        "squared": lambda e, y: (e - y) ** 2 / 2,
    }
    if work.loss not in losses or work.l1:
        return

    def objective(params: Any, data: tuple) -> Any:
        return losses[work.loss](data[0] @ params[1:] + params[0], data[1]).mean()

    @cache
    def compiled(tol: float) -> Callable[..., Any]:
        return jax.jit(lambda Z, y: solve(objective, jnp.zeros(Z.shape[1] + 1), (Z, y), tol))

    def run(tol: float) -> tuple:
        with jax.enable_x64(True):
            params = np.asarray(compiled(tol)(work.standardised[0], work.y))
        return work.unstandardise(params[1:], params[0])

    yield Contender(f"{name}, given standardised columns", run)


def jaxopt(work: Linear) -> Iterator[Contender]:
    from jaxopt import LBFGS

    yield from _general(
        "jaxopt LBFGS", work, lambda f, x, data, tol: LBFGS(f, tol=tol, maxiter=2000).run(x, data).params
    )


def optimistix(work: Linear) -> Iterator[Contender]:
    import optimistix as optx

    def solve(f: Any, x: Any, data: tuple, tol: float) -> Any:
        return optx.minimise(f, optx.LBFGS(tol, tol), x, data, max_steps=2000, throw=False).value

    yield from _general("optimistix LBFGS", work, solve)


def peers(work: Linear) -> Iterator[Contender]:
    general = (jaxopt, optimistix)
    return installed(general if work.as_function else (quantreg, scikit_learn, glum, statsmodels, *general), work)
