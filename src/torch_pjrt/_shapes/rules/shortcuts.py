"""Where a platform may do better than JAX's primitive on padded arrays. Each returns None if it does not."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from torch_pjrt._runtime.forms import replaceable


@replaceable
def product(lhs: Array, rhs: Array, *settings: Any) -> Array | None:
    """The `settings` are those of `lax.dot_general`."""


@replaceable
def convolution(lhs: Array, rhs: Array, *settings: Any) -> Array | None:
    """The `settings` are those of `lax.conv_general_dilated`."""


@replaceable
def product_without_padding(
    lhs: Array, rhs: Array, summed: tuple[int, int], dim: int, factors: Sequence[tuple[Any, int]], precision: Any
) -> Array | None:
    """The padded axis is `dim` of `lhs`. It is merged from these factors, each a true size and a bound.

    The result's padding may be left unwritten.
    """
