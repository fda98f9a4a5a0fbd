"""The LDL factorization with Bunch-Kaufman pivoting, stored as LAPACK's sytrf and hetrf store it. XLA has none.

Each step eliminates a block of one or two columns. Both kinds go through one 2x2 formula: a block
of one column is padded with the identity.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.linalg.matrices import adjoint, times, zero_results
from torch_pjrt._lowering.table import lowers

_GROWTH_BOUND = (1 + math.sqrt(17)) / 8


def _mirror(x: Array, hermitian: bool) -> Array:
    return adjoint(x) if hermitian else x.mT


def _from_lower(x: Array, hermitian: bool) -> Array:
    middle = jnp.diag(x).real.astype(x.dtype) if hermitian else jnp.diag(x)
    return jnp.tril(x, -1) + jnp.diag(middle) + _mirror(jnp.tril(x, -1), hermitian)


def _swap(size: int, first: Array, second: Array) -> Array:
    places = jnp.arange(size)
    return jnp.where(places == first, second, jnp.where(places == second, first, places))


def _block(x: Array, start: Array, width: Array) -> tuple[Array, Array, Array]:
    """A block's rows (a padded one is out of range), the block itself, and the columns below it."""
    rows = jnp.where(jnp.arange(2) < width, start + jnp.arange(2), len(x))
    columns = x.at[:, rows].get(mode="fill", fill_value=0)
    block = columns.at[rows].get(mode="fill", fill_value=0).at[1, 1].add((width == 1).astype(x.dtype))
    return rows, block, jnp.where(jnp.arange(len(x))[:, None] >= start + width, columns, 0)


def _inverse(block: Array) -> Array:
    (a, b), (c, d) = block / (scale := jnp.where(block[1, 0] == 0, 1, block[1, 0]))
    return jnp.array([[d, -b], [-c, a]]) / ((a * d - b * c) * scale)


def _choose_pivot(x: Array, start: Array) -> tuple[Array, Array, Array]:
    """Return the row to swap in, the block's width, and whether the column is all zeros."""
    places, sizes = jnp.arange(len(x)), abs(x.real) + abs(x.imag)
    column = jnp.where(places > start, sizes[:, start], 0)
    rival, in_column, own = column.argmax(), column.max(), sizes[start, start]
    in_row = jnp.where((places >= start) & (places != rival), sizes[rival], 0).max()
    stays = ~(own < _GROWTH_BOUND * in_column) | (own >= _GROWTH_BOUND * in_column * (in_column / in_row))
    is_single = stays | (sizes[rival, rival] >= _GROWTH_BOUND * in_row)
    return jnp.where(stays, start, rival), jnp.where(is_single, 1, 2), ~(jnp.maximum(own, in_column) > 0)


def _factor(x: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    size = len(x)

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        start, x, pivots, info = state
        pivot, width, is_singular = _choose_pivot(x, start)
        swapped = _swap(size, start + width - 1, pivot)
        x = jnp.where(jnp.arange(size) >= start, x[swapped][:, swapped], x)
        rows, block, below = _block(x, start, width)
        multipliers = jnp.where(is_singular, 0, times(below, _inverse(block)))
        x = x - times(multipliers, _mirror(below, hermitian))
        stored = x.at[:, rows].set(multipliers, mode="drop")
        x = jnp.where(jnp.arange(size)[:, None] >= start + width, stored, x)
        pivots = pivots.at[rows].set(jnp.where(width == 1, pivot + 1, -pivot - 1), mode="drop")
        return start + width, x, pivots, jnp.where(is_singular & (info == 0), start + 1, info)

    state: tuple[Array, ...] = (jnp.int64(0), _from_lower(x, hermitian), jnp.zeros(size, np.int64), jnp.int64(0))
    _, x, pivots, info = lax.while_loop(lambda state: state[0] < size, eliminate, state)
    return jnp.tril(x), pivots.astype(np.int32), info.astype(np.int32)


def _solve(factors: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    size, factors = len(factors), _from_lower(factors, hermitian)

    def forward(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, b = state
        width = jnp.where(pivots[start] > 0, 1, 2)
        rows, block, below = _block(factors, start, width)
        b = b[_swap(size, start + width - 1, abs(pivots[start]) - 1)]
        known = b.at[rows].get(mode="fill", fill_value=0)
        return start + width, (b - times(below, known)).at[rows].set(times(_inverse(block), known), mode="drop")

    def backward(state: tuple[Array, Array]) -> tuple[Array, Array]:
        end, b = state
        width = jnp.where(pivots[end - 1] > 0, 1, 2)
        rows, _, below = _block(factors, end - width, width)
        b = b.at[rows].add(-times(_mirror(below, hermitian), b), mode="drop")
        return end - width, b[_swap(size, end - 1, abs(pivots[end - 1]) - 1)]

    halfway = lax.while_loop(lambda state: state[0] < size, forward, (jnp.int64(0), b))
    return lax.while_loop(lambda state: state[0] > 0, backward, halfway)[1]


@lowers("linalg_ldl_factor_ex")
def ldl_factor(op: Context, x: Array, hermitian: bool, _check_errors: bool) -> list[Array]:
    factor = jnp.vectorize(functools.partial(_factor, hermitian=hermitian), signature="(n,n)->(n,n),(n),()")
    return list(factor(x)) if x.size else zero_results(op)


@lowers("linalg_ldl_solve", needs_real_data=True)
def ldl_solve(op: Context, factors: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    if 0 in op.shape:
        return jnp.zeros(op.shape, op.dtype)
    size = factors.shape[-1]
    message = f"pivots must be between 1 and {size} in magnitude, but one is {{}}"
    op.require((pivots != 0) & (abs(pivots) <= size), RuntimeError, message, pivots)
    solve = jnp.vectorize(functools.partial(_solve, hermitian=hermitian), signature="(n,n),(n),(n,k)->(n,k)")
    return solve(factors, pivots.astype(np.int64), b)
