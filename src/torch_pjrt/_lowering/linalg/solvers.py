"""Linear systems, inverses, least squares and the matrix exponential."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.linalg.factorizations import lu_with_order, singular_triplets
from torch_pjrt._lowering.linalg.matrices import (
    adjoint,
    batched_like,
    diagonal,
    first_zero,
    row_order,
    times,
    zero_results,
)
from torch_pjrt._lowering.table import lowers


def _substitute(
    triangle: Array, b: Array, *, lower: bool, unit: bool = False, adjoined: bool = False, left: bool = True
) -> Array:
    if b.size == 0:
        return b
    options = {"transpose_a": adjoined, "conjugate_a": adjoined, "unit_diagonal": unit}
    return lax.linalg.triangular_solve(batched_like(triangle, b.shape), b, left_side=left, lower=lower, **options)


@lowers("linalg_solve_triangular")
def solve_triangular(op: Context, a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    a, b = convert(a, op.dtype), convert(b, op.dtype)
    return _substitute(a, batched_like(b, op.shape), lower=not upper, unit=unit, left=left)


@lowers("triangular_solve")
def triangular_solve(op: Context, b: Array, a: Array, upper: bool, transpose: bool, unit: bool) -> list[Array]:
    solution = solve_triangular(op, a.mT if transpose else a, b, upper != transpose, True, unit)
    return [solution, batched_like(a, op.shape)]


@lowers("_cholesky_solve_helper")
def cholesky_solve(op: Context, b: Array, factor: Array, upper: bool) -> Array:
    halfway = _substitute(factor, b, lower=not upper, adjoined=upper)
    return _substitute(factor, halfway, lower=not upper, adjoined=not upper)


def _identity_like(x: Array) -> Array:
    return batched_like(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


@lowers("cholesky_inverse")
def cholesky_inverse(op: Context, factor: Array, upper: bool) -> Array:
    info = first_zero(diagonal(factor))
    op.require(info == 0, torch.linalg.LinAlgError, "the diagonal element {} is zero, so the matrix is singular", info)
    inverse = _substitute(adjoint(factor) if upper else factor, _identity_like(factor), lower=True)
    return times(adjoint(inverse), inverse)


def _solve_factored(packed: Array, order: Array, b: Array, left: bool = True, adjoined: bool = False) -> Array:
    if not left:
        return adjoint(_solve_factored(packed, order, adjoint(b), True, not adjoined))

    def reordered(x: Array, rows: Array) -> Array:
        return jnp.take_along_axis(x, batched_like(rows[..., None], x.shape), -2, mode="promise_in_bounds")

    lower = functools.partial(_substitute, packed, lower=True, unit=True, adjoined=adjoined)
    upper = functools.partial(_substitute, packed, lower=False, adjoined=adjoined)
    return reordered(lower(upper(b)), jnp.argsort(order)) if adjoined else upper(lower(reordered(b, order)))


@lowers("linalg_lu_solve")
def lu_solve(op: Context, packed: Array, pivots: Array, b: Array, left: bool, adjoined: bool) -> Array:
    if 0 in op.shape:
        return jnp.zeros(op.shape, op.dtype)
    return _solve_factored(packed, row_order(op, pivots, packed.shape[-1]), batched_like(b, op.shape), left, adjoined)


def holds_vectors(a: Any, b: Any) -> bool:
    """torch's rule for whether a right-hand side is a batch of vectors, rather than of matrices."""
    return b.ndim == 1 or tuple(b.shape) == tuple(a.shape[:-1])


@functools.cache
def _torch_solves_by_transpose() -> bool:
    upper = torch.ones(2, 2, dtype=torch.float32, device="cpu").triu()
    return bool(torch.ops.aten._linalg_solve_ex(upper, upper)[1][1, 0])


@lowers("_linalg_solve_ex")
def solve(op: Context, a: Array, b: Array, left: bool, _check_errors: bool) -> list[Array]:
    if _torch_solves_by_transpose():
        raise Unsupported("this torch's gradient expects the factors of the transpose")
    if a.size == 0:
        return zero_results(op)
    packed, pivots, order = lu_with_order(a)
    b = jnp.broadcast_to(b, op.shape)[..., None] if holds_vectors(a, b) else batched_like(b, op.shape)
    solution = _solve_factored(packed, order, b, left) if b.size else b
    return [solution.reshape(op.shape), packed, pivots, first_zero(diagonal(packed))]


@lowers("linalg_inv_ex")
def inverse(op: Context, x: Array, _check_errors: bool) -> list[Array]:
    if x.size == 0:
        return zero_results(op)
    packed, _pivots, order = lu_with_order(x)
    return [_solve_factored(packed, order, _identity_like(x)), first_zero(diagonal(packed))]


def least_squares_by_qr(op: Context, a: Array, b: Array) -> list[Array]:
    """Solve for matrices of full rank."""
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = lax.linalg.qr(a if is_tall else adjoint(a), full_matrices=False)
    message = "the least squares solution could not be computed because the input matrix does not have full rank"
    op.require(diagonal(r) != 0, torch.linalg.LinAlgError, message)
    if is_tall:
        return [_substitute(r, times(adjoint(q), b), lower=False)]
    return [times(q, _substitute(r, b, lower=False, adjoined=True))]


def least_squares_by_svd(op: Context, a: Array, b: Array, *, cutoff: float) -> list[Array]:
    """Return the solution of least norm, the rank, and the singular values."""
    left, values, right = singular_triplets(op, a)
    counts = values > cutoff * values[..., :1]
    scaled = jnp.where(counts, 1 / values, 0)[..., None] * times(adjoint(left), b)
    return [times(adjoint(right), scaled), counts.sum(-1), values]


@lowers("linalg_matrix_exp")
def matrix_exp(op: Context, x: Array) -> Array:
    """Sum a Taylor series for the matrix scaled to a norm below 1, and square it back up."""
    x = widen(x)
    if x.shape[-1] == 1 or x.size == 0:
        return convert(jnp.exp(x), op.dtype)
    norm = abs(x).sum(-2, keepdims=True).max(-1, keepdims=True)
    squarings = jnp.where(jnp.isfinite(norm), jnp.maximum(jnp.frexp(norm)[1], 0), 0)
    small, terms = x * jnp.ldexp(jnp.ones_like(norm), -squarings), 18 if norm.dtype == np.float64 else 11

    def add_term(done: Array, tail: Array) -> Array:
        return _identity_like(x) + times(small, tail) / (terms - done).astype(norm.dtype)

    def square(done: Array, power: Array) -> Array:
        return jnp.where(done < squarings, times(power, power), power)

    series = lax.fori_loop(np.int32(0), np.int32(terms), add_term, _identity_like(x))
    return convert(lax.fori_loop(np.int32(0), squarings.max(), square, series), op.dtype)
