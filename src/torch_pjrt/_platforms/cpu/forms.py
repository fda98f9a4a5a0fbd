"""Which of the portable functions the CPU platform replaces, and with what."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from torch_pjrt._lowering import portable as under_any_options
from torch_pjrt._lowering import steering
from torch_pjrt._lowering.context import Context, Spec
from torch_pjrt._lowering.dtypes import is_floating, is_inexact
from torch_pjrt._lowering.elementwise import extremes as plain_extremes
from torch_pjrt._lowering.linalg import matmul, narrow
from torch_pjrt._lowering.sealing import sealed
from torch_pjrt._lowering.spatial.convolution import convolver
from torch_pjrt._lowering.statistics.random import uniform_numbers
from torch_pjrt._lowering.statistics.reductions import first_extreme
from torch_pjrt._platforms.cpu import (
    convolution,
    extremes,
    fusion,
    layouts,
    library,
    memory,
    narrow_marks,
    ordering,
    padded_products,
    products,
    reductions,
    subnormals,
    threefry,
)
from torch_pjrt._runtime.forms import portable
from torch_pjrt._runtime.memory import free_bytes, has_room, is_short_of_mappings, unwritten
from torch_pjrt._shapes.rules import shortcuts


def _product(op: Context, a: Array, b: Array, dtype: np.dtype, bias: Array | None = None) -> Array:
    if not (is_inexact(a.dtype) and a.dtype == b.dtype and a.shape[:-2] == b.shape[:-2]):
        return portable(matmul.rounded_product)(op, a, b, dtype, bias)
    batch = tuple(range(a.ndim - 2))
    inner = ((a.ndim - 1,), (len(batch),))
    return products.dot_general(a, b, (inner, (batch, batch)), op.precision, dtype, bias)


def _padded_product(lhs: Array, rhs: Array, *settings: Any) -> Array | None:
    is_served = library.serves(lhs, rhs) and is_floating(lhs.dtype)
    return products.dot_general(jnp.asarray(lhs), jnp.asarray(rhs), *settings) if is_served else None


def _padded_convolution(lhs: Array, rhs: Array, *settings: Any) -> Array | None:
    return convolution.conv_general_dilated(lhs, rhs, *settings) if library.serves(lhs, rhs) else None


def _first_extreme(x: Array, axis: int, name: str) -> Array:
    """A reduction of pairs takes one element at a time. For a long row, two passes in vectors are far quicker."""
    in_one_pass = functools.partial(portable(first_extreme), axis=axis, name=name)
    if (
        not library.serves(x)
        or x.dtype != np.float32
        or axis != x.ndim - 1
        or not reductions.LONGEST_RUN < x.shape[axis] < 2**31
    ):
        return in_one_pass(x)

    def in_two_passes(x: Array) -> list[Array]:
        x = library.materialized(x)  # both must see the same roundings
        is_extreme = (x == getattr(jnp, name)(x, axis, keepdims=True)) | (x != x)
        places = jnp.where(is_extreme, lax.broadcasted_iota(np.int32, x.shape, axis), x.shape[axis])
        return [places.min(axis).astype(np.int64)]

    return library.either(in_two_passes, lambda x: [in_one_pass(x)], [x], [Spec(x.shape[:-1], np.dtype(np.int64))])[0]


def _bind_under_any_options(equation: JaxprEqn, operands: list[Any]) -> Any:
    if equation.primitive not in reductions.KINDS:
        return portable(under_any_options.bind)(equation, operands)
    return _reduce_without_library(operands[0], equation.params["axes"], *reductions.KINDS[equation.primitive])


def _reduce_without_library(x: Array, axes: Sequence[int], combine: reductions.Combine, start_of: Any) -> Array:
    """XLA gives a plain sum or maximum, with the ops before it, to YNNPACK, which gets many of them wrong."""
    hidden = sealed if jnp.issubdtype(x.dtype, jnp.inexact) else lax.optimization_barrier
    return lax.reduce(x, jnp.asarray(start_of(x.dtype), x.dtype), lambda a, b: hidden(combine(a, b)), axes)


FORMS: dict[Any, Any] = {
    matmul.rounded_product: _product,
    first_extreme: _first_extreme,
    narrow.widened_from: narrow_marks.marked,
    "_int_mm": lambda _, a, b: products.integer_product(a, b),
    convolver: lambda _: convolution.Fastest,
    uniform_numbers: threefry.uniform,
    plain_extremes.exp: extremes.exp,
    plain_extremes.log: extremes.log,
    plain_extremes.rsqrt: extremes.rsqrt,
    steering.updated: fusion.updated_in_place,
    steering.never_repeated: fusion.never_repeated,
    steering.after: ordering.after,
    steering.last_read_after: ordering.last_read_after,
    steering.after_readers: ordering.after_readers,
    steering.as_function: layouts.as_function,
    steering.as_entry: subnormals.kept_in,
    shortcuts.product: _padded_product,
    shortcuts.convolution: _padded_convolution,
    shortcuts.product_without_padding: padded_products.product,
    under_any_options.bind: _bind_under_any_options,
    unwritten: library.unwritten,
    has_room: memory.has_room,
    free_bytes: lambda _: memory.free_on_host(),
    is_short_of_mappings: memory.is_short_of_mappings,
}
