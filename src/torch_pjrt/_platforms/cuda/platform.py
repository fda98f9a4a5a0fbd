"""What differs on a GPU."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import Context, Unsupported
from torch_pjrt._lowering.dtypes import convert, is_floating, is_inexact
from torch_pjrt._lowering.elementwise import division, pointwise
from torch_pjrt._lowering.linalg import matmul
from torch_pjrt._lowering.spatial import convolution
from torch_pjrt._lowering.spatial.conv_geometry import Convolution
from torch_pjrt._platforms.cuda.cudnn import Cudnn
from torch_pjrt._runtime.forms import portable
from torch_pjrt._runtime.platform import Platform


class Cuda(Platform):
    def runs_pallas(self) -> bool:
        return _has_triton()

    def pallas_call(self, kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
        """Pallas's default back end takes kernels that are written for it alone."""
        from jax.experimental.pallas import triton

        return super().pallas_call(kernel, compiler_params=triton.CompilerParams(), **options)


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


def _exact_divide(a: Array, b: Array) -> Array:
    """XLA's float32 division is approximate here. This rounds correctly, and LLVM does not narrow it again."""
    if a.dtype != np.float32:
        return portable(division.exact_divide)(a, b)
    return (a.astype(np.float64) * (1 / b.astype(np.float64))).astype(a.dtype)


def _at_least(a: Array, b: Array) -> Array:
    """NVIDIA's assembler takes `abs(x) >= 0` to be true, even of NaN. It has no such rule for a strict comparison."""
    if not is_floating(a.dtype) or a.dtype.itemsize == 1:
        return portable(pointwise.at_least)(a, b)
    least = jnp.finfo(a.dtype).smallest_subnormal
    return jnp.where(b == 0, a > -least, jnp.where(a == 0, b < least, a >= b))


def _rounded_product(op: Context, a: Array, b: Array, dtype: np.dtype, bias: Array | None = None) -> Array:
    """cuBLAS sums in float32 and rounds as it writes. A cast after it would be a kernel, and double what it writes."""
    if not (is_floating(dtype) and dtype.itemsize == 2 and a.dtype == b.dtype == dtype):
        return portable(matmul.rounded_product)(op, a, b, dtype, bias)
    total = jnp.matmul(a, b, precision=op.precision)
    return total if bias is None else total + convert(bias, dtype)  # XLA hands this sum to cuBLAS too


def _convolver(dtype: np.dtype) -> type[Convolution]:
    if not is_inexact(dtype):
        raise Unsupported("cuDNN has no such convolution of integers")
    return Convolution


PLATFORM = Cuda(
    "CUDA",
    forms={
        division.exact_divide: _exact_divide,
        pointwise.at_least: _at_least,
        matmul.rounded_product: _rounded_product,
        convolution.convolver: _convolver,
    },
    splits_between_processes=True,
    waits_to_branch=True,
    attention=Cudnn(),
    pallas_block=32,  # a block's operands must fit in shared memory
)
