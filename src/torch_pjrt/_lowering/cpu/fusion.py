"""Steers XLA's fusion, which on the CPU platform takes no notice of optimization barriers."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._runtime import client


def computed_once(x: Array) -> Array:
    """XLA would compute a long chain of cheap ops again for each op that reads it, but it never repeats a division."""
    return exact_divide(x, jnp.ones((), x.dtype))


def never_repeated(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """For what XLA takes to be cheap: it would work out a table of sines again for each head of each layer."""
    return lambda x: computed_once(function(x)) if client.platform() == "cpu" and x.dtype.kind == "f" else function(x)
