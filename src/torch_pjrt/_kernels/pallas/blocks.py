"""What the kernels share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from jax.experimental import pallas as pl

from torch_pjrt._runtime import client

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # all computed in float32


def _tile_side(length: int) -> int:
    """On a GPU, each side of a tile must be a power of two, and in a product at least 16."""
    return max(16, pl.next_power_of_2(length))


def block_for(length: int) -> int:
    """Return how many of `length` rows one kernel instance takes."""
    return min(client.platform().pallas_block, _tile_side(length))


def padded(array: Array, axis: int, value: float = 0, block: int | None = None) -> Array:
    """`array` with whole blocks along `axis`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % (block or block_for(array.shape[axis])))
    return jnp.pad(array, widths, constant_values=value)


def widened(array: Array) -> Array:
    """`array` with zeros after each row, so that one tile can hold the row."""
    return padded(array, -1, block=_tile_side(array.shape[-1]))


def trimmed(array: Array, shape: tuple[int, ...]) -> Array:
    return array[tuple(map(slice, shape))]


def launch(kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
    return client.platform().pallas_call(kernel, **options)
