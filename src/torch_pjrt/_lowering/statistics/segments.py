"""Reductions over runs of neighbouring elements, given by their lengths or their offsets."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.movement.indexing import combine_at, neutral
from torch_pjrt._lowering.table import lowers

_REDUCTIONS = {"max": "amax", "min": "amin"}


class _Segments:
    """Works on data reshaped to (outer, position, inner). A last, spare segment takes the elements of no other."""

    def __init__(self, data: Array, lengths: Array | None, offsets: Array | None) -> None:
        if offsets is None:
            assert lengths is not None
            offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        axis = offsets.ndim - 1
        outer, inner, self.count = math.prod(data.shape[:axis]), math.prod(data.shape[axis + 1 :]), offsets.shape[-1]
        self.data = widen(data).reshape(outer, data.shape[axis], inner)
        search = jnp.vectorize(functools.partial(jnp.searchsorted, side="right"), signature="(s),(n)->(n)")
        owners = (search(offsets.reshape(outer, self.count), jnp.arange(data.shape[axis])) - 1) % self.count
        self.subscript = jnp.arange(outer)[:, None], owners

    def totals(self, values: Array, reduction: str = "sum", initial: Array | None = None) -> Array:
        start = neutral(reduction, values.dtype) if initial is None else convert(initial, values.dtype)
        blank = jnp.full((len(values), self.count, values.shape[2]), start, values.dtype)
        return combine_at(blank, self.subscript, values, reduction)[:, :-1]

    def spread(self, totals: Array) -> Array:
        """Return, for each element, its segment's total."""
        totals = widen(totals).reshape(len(self.data), self.count - 1, self.data.shape[2])
        return jnp.pad(totals, ((0, 0), (0, 1), (0, 0)))[self.subscript]

    def tally(self, holds: Array | bool) -> Array:
        return self.totals(jnp.broadcast_to(holds, self.data.shape).astype(self.data.dtype))


@lowers("segment_reduce", needs_real_data=True, runtime=["initial"])
def segment_reduce(
    op: Context,
    data: Array,
    reduction: str,
    lengths: Array | None,
    _indices: None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Array | None,
) -> Array:
    if lengths is not None and not unsafe:
        op.require(lengths >= 0, RuntimeError, "lengths contains the negative value {}", lengths)
        total = lengths.sum(-1)
        op.require(total == data.shape[axis], RuntimeError, f"lengths sum to {{}}, not to {data.shape[axis]}", total)
    segments = _Segments(data, lengths, offsets)
    totals = segments.totals(segments.data, _REDUCTIONS.get(reduction, reduction), initial)
    if reduction == "mean":
        totals = totals / jnp.maximum(segments.tally(True), 0 if initial is None else 1)
    return convert(totals, op.dtype).reshape(op.shape)


def _product_of_others(segments: _Segments, initial: Array | None) -> Array:
    """Return the product of the others, without dividing by a zero or a NaN."""
    is_zero, is_nan = segments.data == 0, jnp.isnan(segments.data)
    plain = jnp.where(is_zero | is_nan, 1, segments.data)
    others = segments.spread(segments.totals(plain, "prod", initial)) / plain
    others = jnp.where(segments.spread(segments.tally(is_zero)) > is_zero, 0, others)
    return jnp.where(segments.spread(segments.tally(is_nan)) > is_nan, jnp.nan, others)


@lowers("_segment_reduce_backward", needs_real_data=True, runtime=["initial"])
def segment_reduce_backward(
    op: Context,
    grad: Array,
    output: Array,
    data: Array,
    reduction: str,
    lengths: Array | None,
    offsets: Array | None,
    _axis: int,
    initial: Array | None,
) -> Array:
    segments = _Segments(data, lengths, offsets)
    grad = segments.spread(grad)
    if reduction == "mean":
        grad = grad / jnp.maximum(segments.spread(segments.tally(True)), 1)
    elif reduction == "prod":
        grad = grad * _product_of_others(segments, initial)
    elif reduction != "sum":
        chosen = jnp.isnan(segments.data) | (segments.data == segments.spread(output))
        ties = jnp.where(grad > 0, segments.spread(segments.tally(chosen)), 1)  # torch shares only positive gradients
        grad = jnp.where(chosen, grad / ties, 0)
    return convert(grad, op.dtype).reshape(op.shape)
