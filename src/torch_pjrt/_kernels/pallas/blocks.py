"""What the kernels share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from jax.experimental import pallas as pl

from torch_pjrt._runtime import client

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # all computed in float32
LARGEST_BLOCK = 128


def block_for(length: int) -> int:
    """How many of `length` rows one kernel instance takes."""
    return min(LARGEST_BLOCK, max(16, pl.next_power_of_2(length)))


def padded(array: Array, axis: int, value: float = 0) -> Array:
    """`array` with whole blocks along `axis`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % block_for(array.shape[axis]))
    return jnp.pad(array, widths, constant_values=value)


def launch(kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
    return pl.pallas_call(kernel, interpret=client.platform() == "cpu", **options)
