"""Keeps a compiler from rewriting across two of torch's ops, on every platform and under any options.

XLA's simplifier turns `a / b / c` into `a / (b * c)`, `log(exp(x))` into `x` and `(x + 1e9) - 1e9` into `x`. LLVM
merges a product into the sum that reads it, so that `x * s - max(x * s)` is not 0 at the maximum. All such rules look
at the op that made an operand, and none looks through a choice. Unlike a barrier, a choice is fused like any op.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def sealed(x: Array) -> Array:
    """Return the same values, rounded once, from an op that no rule knows."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return lax.select(lax.ne(x, x), lax.full_like(x, np.nan), x)
