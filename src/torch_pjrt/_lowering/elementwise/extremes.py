"""Functions that XLA gets wrong at the ends of their range: at subnormal numbers, or where they level off."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import steering
from torch_pjrt._runtime.forms import replaceable

_LEAST_FLAT_TANH = 5  # from here on, 1 - 2 exp(-2x) is exact in float32


exp, log, rsqrt = map(replaceable, (lax.exp, lax.log, lax.rsqrt))


def tanh(x: Array) -> Array:
    """XLA's is 1 from 7.9 on, where float32 still has four steps to go."""
    if x.dtype != np.float32:
        return lax.tanh(x)
    flat = lax.sign(x) * (1 - 2 * lax.exp(-2 * abs(x)))
    return steering.never_repeated(jnp.where(abs(x) >= _LEAST_FLAT_TANH, flat, lax.tanh(x)))


def erfc(x: Array) -> Array:
    """XLA's ends at the least normal number. Beyond that, four terms of the asymptotic series serve."""
    if x.dtype.kind != "f":
        return lax.erfc(x)
    step = 0.5 / (x * x)
    tail = exp(-x * x) * ((1 - step * (1 - 3 * step * (1 - 5 * step))) / (x * math.sqrt(math.pi)))
    return jnp.where(x > math.sqrt(-math.log(np.finfo(x.dtype).tiny) - 2), tail, lax.erfc(x))
