"""What the kernels share."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.experimental import pallas as pl

from torch_pjrt._runtime import client

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # all computed in float32
LARGEST_BLOCK = 128
_LARGEST_GPU_BLOCK = 32  # a block's operands must fit in shared memory


def _tile_side(length: int) -> int:
    """On a GPU, each side of a tile must be a power of two, and in a product at least 16."""
    return max(16, pl.next_power_of_2(length))


def block_for(length: int) -> int:
    """How many of `length` rows one kernel instance takes."""
    return min(_LARGEST_GPU_BLOCK if client.platform() == "gpu" else LARGEST_BLOCK, _tile_side(length))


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


def can_launch() -> bool:
    """On a GPU the kernels need Pallas's Triton back end, which later releases of JAX lack."""
    return client.platform() != "gpu" or _has_triton()


@functools.cache
def _has_triton() -> bool:
    is_present = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    if not is_present:
        warnings.warn(
            f"jax {jax.__version__} has no Triton back end for Pallas, so the shipped Pallas overrides decline every "
            "call on a GPU. The device's own kernels serve them.",
            stacklevel=1,
        )
    return is_present


def launch(kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
    if client.platform() == "tpu":
        return functools.partial(_call_without_float16, kernel, options)
    if client.platform() == "gpu":  # the default back end takes kernels that are written for it alone
        from jax.experimental.pallas import triton

        options["compiler_params"] = triton.CompilerParams()
    return pl.pallas_call(kernel, interpret=client.platform() == "cpu", **options)


def _call_without_float16(kernel: Callable[..., None], options: dict[str, Any], *arrays: Array) -> Any:
    """A TPU's kernels cannot load it."""

    def loadable(dtype: Any) -> Any:
        return jnp.float32 if dtype == jnp.float16 else dtype

    wanted = options["out_shape"]
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, loadable(each.dtype)), wanted)
    results = pl.pallas_call(kernel, **options | {"out_shape": shapes})(*(a.astype(loadable(a.dtype)) for a in arrays))
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(wanted))
    return jax.tree.unflatten(jax.tree.structure(results), [result.astype(each.dtype) for result, each in pairs])
