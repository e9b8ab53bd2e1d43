"""`check_gradient`: autodiff against an independent answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.errors import InputError
from jaxgd._core.jit import double_precision, jit
from jaxgd._objectives.function import Flat


@dataclass(frozen=True)
class GradientReport:
    ok: bool
    max_error: float  # relative, for the worst parameter
    worst: str  # that parameter
    autodiff: Any
    reference: Any

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "WRONG"
        return f"gradient {verdict}: largest relative error {self.max_error:.1e}, at {self.worst}"


def check_gradient(fun: Callable[..., Any], params: Any, *, args: tuple = (), reference: Any = None) -> GradientReport:
    """Compare `jax.grad(fun)` at `params` with `reference`, or else with finite differences.

    `reference` is a hand-derived gradient: its value, or a function of `(params, *args)`.

    >>> import jaxgd
    >>> jaxgd.check_gradient(lambda x: x**3, 2.0, reference=lambda x: 3 * x**2).ok
    True
    >>> jaxgd.check_gradient(lambda x: x**3, 2.0, reference=lambda x: 2 * x**2).ok
    False
    """
    with double_precision():
        function, flat = Flat.of("fun", fun, params, args)
        function.require_scalar()
        packing = function.packing
        autodiff = np.asarray(_gradient(function, flat))
        if reference is None:
            expected, allowance = _differences(function, flat)
            tolerance = 1e-6
        else:
            given = reference(packing.unpack(flat.copy()), *args) if callable(reference) else reference
            leaves = [np.ravel(real_array("reference", leaf)) for leaf in packing.structure.flatten_up_to(given)]
            expected, tolerance = np.concatenate(leaves, dtype=np.float64), 1e-9
            if expected.shape != flat.shape:
                raise InputError(f"reference has {expected.size} numbers for {flat.size} parameters")
            # At a minimum both gradients are the rounding left when large terms cancel.
            allowance = 1e-13 * np.nan_to_num(np.asarray(_term_size(function, flat)), posinf=0)
    with np.errstate(invalid="ignore"):
        size = np.maximum(np.maximum(np.abs(autodiff), np.abs(expected)), allowance / tolerance)
        errors = np.where(autodiff == expected, 0, np.abs(autodiff - expected) / size)
    errors = np.where(np.isfinite(autodiff) & np.isfinite(errors), errors, np.inf)
    worst = int(errors.argmax())
    report = float(errors[worst]), packing.name(worst), packing.unpack(autodiff), packing.unpack(expected)
    return GradientReport(report[0] <= tolerance, *report)


@jit
def _gradient(function: Flat, flat: jax.Array) -> jax.Array:
    return jax.grad(lambda flat: function(flat).sum())(flat)


@jit
def _term_size(function: Flat, flat: jax.Array) -> jax.Array:
    nearby = _gradient(function, flat * (1 + 1e-3 * np.cos(np.arange(len(flat)))))
    return 1e3 * abs(nearby - _gradient(function, flat))


@jit
def _values(function: Flat, flat: jax.Array, index: int, moves: jax.Array) -> jax.Array:
    return jax.lax.map(lambda move: function(flat.at[index].add(move)).sum(), moves)


def _differences(function: Flat, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Central differences and their error. No one step suits all scales, so take the steadiest of many."""
    slopes, errors = np.empty_like(flat), np.empty_like(flat)
    for index, value in enumerate(flat):
        steps = 2.0 ** np.round(np.log2(abs(value) or 1)) * 4.0 ** np.arange(6, -22, -1)
        ahead, prefetch = np.asarray(_values(function, flat, index, np.r_[steps, -steps])).reshape(2, -1)
        with np.errstate(invalid="ignore", over="ignore"):
            central = (ahead - prefetch) / (2 * steps)
            refined = (16 * central[1:] - central[:-1]) / 15
            rounding = 1e-15 * (np.abs(ahead) + np.abs(prefetch))[2:] / steps[2:]
            error = np.nan_to_num(np.abs(np.diff(refined)) + rounding, nan=np.inf, posinf=np.inf)
            # Steps so long that they miss the local shape can agree with each other, but not with short ones.
            agrees = (
                np.abs(refined[1:, None] - refined[1:]) <= 10 * (error[:, None] + error) + 1e-4 * np.abs(refined[1:])
            ) | ~np.isfinite(error)
        trusted = np.array([agrees[k, k : k + 12].all() for k in range(len(error))])
        best = np.where(trusted, error, np.inf).argmin()
        slopes[index], errors[index] = refined[1 + best], 10 * error[best]
    return slopes, errors
