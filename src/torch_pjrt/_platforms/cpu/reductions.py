"""Sums, maxima and minima for a program on one device of the CPU platform, in place of XLA's pass for long ones.

That pass writes out each operand and then adds up its rows one number at a time. Without it, a row is fused with
what computes it and read in vectors, which is three times as fast. So only columns are taken in windows here, as
the pass would, and a long row in stages, which keeps its sum accurate.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

XLA_PASS = "tree_reduction_rewriter"
WINDOW = 32  # of a column
LONGEST_RUN, SHORTEST_RUN = 4096, 64  # of a row that is taken in stages
Combine = Callable[[Array, Array], Array]


def _reduce(x: Array, axes: Sequence[int], combine: Combine, start_of: Callable[[Any], Any], **_: Any) -> Array:
    start, kept = np.asarray(start_of(x.dtype), x.dtype), [n for axis, n in enumerate(x.shape) if axis not in axes]

    def directly(x: Array, axes: Sequence[int]) -> Array:
        return lax.reduce(x, start, lambda a, b: combine(a, b), axes)  # JAX would know `combine`, and come back here

    if x.size == 0 or math.prod(x.shape[axis] for axis in axes) <= WINDOW:
        return directly(x, axes)
    if (rows := _trailing(x.shape, axes)) and math.prod(x.shape[rows[0] :]) > LONGEST_RUN:
        x = x.reshape(*x.shape[: rows[0]], -1)
        while (length := x.shape[-1]) > LONGEST_RUN:
            run = next((n for n in range(LONGEST_RUN, SHORTEST_RUN, -1) if length % n == 0), LONGEST_RUN)
            x = lax.pad(x, start, [(0, 0, 0)] * (x.ndim - 1) + [(0, -length % run, 0)]) if length % run else x
            x = directly(x.reshape(*x.shape[:-1], -1, run), [x.ndim])
        axes, rows = [axis for axis in axes if axis <= rows[0]], rows[:1]
    if rows:
        x, axes = directly(x, rows), [axis for axis in axes if axis < rows[0]]
        if not axes:
            return x.reshape(kept)
    x, axes = _merged(x, axes)
    for axis in axes:
        while (length := x.shape[axis]) > WINDOW:
            window = [WINDOW if each == axis else 1 for each in range(x.ndim)]
            padding = [(0, -length % WINDOW * (each == axis)) for each in range(x.ndim)]
            x = lax.reduce_window(x, start, combine, window, window, padding)
    return directly(x, axes).reshape(kept)


def _extreme(x: Array, axes: Sequence[int], combine: Combine, start_of: Callable[[Any], Any], **_: Any) -> Array:
    """LLVM compares floats one at a time, for the sake of NaN. Integers in the same order are read in vectors."""
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 4 or x.size <= LONGEST_RUN:
        return _reduce(x, axes, combine, start_of)
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    # In order, the NaNs of each sign lie at one end. This shift wraps those at the losing end around to the other.
    shift = np.asarray(np.sign(start_of(integer)) * (2 ** np.finfo(x.dtype).nmant - 1), integer)

    def in_order(bits: Array) -> Array:
        return bits ^ ((bits >> (8 * integer.itemsize - 1)) & np.asarray(np.iinfo(integer).max, integer))

    keys = in_order(lax.bitcast_convert_type(x, integer)) + shift
    return lax.bitcast_convert_type(in_order(_reduce(keys, axes, combine, start_of) - shift), x.dtype)


def _trailing(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """Return the last axes, if they are reduced or have one element."""
    first = max((axis + 1 for axis, size in enumerate(shape) if size > 1 and axis not in axes), default=0)
    return list(range(first, len(shape))) if math.prod(shape[first:]) > 1 else []


def _merged(x: Array, axes: Sequence[int]) -> tuple[Array, list[int]]:
    """Return `x` with neighbours among the reduced axes made one, and those axes."""
    shape, merged = list[int](), []
    for axis, size in enumerate(x.shape):
        if axis in axes and axis - 1 in axes:
            shape[-1] *= size
            continue
        merged += [len(shape)] * (axis in axes)
        shape.append(size)
    return x.reshape(shape), merged


def _limit(sign: int, dtype: np.dtype) -> Any:
    if dtype.kind == "b":
        return sign > 0
    if jnp.issubdtype(dtype, jnp.inexact) and not np.isinf(np.asarray(np.inf, dtype)):  # as some float8 types
        return sign * jnp.finfo(dtype).max
    return (
        sign * np.inf
        if jnp.issubdtype(dtype, jnp.inexact)
        else np.iinfo(dtype).max
        if sign > 0
        else np.iinfo(dtype).min
    )


# Each primitive's way to combine two elements, and its start for a dtype.
KINDS: dict[Any, tuple[Combine, Callable[[Any], Any]]] = {
    lax.reduce_sum_p: (lax.add, lambda _: 0),
    lax.reduce_max_p: (lax.max, functools.partial(_limit, -1)),
    lax.reduce_min_p: (lax.min, functools.partial(_limit, 1)),
}


def _rule(primitive: Any, reduce: Callable[..., Array]) -> tuple[Any, Any]:
    combine, start_of = KINDS[primitive]
    return primitive, mlir.lower_fun(functools.partial(reduce, combine=combine, start_of=start_of), False)


RULES = (_rule(lax.reduce_sum_p, _reduce), _rule(lax.reduce_max_p, _extreme), _rule(lax.reduce_min_p, _extreme))
