"""Cholesky, LU, QR, eigenvalue and singular value decompositions, with LAPACK's pivots and info codes."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.linalg.matrices import adjoint, diagonal, first_zero, row_order, wanted, zero_results
from torch_pjrt._lowering.table import lowers


def _lower_factor(x: Array) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(x, symmetrize_input=False)
    return factor, jnp.isnan(diagonal(factor)).any(-1)


def _first_bad_minor(x: Array, failed: Array) -> Array:
    """XLA only says that a factorization failed. Bisection finds where, and takes no step if none did."""
    size = x.shape[-1]
    minor_of = jnp.maximum(*jnp.indices((size, size), sparse=True))

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        fails = _lower_factor(jnp.where(minor_of < middle[..., None, None], x, jnp.eye(size, dtype=x.dtype)))[1]
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    start = jnp.zeros(failed.shape, np.int32), failed.astype(np.int32) * size
    return lax.while_loop(lambda bounds: jnp.any(bounds[1] - bounds[0] > 1), halve, start)[1]


@lowers("linalg_cholesky_ex")
def cholesky(op: Context, x: Array, upper: bool, _check_errors: bool) -> list[Array]:
    if x.size == 0:
        return zero_results(op)
    x = adjoint(x) if upper else x
    factor, failed = _lower_factor(x)
    return [adjoint(factor) if upper else factor, _first_bad_minor(x, failed)]


def lu_with_order(x: Array) -> tuple[Array, Array, Array]:
    """Return the packed factors, the pivots counted from 1, and the order of the rows."""
    packed, pivots, order = lax.linalg.lu(x)
    return packed, pivots + 1, order


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise RuntimeError("linalg.lu_factor: LU without pivoting is not implemented on the xla device")


@lowers("linalg_lu_factor_ex")
def lu_factor(op: Context, x: Array, pivot: bool, _check_errors: bool) -> list[Array]:
    _require_pivoting(pivot)
    if x.size == 0:
        return zero_results(op)
    packed, pivots, _order = lu_with_order(x)
    return [packed, pivots, first_zero(diagonal(packed))]


def _permutation_matrix(order: Array, dtype: np.dtype) -> Array:
    return (jnp.arange(order.shape[-1])[:, None] == order[..., None, :]).astype(dtype)


def _triangles(packed: Array) -> tuple[Array, Array]:
    rows, rank = packed.shape[-2], min(packed.shape[-2:])
    return jnp.tril(packed[..., :rank], -1) + jnp.eye(rows, rank, dtype=packed.dtype), jnp.triu(packed[..., :rank, :])


@lowers("linalg_lu")
def lu(op: Context, x: Array, pivot: bool) -> list[Array]:
    _require_pivoting(pivot)
    if x.size == 0:
        return wanted(op, jnp.broadcast_to(jnp.eye(x.shape[-2], dtype=x.dtype), op.shape), None, None)
    packed, _pivots, order = lu_with_order(x)
    return [_permutation_matrix(order, x.dtype), *_triangles(packed)]


@lowers("lu_unpack")
def lu_unpack(op: Context, packed: Array, pivots: Array, with_triangles: bool, with_permutation: bool) -> list[Array]:
    permutation = None
    if with_permutation and 0 not in op.shape:
        permutation = _permutation_matrix(row_order(op, pivots, packed.shape[-2]), packed.dtype)
    return wanted(op, permutation, *(_triangles(packed) if with_triangles else (None, None)))


def _factors_of_determinant(op: Context, x: Array) -> tuple[Array, Array, list[Array]]:
    """Return the sign of the row swaps, the diagonal, and what the backward pass solves with."""
    packed, pivots = lu_with_order(x)[:2] if x.size else zero_results(op)[-2:]
    swaps = (pivots != jnp.arange(1, x.shape[-1] + 1)).sum(-1)
    return (1 - 2 * (swaps % 2)).astype(x.dtype), diagonal(packed), [packed, pivots]


@lowers("_linalg_det")
def determinant(op: Context, x: Array) -> list[Array]:
    sign, factors, saved = _factors_of_determinant(op, x)
    return [sign * factors.prod(-1), *saved]


@lowers("_linalg_slogdet")
def log_determinant(op: Context, x: Array) -> list[Array]:
    sign, factors, saved = _factors_of_determinant(op, x)
    return [sign * jnp.sign(factors).prod(-1), jnp.log(abs(factors)).sum(-1), *saved]


def _identity(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jnp.broadcast_to(jnp.eye(shape[-2], shape[-1], dtype=dtype), shape)


@lowers("linalg_qr")
def qr(op: Context, x: Array, mode: str) -> list[Array]:
    q, r = lax.linalg.qr(x, full_matrices=mode == "complete")
    return wanted(op, None if mode == "r" else q, r)


@lowers("geqrf")
def reflectors(op: Context, x: Array) -> list[Array]:
    if x.size == 0:
        return zero_results(op)
    transposed, scales = jnp.linalg.qr(x, mode="raw")
    return [transposed.mT, scales]


@lowers("linalg_householder_product")
def householder_product(op: Context, vectors: Array, scales: Array) -> Array:
    return lax.linalg.householder_product(vectors, scales) if scales.size else _identity(op.shape, op.dtype)


@lowers("ormqr")
def times_reflectors(op: Context, vectors: Array, scales: Array, other: Array, left: bool, transpose: bool) -> Array:
    if scales.size == 0 or other.size == 0:
        return other
    return lax.linalg.ormqr(vectors[..., : scales.shape[-1]], scales, other, left=left, transpose=transpose)


def _finite(op: Context, x: Array, error_type: type[Exception]) -> Array:
    """LAPACK may never return from anything else."""
    is_finite = jnp.isfinite(x)
    op.require(is_finite, error_type, "the input matrix contained non-finite values")
    return jnp.where(is_finite, x, 0)


@lowers("_linalg_eigh")
def eigh(op: Context, x: Array, triangle: str, with_vectors: bool) -> list[Array]:
    if x.size == 0:
        return zero_results(op)
    vectors, values = lax.linalg.eigh(x, lower=triangle.upper() == "L", symmetrize_input=False)
    return wanted(op, values, vectors if with_vectors else None)


@lowers("linalg_eig _linalg_eigvals")
def eig(op: Context, x: Array) -> list[Array]:
    if x.size == 0:
        return zero_results(op)
    x = _finite(op, x, RuntimeError)
    return lax.linalg.eig(x, compute_left_eigenvectors=False, compute_right_eigenvectors=len(op.results) == 2)


lowers("linalg_eigvals.out")(eig)


def singular_triplets(op: Context, x: Array, full_matrices: bool = False) -> tuple[Array, Array, Array]:
    return lax.linalg.svd(_finite(op, x, torch.linalg.LinAlgError), full_matrices=full_matrices, compute_uv=True)


@lowers("_linalg_svd")
def svd(op: Context, x: Array, full_matrices: bool, with_vectors: bool, _driver: str | None) -> list[Array]:
    if x.size == 0:
        left, right = (_identity(*spec) if with_vectors else None for spec in op.results[::2])
        return wanted(op, left, None, right)
    if with_vectors:
        return list(singular_triplets(op, x, full_matrices))
    return wanted(op, None, lax.linalg.svd(_finite(op, x, torch.linalg.LinAlgError), compute_uv=False), None)
