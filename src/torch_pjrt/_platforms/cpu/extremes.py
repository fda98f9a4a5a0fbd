"""Functions at subnormal numbers. XLA's own approximations for the CPU know normal numbers only."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SHIFT = 64  # powers of two, or of e, that take any subnormal number into the normal range


def exp(x: Array) -> Array:
    if x.dtype.kind != "f":
        return lax.exp(x)
    is_low = x < math.log(np.finfo(x.dtype).tiny) + 1
    return lax.exp(jnp.where(is_low, x + _SHIFT, x)) * jnp.where(is_low, x.dtype.type(math.exp(-_SHIFT)), 1)


def _normalized(x: Array) -> tuple[Array, Array]:
    is_low = abs(x) < np.finfo(x.dtype).tiny
    return x * jnp.where(is_low, x.dtype.type(2.0**_SHIFT), 1), is_low


def log(x: Array) -> Array:
    if x.dtype.kind != "f":
        return lax.log(x)
    scaled, is_low = _normalized(x)
    return lax.log(scaled) - jnp.where(is_low, x.dtype.type(_SHIFT * math.log(2)), 0)


def rsqrt(x: Array) -> Array:
    if x.dtype.kind != "f":
        return lax.rsqrt(x)
    scaled, is_low = _normalized(x)
    return lax.rsqrt(scaled) * jnp.where(is_low, x.dtype.type(2.0 ** (_SHIFT // 2)), 1)
