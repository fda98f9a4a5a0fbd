"""Products by groups of rows, as in a mixture of experts. The groups' sizes are data, so one program serves all.

Each group is cut into tiles of one height, and a loop takes a tile at a time. That is at most twice the
arithmetic that is needed, where `lax.ragged_dot` multiplies every row by every group on all but TPUs.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import FLOAT32, convert
from torch_pjrt._lowering.linalg.matmul import product
from torch_pjrt._lowering.linalg.scaled_matmul import BFLOAT16
from torch_pjrt._lowering.sizes import bound, from_bounds, to_bounds
from torch_pjrt._lowering.table import lowers


def _tiles(op: Context, ends: Array, rows: int) -> tuple[int, tuple[Array, Array]]:
    """Return the tiles' height, and each one's group and first row. Spare tiles start past the last group's end."""
    sizes = jnp.diff(ends, prepend=0)
    op.require((sizes >= 0) & (ends <= rows), RuntimeError, "offs must rise from 0 to at most the rows, got {}", ends)
    most = bound(rows)
    height = max(1, most // len(ends))
    counts, places = -(-sizes // height), jnp.arange(min(most, most // height + len(ends)))
    groups = jnp.minimum((places[:, None] >= counts.cumsum()).sum(1), len(ends) - 1)
    starts = (ends - sizes)[groups] + (places - (counts.cumsum() - counts)[groups]) * height
    return height, (groups, jnp.minimum(starts, rows))


def _padded(x: Array, rows: int) -> Array:
    return jnp.pad(to_bounds(x), ((0, rows), (0, 0)))


def _by_rows(op: Context, a: Array, b: Array, ends: Array) -> Array:
    """Return each group of rows times its own matrix. Rows of no group give zeros."""
    height, tiles = _tiles(op, ends, a.shape[0])
    padded, matrices = _padded(a, height), to_bounds(b)

    def write(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
        group, start = tile  # the next group overwrites what lies past this one's end
        part = product(op, lax.dynamic_slice_in_dim(padded, start, height), matrices[group])
        return lax.dynamic_update_slice_in_dim(total, part, start, 0), None

    total = lax.scan(write, jnp.zeros((len(padded), matrices.shape[2]), np.float32), tiles)[0]
    total = total[: len(padded) - height]
    return from_bounds(jnp.where(jnp.arange(len(total))[:, None] < ends[-1], total, 0), (a.shape[0], b.shape[2]))


def _by_contraction(op: Context, a: Array, b: Array, ends: Array) -> Array:
    """Return one product for each group of the contracted dimension."""
    rows = jax.core.min_dim(a.shape[1], b.shape[0])
    height, tiles = _tiles(op, ends, rows)
    padded = _padded(a.T, height), _padded(b, height)

    def add(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
        group, start = tile
        is_inside = (start + jnp.arange(height) < ends[group])[:, None]
        left, right = (jnp.where(is_inside, lax.dynamic_slice_in_dim(x, start, height), 0) for x in padded)
        return lax.dynamic_update_index_in_dim(total, total[group] + product(op, left.T, right), group, 0), None

    return from_bounds(lax.scan(add, jnp.zeros(list(map(bound, op.shape)), np.float32), tiles)[0], op.shape)


def _grouped(op: Context, a: Array, b: Array, ends: Array | None) -> Array:
    if ends is None:
        return product(op, a, b)
    if 0 in op.shape or ends.size == 0:
        return jnp.zeros(op.shape, np.float32)
    if a.ndim == b.ndim:
        return _by_contraction(op, a, b, ends)
    return _by_rows(op, a, b, ends) if a.ndim == 2 else _by_rows(op, b.T, a.mT, ends).T


@lowers("_grouped_mm")
def grouped_mm(op: Context, a: Array, b: Array, ends: Array | None, *_: Any) -> Array:
    return convert(_grouped(op, a, b, ends), op.dtype)


@lowers("_scaled_grouped_mm", needs_real_data=True)
def scaled_grouped_mm(
    op: Context, a: Array, b: Array, for_a: Array, for_b: Array, ends: Array | None, *_: Any
) -> Array:
    if for_a.dtype != FLOAT32:
        raise Unsupported("its scales are for blocks")
    total = _grouped(op, convert(a, BFLOAT16), convert(b, BFLOAT16), ends)
    if total.size == 0:
        return convert(total, op.dtype)
    if ends is None or a.ndim == b.ndim:
        return convert(total * for_a.reshape(len(total), -1, 1) * for_b.reshape(len(total), 1, -1), op.dtype)
    groups = jnp.searchsorted(ends, jnp.arange(total.shape[a.ndim - 2]), side="right", method="compare_all")
    if a.ndim == 2:
        return convert(total * for_a[:, None] * for_b.at[groups].get(mode="clip"), op.dtype)
    return convert(total * for_a.at[groups].get(mode="clip").T * for_b, op.dtype)
