"""Functions that XLA gets wrong at the ends of their range: at subnormal numbers, or where they level off."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._runtime import client

_SHIFT = 64  # powers of two, or of e, that take any subnormal number into the normal range
_LEAST_FLAT_TANH = 5  # from here on, 1 - 2 exp(-2x) is exact in float32


def _needs_shift(x: Array) -> bool:
    """XLA's own approximations for the CPU know normal numbers only."""
    return client.platform() == "cpu" and x.dtype.kind == "f"


def exp(x: Array) -> Array:
    if not _needs_shift(x):
        return lax.exp(x)
    is_low = x < math.log(np.finfo(x.dtype).tiny) + 1
    return lax.exp(jnp.where(is_low, x + _SHIFT, x)) * jnp.where(is_low, x.dtype.type(math.exp(-_SHIFT)), 1)


def _normalized(x: Array) -> tuple[Array, Array]:
    is_low = abs(x) < np.finfo(x.dtype).tiny
    return x * jnp.where(is_low, x.dtype.type(2.0**_SHIFT), 1), is_low


def log(x: Array) -> Array:
    if not _needs_shift(x):
        return lax.log(x)
    scaled, is_low = _normalized(x)
    return lax.log(scaled) - jnp.where(is_low, x.dtype.type(_SHIFT * math.log(2)), 0)


def rsqrt(x: Array) -> Array:
    if not _needs_shift(x):
        return lax.rsqrt(x)
    scaled, is_low = _normalized(x)
    return lax.rsqrt(scaled) * jnp.where(is_low, x.dtype.type(2.0 ** (_SHIFT // 2)), 1)


def tanh(x: Array) -> Array:
    """XLA's is 1 from 7.9 on, where float32 still has four steps to go."""
    if x.dtype != np.float32:
        return lax.tanh(x)
    return jnp.where(abs(x) >= _LEAST_FLAT_TANH, lax.sign(x) * (1 - 2 * lax.exp(-2 * abs(x))), lax.tanh(x))


def erfc(x: Array) -> Array:
    """XLA's ends at the least normal number. Beyond that, four terms of the asymptotic series serve."""
    if x.dtype.kind != "f":
        return lax.erfc(x)
    step = 0.5 / (x * x)
    tail = exp(-x * x) * ((1 - step * (1 - 3 * step * (1 - 5 * step))) / (x * math.sqrt(math.pi)))
    return jnp.where(x > math.sqrt(-math.log(np.finfo(x.dtype).tiny) - 2), tail, lax.erfc(x))
