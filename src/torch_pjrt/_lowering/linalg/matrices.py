"""What the linear algebra families share: batches of matrices, pivots and LAPACK's info codes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context


def adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def times(a: Array, b: Array) -> Array:
    """Multiply within a factorization, which torch's setting for matrix products does not reach."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def batched_like(x: Array, shape: tuple[int, ...]) -> Array:
    """Matrices broadcast to the batch dimensions of `shape`."""
    return jnp.broadcast_to(x, (*shape[:-2], *x.shape[-2:]))


def zero_results(op: Context) -> list[Array]:
    return [jnp.zeros(*spec) for spec in op.results]


def wanted(op: Context, *results: Array | None) -> list[Array]:
    """`results`, with the empty tensor that torch returns in place of each None."""
    return [zeros if result is None else result for result, zeros in zip(results, zero_results(op))]


def first_zero(values: Array) -> Array:
    """Return an info code: the place of the first zero along the last axis, counted from 1, or 0 if there is none."""
    return jnp.argmax(jnp.insert(values == 0, 0, False, axis=-1), -1).astype(np.int32)


def row_order(op: Context, pivots: Array, rows: int) -> Array:
    """Return the permutation that LAPACK's row swaps amount to."""
    valid = (pivots >= 1) & (pivots <= rows)
    op.require(valid, RuntimeError, f"pivots must be between 1 and {rows}, but one is {{}}", pivots)
    return lax.linalg.lu_pivots_to_permutation(jnp.where(valid, pivots - 1, 0).astype(np.int32), rows)
