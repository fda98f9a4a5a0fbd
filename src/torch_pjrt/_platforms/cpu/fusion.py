"""Steers XLA's fusion, which on the CPU platform takes no notice of optimization barriers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._platforms.cpu import half_updates, library


def computed_once(x: Array) -> Array:
    """XLA would compute a long chain of cheap ops again for each op that reads it, but it never repeats a division."""
    return exact_divide(x, jnp.ones((), x.dtype))


def never_repeated(x: Array) -> Array:
    """Mark what XLA takes to be cheap: it would work out a table of sines again for each head of each layer."""
    return computed_once(x) if x.dtype.kind == "f" else x


def as_one_step(function: Callable[..., list[Array]], *arguments: Any) -> list[Array]:
    """Call `function` so that XLA fuses nothing into the call or out of it, and copies no array for it."""
    first, *others = jax.jit(function)(*arguments)
    return [set_xla_metadata(first, inlineable=False), *others]  # this marks the op that gave it


def updated_in_place(array: Array, patch: Array, starts: Sequence[Any]) -> Array:
    """Return `lax.dynamic_update_slice`, also for a patch that is computed from another part of `array`.

    The CPU platform can fuse that computation into the write, and then reads what it has already overwritten.
    """
    if half_updates.is_small_write(array, patch):
        operands = [array, patch, jnp.stack([jnp.asarray(start, np.int64) for start in starts])]
        return library.either(half_updates.write_patch, _update_at, operands, [Spec(array.shape, array.dtype)])[0]
    if patch.size == 1:
        return lax.dynamic_update_slice(array, patch, starts)
    return as_one_step(_update, array, patch, *starts)[0]


def _update(array: Array, patch: Array, *starts: Array) -> list[Array]:
    return [lax.dynamic_update_slice(array, patch, starts)]


def _update_at(array: Array, patch: Array, starts: Array) -> list[Array]:
    return as_one_step(_update, array, patch, *starts)
