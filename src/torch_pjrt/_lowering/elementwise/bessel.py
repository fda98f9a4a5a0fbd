"""Bessel and Airy functions.

XLA has only I0 and I1. Each of the others is split into elementary factors and a smooth rest, which
is a Chebyshev series. Its coefficients are fitted to SciPy's values while the op is traced.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev
from scipy import special

from torch_pjrt._lowering.elementwise.pointwise import pointwise

_DEGREE = 32
_WAVES_FROM, _DECAY_FROM = 8, 2  # where J and Y, and where K, change to their forms for large arguments
_AIRY_MIDDLE = (-4, 2)


def _fitted(function: Callable[[np.ndarray], np.ndarray], low: float, high: float, x: Array) -> Array:
    """`function` at `x`, which lies between `low` and `high`, by Clenshaw's recurrence."""
    series = Chebyshev.interpolate(function, _DEGREE, (low, high))
    coefficients = series.trim(jnp.finfo(x.dtype).eps / 8 * np.abs(series.coef).max()).coef.tolist()
    x = (2 * x - (low + high)) / (high - low)
    last = before = jnp.zeros_like(x)
    for coefficient in coefficients[:0:-1]:
        last, before = coefficient + 2 * x * last - before, last
    return coefficients[0] + x * last - before


def _near_zero(even_function: Callable[[np.ndarray], np.ndarray], limit: float, x: Array) -> Array:
    return _fitted(lambda square: even_function(np.sqrt(square)), 0, limit**2, x * x)


def _far_out(function: Callable[[np.ndarray], np.ndarray], limit: float, x: Array) -> Array:
    """Extend a function that falls off like 1 / sqrt(x) to large arguments."""
    return _fitted(lambda inverse: function(1 / inverse) / np.sqrt(inverse), 0, 1 / limit, 1 / x) * lax.rsqrt(x)


def _wave(order: float, phase: complex, limit: float, x: Array) -> Array:
    """Return the real part of `phase` times Hankel's function J + iY."""
    real = _far_out(lambda x: (phase * special.hankel1e(order, x)).real, limit, x)
    imaginary = _far_out(lambda x: (phase * special.hankel1e(order, x)).imag, limit, x)
    return real * lax.cos(x) - imaginary * lax.sin(x)


def _small_j(order: int, x: Array) -> Array:
    return x**order * _near_zero(lambda x: special.jv(order, x) / x**order, _WAVES_FROM, x)


def _j(order: int, x: Array) -> Array:
    large = lax.sign(x) ** order * _wave(order, 1, _WAVES_FROM, abs(x))
    return jnp.where(abs(x) <= _WAVES_FROM, _small_j(order, x), large)


def _y(order: int, x: Array) -> Array:
    def smooth_rest(x: np.ndarray) -> np.ndarray:
        return (special.yv(order, x) - 2 / math.pi * (np.log(x) * special.jv(order, x) - order / x)) / x**order

    singular = 2 / math.pi * (lax.log(x) * _small_j(order, x) - (1 / x if order else 0))
    small = jnp.where(x == 0, -np.inf, singular + x**order * _near_zero(smooth_rest, _WAVES_FROM, x))
    return jnp.where(x <= _WAVES_FROM, small, _wave(order, -1j, _WAVES_FROM, x))


def _i(order: int, x: Array) -> Array:
    return (lax.bessel_i1e(x) if order else lax.bessel_i0e(x)) * lax.exp(abs(x))


def _k(order: int, is_scaled: bool, x: Array) -> Array:
    sign = 1 if order else -1

    def smooth_rest(x: np.ndarray) -> np.ndarray:
        return (special.kv(order, x) - sign * np.log(x) * special.iv(order, x)) * x**order

    small = sign * lax.log(x) * _i(order, x) + _near_zero(smooth_rest, _DECAY_FROM, x) / x**order
    large = _far_out(functools.partial(special.kve, order), _DECAY_FROM, x)
    small, large = (small * lax.exp(x), large) if is_scaled else (small, large * lax.exp(-x))
    return jnp.where(x == 0, np.inf, jnp.where(x <= _DECAY_FROM, small, large))


def _airy(x: Array) -> Array:
    """Away from zero it is a Bessel function of order 1/3."""
    low, high = _AIRY_MIDDLE
    phase, factor = 2 / 3 * abs(x) * lax.sqrt(abs(x)), lax.sqrt(abs(x) / 3)
    left = _wave(1 / 3, np.exp(1j * math.pi / 6), 2 / 3 * (-low) ** 1.5, phase)
    right = _far_out(functools.partial(special.kve, 1 / 3), 2 / 3 * high**1.5, phase) * lax.exp(-phase) / math.pi
    middle = _fitted(lambda x: special.airy(x)[0], low, high, x)
    return jnp.where(x < low, factor * left, jnp.where(x > high, factor * right, middle))


for _order in (0, 1):
    pointwise(f"special_bessel_j{_order}", functools.partial(_j, _order))
    pointwise(f"special_bessel_y{_order}", functools.partial(_y, _order))
    pointwise(f"special_modified_bessel_k{_order}", functools.partial(_k, _order, False))
    pointwise(f"special_scaled_modified_bessel_k{_order}", functools.partial(_k, _order, True))
pointwise("i0 special_modified_bessel_i0", functools.partial(_i, 0))
pointwise("special_i1 special_modified_bessel_i1", functools.partial(_i, 1))
pointwise("special_i0e", lax.bessel_i0e)
pointwise("special_i1e", lax.bessel_i1e)
pointwise("special_airy_ai", _airy)
pointwise("special_spherical_bessel_j0", lambda x: jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, lax.sin(x) / x)))
