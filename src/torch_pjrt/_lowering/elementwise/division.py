"""Division, at the platform's own speed or rounded as IEEE 754 says."""

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._runtime import client
from torch_pjrt._runtime.forms import replaceable


def divide(a: Array, b: Array) -> Array:
    """Return a quotient that is not then rounded to a whole number. On an accelerator, its last bits may be off.

    Exactness costs a GPU float64, and a TPU the whole broadcast divisor. CUDA too multiplies by a number's reciprocal.
    """
    return exact_divide(a, b) if client.platform().has_fast_exact_division else lax.div(*jnp.broadcast_arrays(a, b))


@replaceable
def exact_divide(a: Array, b: Array) -> Array:
    """XLA would multiply by the reciprocal of a broadcast divisor, and floor(41k / 41) would be off."""
    a, b = jnp.broadcast_arrays(a, b)
    return lax.div(a, lax.optimization_barrier(b))
