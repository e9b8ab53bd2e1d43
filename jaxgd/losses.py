"""Losses: each is a function of one row, `loss(eta, y)`. Autodiff supplies every derivative."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxgd import targets
from jaxgd._core import densities
from jaxgd._core.backend import Array, PyTree, namespace
from jaxgd._core.errors import InputError
from jaxgd._core.fitted_function import FittedFunction
from jaxgd._core.jax_internals import inside_transformation, is_traced
from jaxgd._core.jit import double_precision
from jaxgd._core.tracing import trace

_LEAST_ALPHA = 1e-18  # added to the negative binomial's, to keep its derivatives finite at the Poisson limit
_LEADING_FACTORS = 10  # of a rising factorial. After so many, five terms of Stirling's series are exact
_GAMMA_POWER = 2  # the Tweedie power of the gamma distribution
# Such as "quantile(0.9)".
_NAME_AND_NUMBER = r"\s*(\w+)\s*\(\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*\)\s*"


@dataclass(frozen=True)
class Positive:
    """The starting value of a fitted parameter that must stay above zero."""

    start: ArrayLike


def positive(start: ArrayLike) -> Positive:
    """Mark an entry of `extra` as positive: `extra={"sigma": jaxgd.positive(1.0)}`."""
    return Positive(start)


class Likelihood(NamedTuple):
    """The claim that a loss is a negative log-likelihood, which makes its standard errors classical by default."""

    constant: Callable[[Array], Array] | None = None  # of y: what a row's loss lacks of it. None if that is not known
    dispersed: bool = False  # it is one only up to a scale, which is estimated from the residuals
    # A `jax.tree_util.Partial` of (eta, y, precision), for where `constant` is None or gives NaN. See `densities`.
    log_density: Callable[[Array, Array, Array], Array] | None = None
    shows_dispersion: bool = False  # the scale is 1 in theory but seldom in real data, so a summary shows its estimate


@dataclass(frozen=True, eq=False)
class Loss:
    """A function of one row, with optional facts about it. `fit` also takes the bare function.

    Attributes:
        function: `function(eta, y, **extra)`, returning a scalar.
        mean: maps one row's `eta` to what `predict` returns. Without it, `predict` returns `eta`.
        outputs: the length of `eta`, when it is a vector; or a name for each entry, so that each can have a formula.
        extra: fitted parameters and their starting values, as for `fit(extra=...)`.
        target: checks `y` and turns it into numbers (see `jaxgd.targets`).
        pure: the function is a `jax.tree_util.Partial` that reads nothing but its arguments,
            so it need not be traced on every call to see whether it has changed.
        smooth: it has no kink, though its code has branches. That saves time that would go on smoothing.
        convex: it is convex in `eta`. With `smooth`, that spares a small fit a look at the loss's shape.
        likelihood: see `Likelihood`.
        alias: its name, if that is not its function's.
    """

    function: Callable[..., Array]
    mean: Callable[[Array], Array] | None = None
    outputs: int | Sequence[str] | None = None
    extra: Mapping[str, ArrayLike | Positive] = field(default_factory=dict)
    target: targets.Encoder = targets.numbers
    pure: bool = False
    smooth: bool = False
    convex: bool = False
    likelihood: Likelihood | None = None
    alias: str | None = None

    def __post_init__(self) -> None:
        if self.outputs is None or (isinstance(self.outputs, int | np.integer) and self.outputs > 0):
            return
        names = self.output_names
        if not (names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)):
            raise InputError(
                f"outputs must be a whole number above 0, or a tuple of distinct names, not {self.outputs!r}"
            )

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of its outputs; none if they have no names."""
        return tuple(self.outputs) if isinstance(self.outputs, tuple | list) else ()

    @property
    def n_outputs(self) -> int | None:
        """The length of `eta`; None if that is a scalar, or is for the data to say."""
        return len(self.outputs) if isinstance(self.outputs, Sequence) else self.outputs

    @property
    def name(self) -> str:
        """The name that `resolve` reads, for a built-in loss; else the function's own."""
        if self.alias is not None:
            return self.alias
        function = getattr(self.function, "func", self.function)
        name = str(getattr(function, "__name__", "loss"))
        if not self.is_built_in:
            return name
        constants = self.function.args  # type: ignore[attr-defined]  # a built-in one is a `Partial`
        return name.removeprefix("_") + "".join(f"({constant!r})" for constant in constants)

    @property
    def is_built_in(self) -> bool:
        """Whether its function is one of this module's."""
        function = getattr(self.function, "func", None)
        return self.pure and getattr(function, "__module__", None) == __name__

    @property
    def classifies(self) -> bool:
        """Whether `y` holds classes."""
        return self.target in (targets.two_classes, targets.many_classes)

    @property
    def has_log_link(self) -> bool:
        """Whether it is a built-in loss whose eta is the logarithm of the mean."""
        return self.is_built_in and self.mean is _exp

    def with_mean(self, mean: Callable[[Array], Array] | None) -> "Loss":
        """Return the same loss with another `mean`."""
        return self if mean is self.mean else replace(self, mean=mean)

    def __call__(self, eta: Array, y: PyTree, **extra: Array) -> Array:
        return self.function(eta, y, **extra)


def _built_in(
    function: Callable[..., Array],
    *constants: float,
    mean: Callable[[Array], Array] | None = None,
    extra: Mapping[str, Positive] | None = None,
    target: targets.Encoder = targets.numbers,
    smooth: bool = True,
    convex: bool = True,
    likelihood: Likelihood | None = None,
) -> Loss:
    """Return the loss `function(*constants, eta, y)`. The constants are data, so a new value compiles nothing."""
    bound = Partial(function, *(each if is_traced(each) else float(each) for each in constants))
    return Loss(
        bound, mean, extra=extra or {}, target=target, pure=True, smooth=smooth, convex=convex, likelihood=likelihood
    )


def _squared(eta: Array, y: Array) -> Array:
    """Return (eta - y)^2 / 2, summed over the outputs."""
    return jnp.sum((eta - y) ** 2) / 2


def _logistic(eta: Array, y: Array) -> Array:
    """Return log(1 + e^eta) - y eta, arranged so that neither tail cancels, in the value or its derivatives."""
    upper = eta >= 0
    return jnp.log1p(jnp.exp(jnp.where(upper, -eta, eta))) + jnp.where(upper, 1 - y, -y) * eta


def _probit(eta: Array, y: Array) -> Array:
    """Return -y log Phi(eta) - (1 - y) log Phi(-eta), where Phi is the standard normal distribution function."""
    # Phi is costly, so it is taken once: for the rarer outcome, which gives the other's with no loss of digits.
    upper = eta >= 0
    log_rare = special.log_ndtr(jnp.where(upper, -eta, eta))
    rare_share = jnp.where(upper, 1 - y, y)
    return -rare_share * log_rare - (1 - rare_share) * jnp.log1p(-jnp.exp(log_rare))


def _hinge(eta: Array, y: Array) -> Array:
    """Return max(0, 1 - s eta), where the sign s is +1 for y = 1 and -1 for y = 0."""
    return y * jnp.maximum(0, 1 - eta) + (1 - y) * jnp.maximum(0, 1 + eta)


def _multinomial(eta: Array, y: Array) -> Array:
    """Return log(sum(e^eta)) - eta[y], the softmax cross-entropy. Subtracting max(eta) prevents overflow."""
    shifted = eta - jax.lax.stop_gradient(eta.max())
    return jnp.log(jnp.exp(shifted).sum()) - jnp.where(jnp.arange(len(eta)) == y, shifted, 0).sum()


def _poisson(eta: Array, y: Array) -> Array:
    """Return mu - y log(mu) for the mean mu = e^eta."""
    return jnp.exp(eta) - y * eta


def _gamma(eta: Array, y: Array) -> Array:
    """Return y / mu + log(mu) for the mean mu = e^eta."""
    return y * jnp.exp(-eta) + eta


def _tweedie(power: Array, eta: Array, y: Array) -> Array:
    """Return mu^(2 - power) / (2 - power) - y mu^(1 - power) / (1 - power) for the mean mu = e^eta."""
    return jnp.exp((2 - power) * eta) / (2 - power) - y * jnp.exp((1 - power) * eta) / (1 - power)


def _negative_binomial(eta: Array, y: Array, alpha: Array) -> Array:
    """Return the negative log-likelihood of NB2, less log(y!), with mean mu = e^eta and variance mu + alpha mu^2.

    It is (y + 1 / alpha) log(1 + alpha mu) - y log(mu) - log((1)(1 + alpha)...(1 + (y - 1) alpha)).
    """
    alpha += _LEAST_ALPHA
    log_overdispersion = jnp.log1p(alpha * jnp.exp(eta))
    return (y + 1 / alpha) * log_overdispersion - y * eta - _log_rising_factorial(alpha, y)


def _log_rising_factorial(alpha: Array, y: Array) -> Array:
    """Return log((1)(1 + alpha)...(1 + (y - 1) alpha)) = y log(alpha) + gammaln(1 / alpha + y) - gammaln(1 / alpha).

    That difference cancels to noise when alpha nears the Poisson limit. So the recurrence of the gamma
    function shifts both arguments up by `_LEADING_FACTORS`, to z + y and z. Stirling's series holds
    there, and its large terms cancel on paper.
    """
    alpha_z = 1 + _LEADING_FACTORS * alpha
    recurrence = jnp.asarray(1.0)
    for k in range(_LEADING_FACTORS):
        recurrence *= (1 + k * alpha) / (1 + (k + y) * alpha)
    y_over_z = y * alpha / alpha_z
    stirling = (alpha_z / alpha + y - 0.5) * jnp.log1p(y_over_z) + y * (jnp.log1p(_LEADING_FACTORS * alpha) - 1)
    leading = jnp.log(recurrence) + stirling
    return leading + _stirling_remainder(alpha / (alpha_z + y * alpha)) - _stirling_remainder(alpha / alpha_z)


def _stirling_remainder(t: Array) -> Array:
    """Return gammaln(z) - (z - 1/2) log(z) + z - log(2 pi) / 2 at z = 1 / t, by five terms of Stirling's series."""
    u = t * t
    return t * (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u / 1188))))


def _huber(delta: Array, eta: Array, y: Array) -> Array:
    """Return r^2 / 2 for r = eta - y within `delta`, and delta (|r| - delta / 2) beyond; summed over the outputs."""
    error = eta - y
    return jnp.sum(jnp.where(jnp.abs(error) <= delta, error**2 / 2, delta * (jnp.abs(error) - delta / 2)))


def _quantile(tau: Array, eta: Array, y: Array) -> Array:
    """Return max(tau r, (tau - 1) r) for r = y - eta, summed over the outputs."""
    return jnp.sum(jnp.maximum(tau * (y - eta), (tau - 1) * (y - eta)))


def _absolute(eta: Array, y: Array) -> Array:
    """Return |eta - y|, summed over the outputs."""
    return jnp.sum(jnp.abs(eta - y))


def _exp(eta: Array) -> Array:
    return namespace(eta).exp(eta)


def _sigmoid(eta: Array) -> Array:
    return 1 / (1 + np.exp(-eta)) if namespace(eta) is np else jax.nn.sigmoid(eta)


def _softmax(eta: Array) -> Array:
    if namespace(eta) is not np:
        return jax.nn.softmax(eta)
    shares = np.exp(eta - eta.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _ndtr(eta: Array) -> Array:
    if namespace(eta) is not np:
        return special.ndtr(eta)
    from scipy.special import ndtr

    return ndtr(eta)


# Each takes many rows at once in NumPy, so predicting compiles nothing; and a saved model can name it.
MEANS = {"exp": _exp, "sigmoid": _sigmoid, "softmax": _softmax, "ndtr": _ndtr}


def mean_name(mean: Callable[[Array], Array], shape: tuple[int, ...]) -> str | None:
    """Return the name in `MEANS` of the mean with the same code, for an eta of this shape; or None."""
    for name, known in MEANS.items():
        if known is mean:
            return name
    with double_precision():
        return _listed_programs(shape).get(trace("the loss's mean", mean, np.zeros(shape)).program)


def fixed_mean(mean: Callable[[Array], Array] | None, shape: tuple[int, ...]) -> Callable[[Array], Array] | None:
    """Return the mean as it is now, for an eta of this shape, whatever becomes of the values that it reads."""
    if mean is None or mean in MEANS.values() or inside_transformation():
        return mean
    eta = np.zeros(shape)
    try:
        if name := mean_name(mean, shape):
            return MEANS[name]
        with double_precision():
            return FittedFunction("the loss's mean", mean, (eta,), trace("the loss's mean", mean, eta))
    except Exception:  # the fit does not need it, and `predict` will raise the same error
        return mean


@cache
def _listed_programs(shape: tuple[int, ...]) -> dict[Hashable, str]:
    """Return the names in `MEANS` by their traced programs."""
    names = [name for name in MEANS if shape or name != "softmax"]  # which needs a vector
    return {trace(name, MEANS[name], np.zeros(shape)).program: name for name in names}


def _no_constant(y: Array) -> Array:
    return 0 * y


def _if_binary(y: Array) -> Array:
    """Return the constant 0 for an outcome, and NaN for a proportion, whose constant depends on its weight."""
    return jnp.where((y == 0) | (y == 1), 0, jnp.nan)


def _log_factorial(y: Array) -> Array:
    return special.gammaln(y + 1)


def _binary(function: Callable[[Array, Array], Array], mean: Callable[[Array], Array]) -> Loss:
    likelihood = Likelihood(_if_binary, log_density=Partial(densities.binomial, Partial(function)))
    return _built_in(function, mean=mean, target=targets.two_classes, likelihood=likelihood)


def _dispersed(log_density: Callable[..., Array], *constants: float) -> Likelihood:
    return Likelihood(dispersed=True, log_density=Partial(log_density, *map(float, constants)))


squared = _built_in(_squared, likelihood=Likelihood(dispersed=True))
absolute = _built_in(_absolute, smooth=False)
logistic = _binary(_logistic, _sigmoid)
probit = _binary(_probit, _ndtr)
hinge = _built_in(_hinge, smooth=False, target=targets.two_classes)
multinomial = _built_in(_multinomial, mean=_softmax, target=targets.many_classes, likelihood=Likelihood(_no_constant))
poisson = _built_in(
    _poisson, mean=_exp, target=targets.non_negative, likelihood=Likelihood(_log_factorial, shows_dispersion=True)
)
gamma = _built_in(_gamma, mean=_exp, target=targets.positive, likelihood=_dispersed(densities.gamma))
negative_binomial = _built_in(
    _negative_binomial,
    mean=_exp,
    extra={"alpha": positive(1.0)},
    target=targets.non_negative,
    likelihood=Likelihood(_log_factorial),
)


def huber(delta: float) -> Loss:
    """Return Huber's loss: squared within `delta` of the target, and linear beyond. `delta` is in the units of y."""
    if not is_traced(delta) and not 0 < delta < float("inf"):
        raise InputError(f"huber needs delta > 0, not {delta}")
    return _built_in(_huber, delta, smooth=False)


def quantile(tau: float) -> Loss:
    """Return the pinball loss, whose minimum has a share `tau` of the targets below the fit."""
    if not is_traced(tau) and not 0 < tau < 1:
        raise InputError(f"quantile needs 0 < tau < 1, not {tau}")
    return _built_in(_quantile, tau, smooth=False)


def tweedie(power: float) -> Loss:
    """Return the Tweedie loss, with a log link and a variance proportional to mean**power.

    Power 1 is quasi-Poisson and 2 is gamma. Below 2, y may be 0.
    """
    if not 1 <= power < float("inf"):
        raise InputError(f"tweedie needs power >= 1, not {power}")
    if power == 1:  # Poisson's estimates, with a dispersion, and so with no likelihood
        return replace(poisson, likelihood=Likelihood(dispersed=True), alias="tweedie(1.0)")
    if power == _GAMMA_POWER:
        return gamma
    if power < _GAMMA_POWER:
        likelihood = _dispersed(densities.compound_poisson, power)
        return _built_in(_tweedie, power, mean=_exp, target=targets.non_negative, likelihood=likelihood)
    likelihood = _dispersed(densities.tilted_stable, power)
    return _built_in(_tweedie, power, mean=_exp, target=targets.positive, convex=False, likelihood=likelihood)


NAMED = {
    "squared": squared,
    "absolute": absolute,
    "logistic": logistic,
    "probit": probit,
    "hinge": hinge,
    "multinomial": multinomial,
    "poisson": poisson,
    "gamma": gamma,
    "negative_binomial": negative_binomial,
}
FACTORIES = {"huber": huber, "quantile": quantile, "tweedie": tweedie}


def resolve(loss: str | Callable[..., Array]) -> Loss:
    """Return the `Loss` that a function stands for, or a name such as "poisson" or "quantile(0.9)"."""
    if isinstance(loss, Loss):
        return loss
    for name, factory in FACTORIES.items():
        if loss is factory or (isinstance(loss, str) and loss == name):
            raise InputError(f'the {name} loss needs its constant: "{name}(NUMBER)", or jaxgd.losses.{name}(...)')
    return Loss(loss) if callable(loss) else _by_name(loss)


def _by_name(loss: object) -> Loss:
    if isinstance(loss, str) and loss in NAMED:
        return NAMED[loss]
    if call := re.fullmatch(_NAME_AND_NUMBER, str(loss)):
        name, number = call.groups()
        if name in FACTORIES:
            return FACTORIES[name](float(number))
    choices = ", ".join([*NAMED, *(f"{name}(NUMBER)" for name in FACTORIES)])
    raise InputError(f"unknown loss {loss!r}; give a function of (eta, y) or one of: {choices}")
