"""Keeps a NaN or an infinity inside its own sequence, where sequences are packed end to end.

A hidden key has a weight of 0, but 0 * NaN is NaN. So products get finite operands, and the rest is added after.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def infinite_sums(value: Array, windows: Array, heads: int) -> Array:
    """Return, for each query, the sum of what is not finite among the values in its window of keys."""

    def is_in_window(is_present: Array) -> Array:
        counts = lax.pad(
            lax.cumsum(is_present.astype(np.int32), 2), np.int32(0), [(0, 0, 0)] * 2 + [(1, 0, 0), (0, 0, 0)]
        )
        first, end = (jnp.take(counts, edge, 2, mode="clip") for edge in windows)
        return first < end

    rises, falls = is_in_window(~(value < np.inf)), is_in_window(~(value > -np.inf))
    sums = jnp.where(rises & falls, np.nan, jnp.where(rises, np.inf, jnp.where(falls, -np.inf, 0))).astype(value.dtype)
    group = jnp.asarray(heads // value.shape[1], np.int32)
    return sums if heads == value.shape[1] else jnp.take(sums, lax.iota(np.int32, heads) // group, 1, mode="clip")
