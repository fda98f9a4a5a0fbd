"""The device's share of the ops that count values. The host supplies a size, or trims the results to one."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.table import lowers


def _row_order(rows: Array) -> Array:
    """Lexicographic: one stable sort for each column, from the last."""
    if rows.shape[1] == 1:
        return jnp.argsort(rows[:, 0], stable=True).astype(np.int64)

    def refine(order: Array, column: Array) -> tuple[Array, None]:
        return order[jnp.argsort(column[order], stable=True)], None

    return lax.scan(refine, jnp.arange(len(rows)), rows.T, reverse=True)[0]


def unique(op: Context, x: Array, *, sort: bool) -> list[Array]:
    """Return how many slices along the first axis differ, those (padded), which each one is, and their counts."""
    rows = x.reshape(len(x), -1)
    order = _row_order(rows) if sort else jnp.arange(len(x))
    ordered = rows[order]
    groups = jnp.cumulative_sum((ordered[1:] != ordered[:-1]).any(1), dtype=np.int64, include_initial=True)
    blank = jnp.zeros_like(groups)
    firsts = jnp.full_like(groups, len(x) - 1).at[groups].min(order)
    return [groups[-1] + 1, x[firsts], blank.at[order].set(groups), blank.at[groups].add(1)]


@lowers("repeat_interleave.Tensor", needs_real_data=True)
def repeat_interleave(op: Context, repeats: Array, size: int | None) -> Array:
    """Return each position, as many times as `repeats` says."""
    if size is None:
        raise Unsupported("its output_size is not given")
    ends, total = jnp.cumsum(repeats, dtype=np.int64), repeats.sum(dtype=np.int64)
    op.require(repeats >= 0, RuntimeError, "repeats can not be negative, but one is {}", repeats)
    op.require(total == size, RuntimeError, f"output_size is {size}, but the repeats sum to {{}}", total)
    return jnp.cumsum(jnp.zeros(size, repeats.dtype).at[ends].add(1, mode="drop"), dtype=repeats.dtype)
