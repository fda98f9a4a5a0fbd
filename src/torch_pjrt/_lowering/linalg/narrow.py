"""A weight that is stored in few bits, and how its values follow from those."""

import enum
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from torch_pjrt._runtime.forms import replaceable


class Packing(enum.IntEnum):
    """How 4-bit numbers lie in the stored elements."""

    NONE = 0
    HALVES = 1  # the low bits of all the bytes are the first half of the weight, and the high bits the second
    TILES = 2  # as `_convert_weight_to_int4pack` has them


@dataclass(frozen=True)
class Encoding:
    packing: Packing = Packing.NONE
    tiles: int = 0  # the `innerKTiles` of that op
    group: int = 0  # how many elements, which follow each other in memory, share each number below
    rounds_scaled: bool = False  # to bfloat16, before the offset is added
    rounds_sum: bool = False  # and after
    subtracts_offsets: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Narrow:
    """In the order of memory, the values are `(stored - zeros) * scales + offsets`.

    Its parts are arrays of any shape, or stand for those in a graph. Without scales, it has no other numbers.
    """

    stored: Any
    zeros: Any = None
    scales: Any = None
    offsets: Any = None
    encoding: Encoding = field(default=Encoding(), metadata={"static": True})


@replaceable
def widened_from(wide: Array, narrow: Narrow) -> Array:
    """Return `wide`. A platform whose compiler would write it out for a product can read `narrow` in its place."""
    return wide
