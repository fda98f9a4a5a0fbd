"""Steers XLA's fusion, which on the CPU platform takes no notice of optimization barriers."""

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.pointwise import exact_divide


def computed_once(x: Array) -> Array:
    """XLA would compute a long chain of cheap ops again for each op that reads it, but it never repeats a division."""
    return exact_divide(x, jnp.ones((), x.dtype))
