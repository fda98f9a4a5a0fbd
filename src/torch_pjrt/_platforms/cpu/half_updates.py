"""Small writes into a large array of half precision, such as a cache. XLA would make all of it float32, and back."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.extend.core import JaxprEqn

from torch_pjrt._lowering import sizes
from torch_pjrt._platforms.cpu import library
from torch_pjrt._platforms.cpu.library import Call

SMALLEST_ARRAY = 1 << 12  # elements
LARGEST_SHARE = 1 / 4  # of them that is written


def is_small_write(array: Any, written: Any) -> bool:
    if sizes.varies(*array.shape, *written.shape):
        return False
    is_half = array.dtype in (jnp.bfloat16, np.float16) and array.size >= SMALLEST_ARRAY
    return is_half and 0 < written.size <= LARGEST_SHARE * array.size and library.serves()


def write_patch(array: Array, patch: Array, starts: Array) -> list[Array]:
    def piece(*views: library.View) -> Call:
        return Call(torch.ops.torch_pjrt.write_patch.default, *views)

    return [library.in_place(piece, array, patch, starts)]


def sets_slices(equation: JaxprEqn) -> bool:
    """Return whether it is such a write by a scatter, which replaces whole slices and drops any that lie outside."""
    if equation.primitive is not lax.scatter_p:
        return False
    atoms: list[Any] = equation.invars
    array, _, slices = (atom.aval for atom in atoms)
    dimension_numbers, mode, update_jaxpr = (equation.params[n] for n in ("dimension_numbers", "mode", "update_jaxpr"))
    axes, window = dimension_numbers.scatter_dims_to_operand_dims, dimension_numbers.update_window_dims
    if (
        update_jaxpr is not None
        or len(axes) != 1
        or dimension_numbers.inserted_window_dims != axes
        or dimension_numbers.operand_batching_dims
    ):
        return False
    others = tuple(size for axis, size in enumerate(array.shape) if axis != axes[0])
    is_whole = tuple(slices.shape[axis] for axis in window) == others
    return is_whole and mode != lax.GatherScatterMode.CLIP and is_small_write(array, slices)


def write_slices(array: Array, indices: Array, slices: Array, dimension_numbers: Any) -> list[Array]:
    (axis,), window = dimension_numbers.scatter_dims_to_operand_dims, dimension_numbers.update_window_dims
    outer, inner = math.prod(array.shape[:axis]), math.prod(array.shape[axis + 1 :])
    order = [*window[:axis], *(each for each in range(slices.ndim) if each not in window), *window[axis:]]

    def piece(target: library.View, given: library.View, places: library.View) -> Call:
        shaped = target.view(outer, array.shape[axis], inner), given.view(outer, indices.size, inner)
        return Call(torch.ops.torch_pjrt.write_slices.default, *shaped, places)

    return [library.in_place(piece, array, slices.transpose(order), indices.ravel().astype(np.int64))]
