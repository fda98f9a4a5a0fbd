"""Copies, fills and ranges."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.context import Op
from torch_pjrt._lowering.dtypes import convert, is_inexact
from torch_pjrt._lowering.table import lowers


@lowers("copy_", overwrites=True)
@lowers("fill_.Scalar fill_.Tensor", overwrites=True, runtime=["*"])
def fill(op: Op, _target: None, value: Array, _non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(convert(value, op.dtype), op.shape)


@lowers("zero_", overwrites=True)
def zero(op: Op, _target: None) -> Array:
    return lax.full(op.shape, 0, op.dtype)


@lowers("arange.start_out", runtime=["*"], shape_from_numbers=True)
def arange(op: Op, start: Array, _end: Array, step: Array) -> Array:
    exact = np.dtype(np.float64 if is_inexact(op.dtype) else np.int64)
    positions = lax.iota(exact, int(np.prod(op.shape))).reshape(op.shape)
    return convert(convert(start, exact) + convert(step, exact) * positions, op.dtype)


@lowers("eye.m_out eye.out")
def eye(op: Op, *_sizes: int) -> Array:
    return jnp.eye(op.shape[0], op.shape[1], dtype=op.dtype)
