"""Division that rounds as IEEE 754 says."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._runtime import client


def exact_divide(a: Array, b: Array) -> Array:
    """XLA would multiply by the reciprocal of a broadcast divisor, and floor(41k / 41) would be off."""
    if a.dtype == np.float32 and client.platform() == "gpu":
        # There its float32 division is approximate. This rounds correctly, and LLVM does not narrow it again.
        return (a.astype(np.float64) * (1 / b.astype(np.float64))).astype(a.dtype)
    a, b = jnp.broadcast_arrays(a, b)
    return lax.div(a, lax.optimization_barrier(b))
