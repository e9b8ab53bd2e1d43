"""Bootstrap resamples, as weights. Each is a function of its seed and its number, and the same on any device."""

import jax
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, namespace
from jaxgd._core.devices import upload
from jaxgd._core.jit import jit

# SplitMix64 (Steele, Lea and Flood, 2014). Its i-th output is a hash of seed + i * _GAMMA, so any can be had at once.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_SHIFTS = (np.uint64(30), np.uint64(27), np.uint64(31))
_FRACTION_BITS = 53  # of a float64


@pytree
class Resampling:
    """A way to draw units with replacement: rows, clusters, or the identical rows that weights count."""

    weights: Array
    unit_of_row: Array
    key: Array | np.uint64
    n_units: int = static()
    draws_copies: bool = static()

    @classmethod
    def of(cls, weights: np.ndarray, clusters: np.ndarray | None, counts: bool, seed: int) -> "Resampling":
        unit_of_row = np.cumsum(weights > 0) - 1 if clusters is None else clusters
        (key,) = np.random.SeedSequence(seed).generate_state(1, np.uint64)
        return cls(weights, unit_of_row, key, int(unit_of_row.max()) + 1, bool(counts) and clusters is None)

    def on(self, device: jax.Device) -> "Resampling":
        """Return it ready to draw on this device."""
        return self if self.draws_copies else upload(self, device)

    def draw(self, number: int) -> np.ndarray:
        """Return the weights of one resample, on the host."""
        if not self.draws_copies:
            return np.asarray(self.draw_many(np.array([number]))[0])
        total = self.weights.sum()  # there may be too many copies to draw one by one
        random = np.random.default_rng([int(self.key), number])
        return random.multinomial(round(float(total)), self.weights / total).astype(float)

    def draw_many(self, numbers: np.ndarray) -> Array:
        """Return the weights of these resamples, as rows."""
        if self.draws_copies:
            return np.array(list(map(self.draw, numbers.tolist())))
        if not isinstance(self.weights, jax.Array):
            return _draw_units(self, numbers)
        with jax.default_device(self.weights.device):
            return _draw_units_compiled(self, numbers)


def _draw_units(resampling: Resampling, numbers: Array) -> Array:
    xp = namespace(resampling.weights)
    n_units = resampling.n_units
    counter = (numbers[:, None] * n_units + xp.arange(1, n_units + 1)).astype(np.uint64)
    drawn = (uniform(resampling.key, counter) * n_units).astype(int)
    drawn += xp.arange(len(numbers))[:, None] * n_units  # so that one count serves all the resamples
    times_drawn = xp.bincount(drawn.ravel(), **{"minlength" if xp is np else "length": drawn.size})
    return resampling.weights * times_drawn.reshape(drawn.shape).take(resampling.unit_of_row, axis=1, mode="clip")


_draw_units_compiled = jit(_draw_units)


def uniform(key: Array | np.uint64, counter: Array) -> Array:
    """Return the outputs of SplitMix64 that `counter` numbers, from 1, as fractions in [0, 1)."""
    bits = counter * _GAMMA + key
    for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS, strict=False):
        bits ^= bits >> shift
        bits *= multiplier
    bits ^= bits >> _SHIFTS[-1]
    return (bits >> np.uint64(64 - _FRACTION_BITS)).astype(np.int64) * 2.0**-_FRACTION_BITS
