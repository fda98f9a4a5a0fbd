"""Products that read a weight once, at its stored width, by the shim's own loops (`_shim/csrc/weight_products.cpp`).

With few rows, a product takes as long as its weight takes to read. The libraries first copy that into their own order.
"""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_pjrt._lowering.dtypes import FLOAT32, convert
from torch_pjrt._platforms.cpu import threads
from torch_pjrt._shim import native

CALL = "torch_pjrt_weight_product"
jax.ffi.register_ffi_target(CALL, jax.ffi.pycapsule(ctypes.CDLL(native.__file__)[CALL]), platform="cpu")

# In the order of `Format` in widening.h
FORMATS = [
    np.dtype(each)
    for each in (np.float32, jnp.bfloat16, np.float16, np.int8, np.uint8, jnp.float8_e4m3fn, jnp.float8_e5m2)
]
_ELEMENTS_OF_A_PIECE = 1 << 15
_MOST_TERMS_IN_TURN = 1024  # a longer sum would lose digits


def multiply(x: Array, weight: Array, sums_rows: bool) -> Array:
    """Return `x @ weight` if it sums the weight's rows, or else `x @ weight.T`, in float32."""
    (inputs, _), (rows, length) = x.shape, weight.shape
    pieces = -(-weight.size // _ELEMENTS_OF_A_PIECE)
    if sums_rows:  # each piece then gives a term of every result
        pieces = max(min(pieces, 2 * threads.count()), rows // _MOST_TERMS_IN_TURN)
    settings = [inputs, rows, length, sums_rows, pieces, FORMATS.index(weight.dtype), 0, 0, -1, -1, -1]
    call = jax.ffi.ffi_call(
        CALL, jax.ShapeDtypeStruct((pieces, inputs, length) if sums_rows else (inputs, rows), FLOAT32)
    )
    total = call(convert(x, FLOAT32), weight, settings=np.array(settings, np.int64))
    return total.sum(0) if sums_rows else total
