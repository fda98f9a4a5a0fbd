"""Copies, fills, ranges and windows."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, is_inexact, opmath
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._lowering.table import lowers
from torch_pjrt._runtime import client

_USUAL_BETA = 12.0


@lowers("copy_", overwrites=True)
@lowers("fill_.Scalar fill_.Tensor", overwrites=True, runtime=["*"])
def fill(op: Context, _target: None, value: Array, _non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(convert(value, op.dtype), op.shape)


@lowers("zero_", overwrites=True)
@lowers("_efficientzerotensor")
def zero(op: Context, *_: Any) -> Array:
    return jnp.broadcast_to(convert(0, op.dtype), op.shape)


@lowers("arange.start_step arange.start_out range.out", runtime=["*"], plans_each_value=True)
def arange(op: Context, start: Array | int, _end: Array, step: Array | int, *_: Any) -> Array:
    exact = np.dtype(np.float64 if is_inexact(op.dtype) else np.int64)
    if is_inexact(op.dtype) and not client.platform().has_fast_doubles:
        exact = opmath(op.dtype)  # as on CUDA
    positions = lax.iota(exact, math.prod(op.shape)).reshape(op.shape)
    return convert(convert(start, exact) + convert(step, exact) * positions, op.dtype)


# torch's own would make an empty tensor and resize it, which takes Python code at each call.
lowers("arange.start", runtime=["*"], plans_each_value=True)(lambda op, start, end, *_: arange(op, start, end, 1))
lowers("arange", runtime=["*"], plans_each_value=True)(lambda op, end, *_: arange(op, 0, end, 1))


@lowers("eye.m_out eye.out")
def eye(op: Context, *_sizes: int) -> Array:
    return jnp.eye(op.shape[0], op.shape[1], dtype=op.dtype)


def _evenly_spaced(op: Context, start: Array, end: Array, steps: int, dtype: np.dtype) -> Array:
    """Each half is counted from its own end, so that both ends are exact."""
    start, end = (convert(convert(bound, op.dtype), dtype) for bound in (start, end))
    if steps <= 1:
        return jnp.full(op.shape, start)
    last, places = jnp.asarray(steps - 1), jnp.arange(steps)
    step = exact_divide(end - start, convert(last, dtype))
    rising, falling = start + step * convert(places, dtype), end - step * convert(last - places, dtype)
    return jnp.where(2 * places < last, rising, falling).reshape(op.shape)


@lowers("linspace.out", runtime=["*"])
def linspace(op: Context, start: Array, end: Array, steps: int) -> Array:
    dtype = op.dtype if is_inexact(op.dtype) else np.dtype(np.float64)
    return convert(_evenly_spaced(op, start, end, steps, dtype), op.dtype)


@lowers("logspace.out", runtime=["*", "base"])
def logspace(op: Context, start: Array, end: Array, steps: int, base: Array) -> Array:
    dtype = op.dtype if op.dtype.kind == "c" else np.dtype(np.float64)
    exponents = (
        _evenly_spaced(op, start, end, steps, dtype) if steps != 1 else jnp.full(op.shape, convert(start, dtype))
    )
    powers = lax.pow(convert(base, dtype), exponents)
    if op.dtype.kind == "i" and op.dtype.itemsize >= 4:  # what the CPU's conversion gives, where XLA's saturates
        powers = jnp.where(abs(powers) < 2.0 ** (8 * op.dtype.itemsize - 1), powers, -np.inf)
    return convert(powers, op.dtype)


@lowers("kaiser_window.beta", runtime=["beta"])
def kaiser_window(op: Context, length: int, periodic: bool, beta: Array | float, *_: Any) -> Array:
    if length <= 1:
        return jnp.ones(op.shape, op.dtype)
    middle, peak = (length - 1 + periodic) / 2, convert(beta, opmath(op.dtype))
    offsets = (jnp.arange(length, dtype=peak.dtype) - middle) / middle
    return convert(special.i0(peak * jnp.sqrt(abs(1 - offsets * offsets))) / special.i0(peak), op.dtype)


# torch's own would call its kernel for the last form directly, and it has none for this device.
lowers("kaiser_window.periodic")(lambda op, length, periodic, *_: kaiser_window(op, length, periodic, _USUAL_BETA))
lowers("kaiser_window")(lambda op, length, *_: kaiser_window(op, length, True, _USUAL_BETA))


def _triangle_indices(op: Context, first: Array, end: Array) -> Array:
    """Return the places in the columns from `first` up to `end`, which have one entry for each row."""
    count, lengths = op.shape[1], end - first
    if count == 0:
        return jnp.zeros(op.shape, op.dtype)
    rows = jnp.repeat(jnp.arange(lengths.size), lengths, total_repeat_length=count)
    return jnp.stack([rows, jnp.arange(count) + (end - jnp.cumsum(lengths))[rows]]).astype(op.dtype)


@lowers("tril_indices")
def tril_indices(op: Context, rows: int, columns: int, offset: int, *_: Any) -> Array:
    return _triangle_indices(op, jnp.zeros(rows, np.int64), jnp.clip(jnp.arange(rows) + offset + 1, 0, columns))


@lowers("triu_indices")
def triu_indices(op: Context, rows: int, columns: int, offset: int, *_: Any) -> Array:
    return _triangle_indices(op, jnp.clip(jnp.arange(rows) + offset, 0, columns), jnp.full(rows, columns))
