"""Orders work by a dependence on data. The CPU platform drops optimization barriers before it merges and schedules."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from torch_pjrt._platforms.cpu import library

_FEWEST_ELEMENTS_WORTH_ORDERING = 1 << 14  # where that only saves a copy


def after(earlier: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    """Return the same values, which XLA takes for new ones that need all of `earlier`."""
    corners = [array[(0,) * array.ndim].real.astype(jnp.float32) for array in earlier if array.size]
    if not corners:
        return list(arrays)
    total = functools.reduce(lax.add, corners)
    always = (total == total) | (total != total)  # XLA has no rule for this
    return [lax.select(always, array, jnp.zeros_like(array)) for array in arrays]


def last_read_after(earlier: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    """Only one element of each has to wait. Writing that back copies nothing."""
    corners = after(earlier, [lax.slice(array, (0,) * array.ndim, (1,) * array.ndim) for array in arrays])
    return [lax.dynamic_update_slice(array, corner, (0,) * array.ndim) for array, corner in zip(arrays, corners)]


def after_readers(results: Sequence[Array], weight: Array) -> Array:
    """XLA copies a weight before it updates it in place, unless the update depends on all that read it."""
    is_worth_it = library.may_be_called.get() and weight.size >= _FEWEST_ELEMENTS_WORTH_ORDERING
    return after(results, [weight])[0] if is_worth_it else weight
