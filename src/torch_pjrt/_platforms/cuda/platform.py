"""What differs on a GPU."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from torch_pjrt._lowering.context import Unsupported
from torch_pjrt._lowering.dtypes import is_inexact
from torch_pjrt._lowering.elementwise import division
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


def _convolver(dtype: np.dtype) -> type[Convolution]:
    if not is_inexact(dtype):
        raise Unsupported("cuDNN has no such convolution of integers")
    return Convolution


PLATFORM = Cuda(
    "CUDA",
    forms={division.exact_divide: _exact_divide, convolution.convolver: _convolver},
    splits_between_processes=True,
    waits_to_branch=True,
    attention=Cudnn(),
    pallas_block=32,  # a block's operands must fit in shared memory
)
