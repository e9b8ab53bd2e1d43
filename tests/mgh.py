"""Test functions of Moré, Garbow and Hillstrom (1981), written from their formulas.

Each entry is (residuals, standard start, the known minima of the sum of squares).
"""

import jax.numpy as jnp
import numpy as np


def _helical(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return jnp.array([10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]])


def _bard(x):
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = np.arange(1, 16)
    return y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


def _gaussian(x):
    half = np.array([9, 44, 175, 540, 1295, 2420, 3521]) / 1e4
    return x[0] * jnp.exp(-x[1] * ((8 - np.arange(1, 16)) / 2 - x[2]) ** 2 / 2) - np.r_[half, 0.3989, half[::-1]]


def _gulf(x):
    t = np.arange(1, 100) / 100
    return jnp.exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def _box(x):
    t = np.arange(1, 11) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def _powell(x):
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.concatenate([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def _wood(x):
    a, b, c, d = x
    return jnp.array([10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def _brown_dennis(x):
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def _biggs(x):
    t = np.arange(1, 14) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y


def _watson(x):
    powers = np.vander(np.arange(1, 30) / 29, len(x), increasing=True)
    fits = powers[:, :-1] @ (np.arange(1, len(x)) * x[1:]) - (powers @ x) ** 2 - 1
    return jnp.append(fits, jnp.array([x[0], x[1] - x[0] ** 2 - 1]))


def _variably_dimensioned(x):
    total = jnp.arange(1, len(x) + 1) @ (x - 1)
    return jnp.append(x - 1, jnp.array([total, total**2]))


def _broyden(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


TEN = np.arange(1, 11)
PROBLEMS = {
    "Rosenbrock": (lambda x: jnp.array([10 * (x[1] - x[0] ** 2), 1 - x[0]]), [-1.2, 1], [0]),
    "Freudenstein and Roth": (
        lambda x: x[0] + jnp.array([((5 - x[1]) * x[1] - 2) * x[1] - 13, ((x[1] + 1) * x[1] - 14) * x[1] - 29]),
        [0.5, -2],
        [0, 48.9842],
    ),
    "Powell badly scaled": (lambda x: jnp.array([1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001]), [0, 1], [0]),
    "Brown badly scaled": (lambda x: jnp.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]), [1, 1], [0]),
    "Beale": (
        lambda x: np.array([1.5, 2.25, 2.625]) - x[0] * (1 - jnp.array([x[1], x[1] ** 2, x[1] ** 3])),
        [1, 1],
        [0],
    ),
    "Jennrich and Sampson": (lambda x: 2 + 2 * TEN - jnp.exp(TEN * x[0]) - jnp.exp(TEN * x[1]), [0.3, 0.4], [124.362]),
    "helical valley": (_helical, [-1, 0, 0], [0]),
    "Bard": (_bard, [1, 1, 1], [8.21487e-3]),
    "Gaussian": (_gaussian, [0.4, 1, 0], [1.12793e-8]),
    "Gulf": (_gulf, [5, 2.5, 0.15], [0]),
    "Box": (_box, [0, 10, 20], [0]),
    "Powell singular": (_powell, [3, -1, 0, 1], [0]),
    "Wood": (_wood, [-3, -1, -3, -1], [0]),
    "Brown and Dennis": (_brown_dennis, [25, 5, -5, -1], [85822.2]),
    "Biggs": (_biggs, [1, 2, 1, 1, 1, 1], [0, 5.65565e-3]),
    "Watson": (_watson, [0] * 9, [1.39976e-6]),
    "penalty I": (lambda x: jnp.append(1e-5**0.5 * (x - 1), x @ x - 0.25), TEN, [7.08765e-5]),
    "variably dimensioned": (_variably_dimensioned, 1 - TEN / 10, [0]),
    "trigonometric": (
        lambda x: 10 - jnp.cos(x).sum() + TEN * (1 - jnp.cos(x)) - jnp.sin(x),
        [0.1] * 10,
        [0, 2.79506e-5],
    ),
    "Brown almost linear": (lambda x: jnp.append(x[:-1] + x.sum() - 11, x.prod() - 1), [0.5] * 10, [0, 1]),
    "Broyden tridiagonal": (_broyden, [-1] * 10, [0]),
}
