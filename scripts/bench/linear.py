"""Linear-model workloads: the data, the objective in NumPy, and its optimum by SciPy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, special

import jaxgd


@dataclass
class Linear:
    """An answer is (coef, intercept)."""

    loss: str
    shape: tuple[int, int]
    columns: str = "correlated"
    order: str = "C"
    dtype: str = "float64"
    as_function: bool = False
    l1_share: float = 0.0
    classes: int = 0
    tau: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        random, (rows, width) = np.random.default_rng(self.seed), self.shape
        X = random.standard_normal((width, rows))
        if self.columns != "unit":
            for j in range(1, width):  # neighbours have a correlation of 0.7
                X[j] = 0.7 * X[j - 1] + 0.51**0.5 * X[j]
        eta = X.T @ random.normal(0, 1.5 / width**0.5, (width, self.classes) if self.classes else width)
        if self.columns != "unit":
            X *= 10 ** random.uniform(-1, 2, (width, 1))
        self.X = np.array(X.T, self.dtype, order=self.order)
        self.y = {
            "squared": lambda: eta + random.standard_normal(rows),
            "logistic": lambda: (random.logistic(size=rows) < eta).astype(float),
            "poisson": lambda: random.poisson(np.exp(eta / 3)).astype(float),
            "multinomial": lambda: (eta + random.gumbel(size=eta.shape)).argmax(1),
            "quantile": lambda: eta + random.standard_t(5, rows),
        }[self.loss]()
        self.l1 = self.l1_share and self.l1_share * np.abs((self.y - self.y.mean()) @ self.X).max() / rows

    @cached_property
    def standardised(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        mean, deviation = self.X.mean(0, dtype=float), self.X.std(0, dtype=float)
        return (self.X - mean) / deviation, mean, deviation

    def unstandardise(self, coef: np.ndarray, intercept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, mean, deviation = self.standardised
        coef = (np.asarray(coef, float).T / deviation).T
        return coef, np.asarray(intercept, float) - mean @ coef

    def value_and_slope(self, eta: np.ndarray) -> tuple[float, np.ndarray]:
        y = self.y
        if self.loss == "squared":
            value, slope = (eta - y) ** 2 / 2, eta - y
        elif self.loss == "logistic":
            value, slope = np.logaddexp(0, eta) - y * eta, special.expit(eta) - y
        elif self.loss == "poisson":
            value, slope = np.exp(eta) - y * eta, np.exp(eta) - y
        elif self.loss == "quantile":
            slope = (eta > y) - self.tau
            value = slope * (eta - y)
        else:
            value = special.logsumexp(eta, axis=1) - eta[np.arange(len(y)), y]
            slope = special.softmax(eta, axis=1) - np.eye(self.classes)[y]
        return value.mean(), slope / len(y)

    def objective(self, answer: tuple[np.ndarray, np.ndarray]) -> float:
        coef, intercept = (np.asarray(part, float) for part in answer)
        return self.value_and_slope(self.X @ coef + intercept)[0] + self.l1 * np.abs(coef).sum()

    def _optimum(self, width: int) -> float:
        """The least objective with the first `width` columns."""
        Z, deviation = self.standardised[0][:, :width], self.standardised[2][:width]
        if self.loss == "quantile":
            return self._quantile_bound(width)
        # With L1, coef is a difference of non-negative halves; without, the columns are whitened.
        if self.l1:
            basis, cost = (np.hstack([np.eye(width), -np.eye(width)]), np.r_[0, np.tile(self.l1 / deviation, 2)])
        else:
            basis, cost = np.linalg.inv(np.linalg.cholesky(Z.T @ Z / len(Z))).T, np.zeros(width + 1)
        outputs = (self.classes,) if self.classes else ()
        cost = np.repeat(cost, self.classes or 1)

        def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            params = flat.reshape(-1, *outputs)
            value, slope = self.value_and_slope(Z @ (basis @ params[1:]) + params[0])
            return value + cost @ flat, np.r_[np.ravel(slope.sum(0)), (basis.T @ (Z.T @ slope)).ravel()] + cost

        bounds = [(0 if each else None, None) for each in cost]
        options = {"ftol": 0, "gtol": 1e-10, "maxcor": 40}
        start = np.zeros(len(cost))
        return optimize.minimize(
            value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        ).fun

    def _quantile_bound(self, width: int) -> float:
        """A linear program on the rows near a guess, with those above and those below each averaged.

        Averaging can only lower the optimum, so a poor guess can only overstate an excess.
        """
        A = np.column_stack([self.standardised[0][:, :width], np.ones(len(self.y)), self.y])
        guess = jaxgd.fit(A[:, :-1], self.y, jaxgd.losses.quantile(self.tau), intercept=False).coef
        residual = self.y - A[:, :-1] @ guess
        near = np.abs(residual) <= np.sort(np.abs(residual))[min(2000, len(A) // 2)]
        A = np.vstack([A[near], *(A[~near & (side * residual > 0)].sum(0) for side in (1, -1))])
        dual = optimize.linprog(-A[:, -1], A_eq=A[:, :-1].T, b_eq=np.zeros(width + 1), bounds=(self.tau - 1, self.tau))
        return -dual.fun / len(self.y)

    @cached_property
    def range(self) -> tuple[float, float]:
        return self._optimum(self.shape[1]), self._optimum(0)

    def excess(self, answer: tuple[np.ndarray, np.ndarray]) -> float:
        best, null = self.range
        return float((self.objective(answer) - best) / (null - best))
