"""torch's dtypes in NumPy's terms, and torch's rules for converting between them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_pjrt._lowering import float8
from torch_pjrt._lowering.context import Unsupported

_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
    complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""
_TO_NUMPY = {getattr(torch, name): np.dtype(getattr(jnp, name)) for name in _NAMES.split()}
_TO_TORCH = {numpy_dtype: torch_dtype for torch_dtype, numpy_dtype in _TO_NUMPY.items()}
FLOAT32 = np.dtype(np.float32)
SINGLE: dict[np.dtype, np.dtype] = {np.dtype(np.float64): FLOAT32, np.dtype(np.complex128): np.dtype(np.complex64)}
_LARGEST_FINITE_AS_FLOAT16 = np.float32(65519)  # of the integers


def to_numpy(dtype: torch.dtype) -> np.dtype:
    if dtype not in _TO_NUMPY:
        raise Unsupported(f"XLA has no {dtype}")
    return _TO_NUMPY[dtype]


def to_torch(dtype: Any) -> torch.dtype:
    if dtype not in _TO_TORCH:
        raise TypeError(f"torch has no dtype for {dtype}")
    return _TO_TORCH[dtype]


def of_number(number: complex) -> np.dtype:
    kinds = ((bool, np.bool_), (int, np.int64), (float, np.float64), (complex, np.complex128))
    return next(np.dtype(dtype) for kind, dtype in kinds if isinstance(number, kind))


def short_name(dtype: np.dtype) -> str:
    """Such as "f32"."""
    name = dtype.name
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name


def is_floating(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def opmath(dtype: np.dtype) -> np.dtype:
    """Return the dtype that torch computes in for results of `dtype`."""
    return FLOAT32 if is_floating(dtype) and dtype.itemsize < 4 else dtype


def convert(x: Any, dtype: np.dtype) -> Array:
    """Convert as `Tensor.to(dtype)` does."""
    if isinstance(x, float | complex) and is_inexact(dtype) and dtype not in SINGLE:
        with np.errstate(over="ignore"):  # rounded here, so that the program holds no double
            x = SINGLE[of_number(x)].type(x)
    x = x if isinstance(x, Array) else jnp.asarray(x, x.dtype if hasattr(x, "dtype") else of_number(x))
    if x.dtype == dtype:
        return x
    if dtype == np.bool_:
        return x != 0
    if x.dtype == np.bool_ and is_inexact(dtype):
        x = lax.convert_element_type(x, np.uint8)  # or XLA turns `mask * y` into a select, which loses y's NaNs
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if is_floating(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = lax.convert_element_type(x, np.int64)  # torch wraps around, where XLA would saturate
    elif opmath(dtype) != dtype and not _is_held_exactly(x.dtype, dtype):
        may_overflow = x.dtype.kind in "iu" and dtype == np.float16
        x = lax.convert_element_type(x, FLOAT32)  # torch rounds twice
        if may_overflow:  # LLVM skips the cast of an integer that has few digits, however large it is
            x = jnp.where(abs(x) > _LARGEST_FINITE_AS_FLOAT16, x * np.float32(np.inf), x)
        if dtype.itemsize == 1:
            return float8.from_float32(x, dtype)
    return lax.convert_element_type(x, dtype)


def _is_held_exactly(narrow: np.dtype, half: np.dtype) -> bool:
    """Such a cast needs no step between. A GPU's product takes in one cast of its operand, but not two."""
    return half.itemsize == 2 and narrow in (np.int8, np.uint8, jnp.float8_e4m3fn, jnp.float8_e5m2)


def widen(x: Any, dtype: np.dtype | None = None) -> Array:
    """Return an operand of an op that works in `dtype` (by default its own), ready for the arithmetic.

    As in torch, a scalar is not rounded to half precision first.
    """
    dtype = x.dtype if dtype is None else dtype
    return convert(convert(x, dtype) if np.ndim(x) else x, opmath(dtype))
