"""Losses: each is a function of one row, `loss(eta, y)`. Autodiff supplies every derivative."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jax.tree_util import Partial

from jaxgd import targets
from jaxgd._core import densities
from jaxgd._core.backend import Array, namespace
from jaxgd._core.errors import InputError
from jaxgd._core.fitted_function import FittedFunction
from jaxgd._core.jax_internals import inside_transformation, is_traced
from jaxgd._core.jit import double_precision
from jaxgd._core.tracing import trace


@dataclass(frozen=True)
class Positive:
    """The starting value of a fitted parameter that must stay above zero."""

    start: Any


def positive(start: Any) -> Positive:
    """Mark an entry of `extra` as positive: `extra={"sigma": jaxgd.positive(1.0)}`."""
    return Positive(start)


class Likelihood(NamedTuple):
    """Says that a loss is a negative log-likelihood, so that its standard errors are classical by default."""

    constant: Callable[[Any], Array] | None = None  # of y: what a row's loss lacks of it. None if that is not known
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
        outputs: the length of `eta`, when it is a vector.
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
    outputs: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    target: targets.Encoder = targets.numbers
    pure: bool = False
    smooth: bool = False
    convex: bool = False
    likelihood: Likelihood | None = None
    alias: str | None = None

    @property
    def name(self) -> str:
        """As `resolve` reads it, for a built-in loss; else the function's own."""
        if self.alias is not None:
            return self.alias
        function = getattr(self.function, "func", self.function)
        name = str(getattr(function, "__name__", "loss"))
        if not self.is_built_in:
            return name
        return name[1:] + "".join(f"({constant!r})" for constant in self.function.args)  # type: ignore

    @property
    def is_built_in(self) -> bool:
        return self.pure and getattr(getattr(self.function, "func", None), "__module__", None) == __name__

    @property
    def classifies(self) -> bool:
        return self.target in (targets.two_classes, targets.many_classes)

    def with_mean(self, mean: Callable[[Array], Array] | None) -> "Loss":
        return self if mean is self.mean else replace(self, mean=mean)

    def __call__(self, eta: Array, y: Any, **extra: Array) -> Array:
        return self.function(eta, y, **extra)


def _built_in(
    function: Callable[..., Array], *constants: float, smooth: bool = True, convex: bool = True, **facts: Any
) -> Loss:
    return Loss(
        Partial(function, *(each if is_traced(each) else float(each) for each in constants)),
        pure=True,
        convex=convex,
        smooth=smooth,
        **facts,
    )


def _squared(eta: Array, y: Array) -> Array:
    return jnp.sum((eta - y) ** 2) / 2


def _logistic(eta: Array, y: Array) -> Array:
    # log(1 + e^eta) - y eta, arranged so that neither tail cancels, in the value or its derivatives.
    upper = eta >= 0
    return jnp.log1p(jnp.exp(jnp.where(upper, -eta, eta))) + jnp.where(upper, 1 - y, -y) * eta


def _probit(eta: Array, y: Array) -> Array:
    # The rarer outcome's probability is the dear one, and gives the other's with no loss of digits.
    upper = eta >= 0
    rare, share = special.log_ndtr(jnp.where(upper, -eta, eta)), jnp.where(upper, 1 - y, y)
    return -share * rare - (1 - share) * jnp.log1p(-jnp.exp(rare))


def _hinge(eta: Array, y: Array) -> Array:
    return y * jnp.maximum(0, 1 - eta) + (1 - y) * jnp.maximum(0, 1 + eta)


def _multinomial(eta: Array, y: Array) -> Array:
    shifted = eta - jax.lax.stop_gradient(eta.max())
    return jnp.log(jnp.exp(shifted).sum()) - jnp.where(jnp.arange(len(eta)) == y, shifted, 0).sum()


def _poisson(eta: Array, y: Array) -> Array:
    return jnp.exp(eta) - y * eta


def _gamma(eta: Array, y: Array) -> Array:
    return y * jnp.exp(-eta) + eta


def _tweedie(power: Array, eta: Array, y: Array) -> Array:
    return jnp.exp((2 - power) * eta) / (2 - power) - y * jnp.exp((1 - power) * eta) / (1 - power)


def _negative_binomial(eta: Array, y: Array, alpha: Array) -> Array:
    alpha += 1e-18  # keeps the derivatives finite at the Poisson limit
    growth = jnp.log1p(alpha * jnp.exp(eta))
    return (y + 1 / alpha) * growth - y * eta - _log_rising_factorial(alpha, y)


def _log_rising_factorial(alpha: Array, y: Array) -> Array:
    """log of (1)(1 + alpha)...(1 + (y - 1) alpha), for real y.

    As a difference of gammaln it cancels to noise when alpha nears the Poisson limit. So take
    the first factors one by one, and the rest by Stirling's series, which is exact from there.
    """
    lead = 10
    after = 1 + lead * alpha
    ratios = jnp.asarray(1.0)
    for k in range(lead):
        ratios *= (1 + k * alpha) / (1 + (k + y) * alpha)
    share = y * alpha / after
    stirling = (after / alpha + y - 0.5) * jnp.log1p(share) + y * (jnp.log1p(lead * alpha) - 1)

    def series(t: Array) -> Array:
        u = t * t
        return t * (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u / 1188))))

    return jnp.log(ratios) + stirling + series(alpha / (after + y * alpha)) - series(alpha / after)


def _huber(delta: Array, eta: Array, y: Array) -> Array:
    error = eta - y
    return jnp.sum(jnp.where(jnp.abs(error) <= delta, error**2 / 2, delta * (jnp.abs(error) - delta / 2)))


def _quantile(tau: Array, eta: Array, y: Array) -> Array:
    return jnp.sum(jnp.maximum(tau * (y - eta), (tau - 1) * (y - eta)))


def _absolute(eta: Array, y: Array) -> Array:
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
    """That of the listed mean with the same code, for an eta of this shape."""
    for name in (name for name, known in MEANS.items() if known is mean):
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
def _listed_programs(shape: tuple[int, ...]) -> dict[Any, str]:
    return {
        trace(name, mean, np.zeros(shape)).program: name for name, mean in MEANS.items() if shape or name != "softmax"
    }


def _no_constant(y: Array) -> Array:
    return 0 * y


def _if_binary(y: Array) -> Array:
    return jnp.where((y == 0) | (y == 1), 0, jnp.nan)


def _log_factorial(y: Array) -> Array:
    return special.gammaln(y + 1)


def _binary(function: Callable[[Array, Array], Array], mean: Callable[[Array], Array]) -> Loss:
    likelihood = Likelihood(_if_binary, log_density=Partial(densities.binomial, Partial(function)))
    return _built_in(function, mean=mean, target=targets.two_classes, likelihood=likelihood)


def _dispersed(log_density: Callable[..., Array], *constants: float) -> Likelihood:
    return Likelihood(dispersed=True, log_density=Partial(log_density, *map(float, constants)))


_COUNTS: dict[str, Any] = {"mean": _exp, "target": targets.non_negative}

squared = _built_in(_squared, likelihood=Likelihood(dispersed=True))
absolute = _built_in(_absolute, smooth=False)
logistic = _binary(_logistic, _sigmoid)
probit = _binary(_probit, _ndtr)
hinge = _built_in(_hinge, smooth=False, target=targets.two_classes)
multinomial = _built_in(_multinomial, mean=_softmax, target=targets.many_classes, likelihood=Likelihood(_no_constant))
poisson = _built_in(_poisson, likelihood=Likelihood(_log_factorial, shows_dispersion=True), **_COUNTS)
gamma = _built_in(_gamma, mean=_exp, target=targets.positive, likelihood=_dispersed(densities.gamma))
negative_binomial = _built_in(
    _negative_binomial, extra={"alpha": positive(1.0)}, likelihood=Likelihood(_log_factorial), **_COUNTS
)


def huber(delta: float) -> Loss:
    """Squared within `delta` of the target, linear beyond. `delta` is in the units of y."""
    if not is_traced(delta) and not 0 < delta < float("inf"):
        raise InputError(f"huber needs delta > 0, not {delta}")
    return _built_in(_huber, delta, smooth=False)


def quantile(tau: float) -> Loss:
    """The pinball loss, whose minimum has a share `tau` of the targets below the fit."""
    if not is_traced(tau) and not 0 < tau < 1:
        raise InputError(f"quantile needs 0 < tau < 1, not {tau}")
    return _built_in(_quantile, tau, smooth=False)


def tweedie(power: float) -> Loss:
    """Log link, variance mean**power. Power 1 is quasi-Poisson and 2 is gamma; between, y may be 0."""
    if not 1 <= power < float("inf"):
        raise InputError(f"tweedie needs power >= 1, not {power}")
    if power == 1:  # Poisson's estimates, with a dispersion, and so with no likelihood
        return replace(poisson, likelihood=Likelihood(dispersed=True), alias="tweedie(1.0)")
    if power == 2:
        return gamma
    target = targets.non_negative if power < 2 else targets.positive
    likelihood = _dispersed(densities.compound_poisson if power < 2 else densities.tilted_stable, power)
    return _built_in(_tweedie, power, convex=power < 2, mean=_exp, target=target, likelihood=likelihood)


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
    """The `Loss` that a function stands for, or a name such as "poisson" or "quantile(0.9)"."""
    if isinstance(loss, Loss):
        return loss
    for name, factory in FACTORIES.items():
        if loss is factory or (isinstance(loss, str) and loss == name):
            raise InputError(f'the {name} loss needs its constant: "{name}(NUMBER)", or jaxgd.losses.{name}(...)')
    if callable(loss):
        return Loss(loss)
    if isinstance(loss, str) and loss in NAMED:
        return NAMED[loss]
    called = re.fullmatch(r"\s*(\w+)\s*\(\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*\)\s*", str(loss))
    if called and called[1] in FACTORIES:
        return FACTORIES[called[1]](float(called[2]))
    choices = ", ".join([*NAMED, *(f"{name}(NUMBER)" for name in FACTORIES)])
    raise InputError(f"unknown loss {loss!r}; give a function of (eta, y) or one of: {choices}")
