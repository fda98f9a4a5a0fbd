"""Special functions: the gamma and error function families, and the logarithmic ones."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.elementwise import extremes
from torch_pjrt._lowering.elementwise.pointwise import pointwise
from torch_pjrt._lowering.numbers import Number, by_value
from torch_pjrt._lowering.table import lowers


def log_add_exp(a: Array, b: Array) -> Array:
    if a.dtype.kind != "c":
        return jnp.logaddexp(a, b)
    is_less = a.real < b.real
    low, high = jnp.where(is_less, a, b), jnp.where(is_less, b, a)
    both_infinite = jnp.where(low.real < 0, low, lax.log(lax.exp(low) + lax.exp(high)))
    return jnp.where(
        jnp.isinf(low.real) & (low.real == high.real), both_infinite, high + lax.log1p(lax.exp(low - high))
    )


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a series whose terms cancel, so that float32 would lose most of its digits."""
    return lambda *xs: function(*jnp.broadcast_arrays(*(x.astype(np.float64) for x in xs))).astype(xs[0].dtype)


def _times_logarithm(logarithm: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, y: jnp.where((x == 0) & ~jnp.isnan(y), 0, x * logarithm(y))


def _logit(x: Array, eps: Array | None) -> Array:
    if eps is not None:
        x = jnp.where(eps < 0, x, jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x)))
    return extremes.log(x / (1 - x))


def _logit_backward(grad: Array, x: Array, eps: Array | None) -> Array:
    unclamped = jnp.where((x < 0) | (x > 1), np.nan, grad / (x * (1 - x)))
    return unclamped if eps is None else jnp.where((eps >= 0) & ((x < eps) | (x > 1 - eps)), 0, unclamped)


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(np.inf, -x), jnp.where(x == np.inf, x, lax.digamma(x)))


@_in_float64
def _zeta(power: Array, start: Array) -> Array:
    """Hurwitz's. XLA's own sums a fixed number of terms, too few from a negative start, so those come first."""
    is_pole = (start <= 0) & (start == jnp.floor(start))
    is_complex = (start <= 0) & (power != jnp.floor(power))

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, base = state
        return jnp.where(base < 0, total + base**-power, total), jnp.where(base < 0, base + 1, base)

    first = (jnp.zeros_like(start), jnp.where(is_pole | is_complex, 1, start))
    total, base = lax.while_loop(lambda state: (state[1] < 0).any(), add_term, first)
    total += jnp.where(power >= 40 * (base + 1), base**-power, lax.zeta(power, base))  # only one term counts
    value = jnp.where(is_pole, np.inf, jnp.where(is_complex, np.nan, total))
    return jnp.where(power == 1, np.inf, jnp.where(power < 1, np.nan, value))


def _trigamma(x: Array) -> Array:
    is_reflected = x < 0.5
    base = jnp.where(is_reflected, 1 - x, x)
    value = jnp.where(base == np.inf, 0, lax.zeta(jnp.full_like(x, 2), base))
    return jnp.where(is_reflected, (math.pi / lax.sin(math.pi * x)) ** 2 - value, value)


@lowers("polygamma", constant=["n"])
def polygamma(op: Context, order: Number, x: Array) -> Array:
    x = widen(x, op.dtype)

    def general() -> Array:
        factorial = lax.exp(convert(lax.lgamma(convert(order + 1, np.dtype(np.float64))), x.dtype))
        return jnp.where(order % 2, factorial, -factorial) * _zeta(convert(order + 1, x.dtype), x)

    return convert(by_value(order, {0: lambda: _digamma(x), 1: lambda: _trigamma(x)}, general), op.dtype)


@lowers("mvlgamma", runtime=["p"])
def multivariate_lgamma(op: Context, x: Array, count: Array) -> Array:
    x = widen(x, op.dtype)
    start = jnp.full_like(x, count * (count - 1) * math.log(math.pi) / 4)
    total = lax.fori_loop(0, count, lambda i, total: total + lax.lgamma(x - convert(i, x.dtype) / 2), start)
    return convert(total, op.dtype)


def _incomplete_gamma(function: Callable[[Array, Array], Array], at_zero: int) -> Callable[[Array, Array], Array]:
    @_in_float64
    def with_limits(a: Array, x: Array) -> Array:
        is_undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | (jnp.isinf(a) & jnp.isinf(x))
        is_start, is_end = (x == 0) | jnp.isinf(a), (a == 0) | jnp.isinf(x)
        is_large = a > 1e6  # XLA's series takes about sqrt(a) terms, and by now Wilson and Hilferty's form is as good
        series = function(*(jnp.where(is_undefined | is_start | is_end | is_large, 1, each) for each in (a, x)))
        score = 3 * lax.sqrt(a) * (lax.expm1(lax.log1p((x - a) / a) / 3) + 1 / (9 * a))
        inside = jnp.where(is_large, special.ndtr(-score if at_zero else score), series)
        return jnp.where(is_undefined, np.nan, jnp.where(is_start, at_zero, jnp.where(is_end, 1 - at_zero, inside)))

    return with_limits


@_in_float64
def _dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """Return how a Beta(alpha, total - alpha) sample at a fixed quantile moves with alpha, over 1 - x.

    XLA cannot differentiate the distribution function by alpha, so that is a central difference, of
    the logarithm of whichever tail is the smaller.
    """
    beta, step = total - alpha, 1e-4 * jnp.minimum(alpha, lax.sqrt(alpha))
    is_left = x < (alpha + 1) / (total + 2)
    alphas = jnp.stack([alpha - step, alpha + step])
    a, b = jnp.where(is_left, alphas, beta), jnp.where(is_left, beta, alphas)
    before, after = lax.log(special.betainc(a, b, jnp.where(is_left, x, 1 - x)))
    log_density = (alpha - 1) * lax.log(x) + beta * lax.log1p(-x) - special.betaln(alpha, beta)
    slope = abs(after - before) / (2 * step) * lax.exp((before + after) / 2 - log_density)
    return jnp.where(jnp.isinf(before + after), 0, slope)


def _log_ndtr(x: Array) -> Array:
    scaled = x * math.sqrt(0.5)
    return jnp.where(x < -1, lax.log(special.erfcx(-scaled) / 2) - scaled * scaled, lax.log1p(-lax.erfc(scaled) / 2))


pointwise("logaddexp", log_add_exp)
pointwise("xlogy.Tensor", _times_logarithm(extremes.log))
pointwise("special_xlog1py", _times_logarithm(lax.log1p))
pointwise("logit", _logit, runtime=["eps"])
pointwise("logit_backward", _logit_backward, runtime=["eps"])
pointwise("lgamma", lambda x: jnp.where(abs(x) < np.finfo(x.dtype).tiny, -extremes.log(abs(x)), lax.lgamma(x)))
pointwise("digamma", _digamma)
pointwise("special_zeta", _zeta)
pointwise("igamma", _incomplete_gamma(lax.igamma, at_zero=0))
pointwise("igammac", _incomplete_gamma(lax.igammac, at_zero=1))
pointwise("_dirichlet_grad", _dirichlet_grad)
pointwise("erfinv", lax.erf_inv)
pointwise("special_erfcx", special.erfcx)
pointwise("special_ndtri", special.ndtri)
pointwise("special_log_ndtr", _log_ndtr)
