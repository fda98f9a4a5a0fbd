"""torch's conventions for naming dimensions."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def axes_of(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return the axes that a reduction names. None and [] mean all, and a 0-d tensor accepts 0 and -1."""
    if x.ndim == 0 or dims is None or dims == []:
        return tuple(range(x.ndim))
    return tuple(sorted(dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims)))


def along(x: Array, dim: int) -> tuple[Array, int]:
    """`x` with at least one dimension, and `dim` counted from the front."""
    x = jnp.atleast_1d(x)
    return x, dim % x.ndim


def positions(shape: Sequence[int]) -> list[Array]:
    """Return each element's index along each dimension, shaped to broadcast. `jnp.indices` needs fixed sizes."""
    lone = [[size if other == dim else 1 for other in range(len(shape))] for dim, size in enumerate(shape)]
    return [lax.broadcasted_iota(np.int32, each, dim) for dim, each in enumerate(lone)]


def per_channel(values: Array, ndim: int) -> Array:
    """Return one value for each channel, shaped to broadcast against (N, C, ...)."""
    return values.reshape(-1, *[1] * (ndim - 2))


def repeated(values: Sequence[int], count: int) -> list[int]:
    """Return a stride or a padding, of which torch accepts one number for all dimensions."""
    return list(values) * count if len(values) == 1 else list(values)
