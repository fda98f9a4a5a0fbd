"""Who computes a product or a convolution on the CPU platform. `benchmarks/single_ops.py` times each candidate.

A choice depends on the dtype, the shape and the processor, and never on a clock, so that runs repeat.
"""

import contextlib
import functools
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
import torch

from torch_pjrt._lowering.spatial.conv_geometry import Convolution

ProductForm = Literal["xla", "onednn", "blas"]
ConvolutionForm = Literal["xla", "patches", "taps", "pointwise", "onednn"]

LEAST_MULTIPLICATIONS = 1 << 16  # of a call: fewer do not pay for it
LEAST_MULTIPLICATIONS_OF_A_MATRIX = 1 << 12  # in a batch
LEAST_SIDE_FOR_XLA, MOST_MULTIPLICATIONS_FOR_XLA, MOST_CACHED_ELEMENTS = 16, 1 << 23, 1 << 17
LEAST_MULTIPLICATIONS_AT_ANY_SIZE = 1 << 24  # oneDNN compiles for each new size, which takes longer than fewer do
LEAST_ELEMENTS_OF_A_WEIGHT = 1 << 14
MOST_ROWS_FOR_OWN_LOOPS = 16
LEAST_WINDOWS_FOR_EACH_FILTER = 1  # with fewer, oneDNN's copies of the weights outweigh the patches
MOST_PATCH_BYTES = 128 << 20  # a training step keeps them for the weights' gradient
MOST_TAPS_PER_AXIS = 16
MOST_UNROLLED_TAPS = 49


def is_bound_by_weight(batch: int, rows: int, inner: int, columns: int) -> bool:
    """Return whether a product has so few rows that reading its right operand takes most of its time."""
    is_wide = inner * columns >= LEAST_ELEMENTS_OF_A_WEIGHT and min(inner, columns) >= 4 * rows
    return batch == 1 and rows <= MOST_ROWS_FOR_OWN_LOOPS and is_wide and inner % 8 == 0


def suits_own_loops(is_narrow: bool, rows: int, is_inner_last: bool) -> bool:
    """They add up a weight's rows more slowly than they multiply along them, and the libraries then catch up sooner."""
    return is_inner_last or is_narrow or 2 * rows <= MOST_ROWS_FOR_OWN_LOOPS


def takes_integers(multiplications: int) -> bool:
    """Without these instructions, torch's kernel is a plain loop."""
    return "avx512_vnni" in _processor() and multiplications >= LEAST_MULTIPLICATIONS


def for_product(dtype: np.dtype, batch: int, rows: int, inner: int, columns: int) -> ProductForm:
    each = rows * inner * columns
    is_small = batch * each < LEAST_MULTIPLICATIONS or each < LEAST_MULTIPLICATIONS_OF_A_MATRIX
    if not onednn_takes(dtype) or is_small or inner == 1 or rows == columns == 1:
        return "xla"
    has_blas = torch.backends.mkl.is_available()
    if not onednn_multiplies():
        return "blas" if has_blas else "xla"
    # MKL takes a slow path on other makers' processors.
    is_for_blas = dtype == np.float32 and batch == 1 and "GenuineIntel" in _processor()
    return "blas" if is_for_blas and has_blas else "onednn"


def is_too_quick_for_onednn(rows: int, inner: int, columns: int) -> bool:
    """XLA is as fast for plain matrices that fit the cache and are not thin, and saves the cost of the call."""
    thinnest = min(rows, inner, columns)
    most = min(MOST_MULTIPLICATIONS_FOR_XLA, thinnest * MOST_CACHED_ELEMENTS)
    return thinnest >= LEAST_SIDE_FOR_XLA and rows * inner * columns < most


def for_convolution(conv: Convolution, dtype: np.dtype) -> ConvolutionForm:
    filters, filter_size = conv.weight_shape[0], math.prod(conv.weight_shape[1:])
    if not onednn_takes(dtype) or not conv.has_every_window:
        return without_library(conv, dtype)
    if conv.windows * filters * filter_size < LEAST_MULTIPLICATIONS:
        return without_library(conv, dtype)
    if conv.is_pointwise:
        return "pointwise"
    has_few_windows = conv.windows < LEAST_WINDOWS_FOR_EACH_FILTER * filters and conv.groups == 1
    return "patches" if has_few_windows and dtype == np.float32 and has_small_patches(conv, dtype) else "onednn"


def without_library(conv: Convolution, dtype: np.dtype) -> ConvolutionForm:
    """XLA's own convolutions transpose their weights on each run, and take a naive loop for small maps."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return "xla"
    is_depthwise = conv.groups == conv.weight_shape[0] == conv.image_shape[1]
    if is_depthwise and math.prod(conv.weight_shape[2:]) <= MOST_UNROLLED_TAPS:
        return "taps"
    return "patches" if has_small_patches(conv, dtype) else "xla"


def has_small_patches(conv: Convolution, dtype: np.dtype) -> bool:
    geometry = zip(conv.weight_shape[2:], conv.stride, conv.dilation)
    overlapping = [kernel for kernel, stride, step in geometry if kernel > 1 and (kernel != stride or step > 1)]
    patch_bytes = conv.windows * conv.groups * math.prod(conv.weight_shape[1:]) * max(4, dtype.itemsize)
    return not overlapping or (max(overlapping) <= MOST_TAPS_PER_AXIS and patch_bytes <= MOST_PATCH_BYTES)


@functools.cache
def onednn_takes(dtype: np.dtype) -> bool:
    """Without instructions for it, bfloat16 is faster as float32."""
    if "avx2" not in _processor() or not torch.backends.mkldnn.is_available():
        return False
    if dtype == jnp.bfloat16:
        return bool({"avx512_bf16", "amx_bf16"} & _processor()) and onednn_multiplies()
    return dtype == np.float32


@functools.cache
def onednn_multiplies() -> bool:
    """torch refuses oneDNN any product, even in float32, unless it could take bfloat16. AVX2 is too little for that."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def _processor() -> frozenset[str]:
    """Return the processor's maker and its features."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return frozenset(word for line in lines if line.startswith(("vendor_id", "flags")) for word in line.split())
    return frozenset()
