"""Max and average pooling."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.axes import repeated
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, is_inexact, widen
from torch_pjrt._lowering.sizes import bound, from_bounds, varies
from torch_pjrt._lowering.table import lowers

MOST_UNROLLED_TAPS = 64


@dataclass(frozen=True)
class Windows:
    """Where the windows lie along the last dimensions."""

    sizes: Sequence[int]
    counts: Sequence[int]
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @classmethod
    def of(cls, rank: int, shape: Sequence[int], pooled_shape: Sequence[int], *geometry: Sequence[int]) -> "Windows":
        kernel, stride, padding, dilation = (repeated(values, rank) for values in geometry)
        return cls(shape[-rank:], pooled_shape[-rank:], kernel, stride or kernel, padding, dilation)

    def widths(self, ndim: int) -> list[tuple[int, int]]:
        """Return the padding that makes exactly these windows fit. It covers ceil_mode."""
        each = zip(self.sizes, self.counts, self.kernel, self.stride, self.padding, self.dilation)
        # For a size that varies, it is the most that can be needed, and the windows beyond are dropped.
        widths = [
            (p, p + s - 1 if varies(size, n) else (n - 1) * s + (k - 1) * d + 1 - size - p)
            for size, n, k, s, p, d in each
        ]
        return [(0, 0)] * (ndim - len(widths)) + widths

    def reduce(self, operands: Any, initial: Any, combine: Callable[..., Any], ndim: int) -> Any:
        ones = [1] * (ndim - len(self.sizes))
        kernel, stride, dilation = ones + self.kernel, ones + self.stride, ones + self.dilation
        reduced = lax.reduce_window(operands, initial, combine, kernel, stride, self.widths(ndim), None, dilation)
        return jax.tree.map(self._counted, reduced)

    def _counted(self, x: Array) -> Array:
        return from_bounds(x, (*x.shape[: -len(self.counts)], *self.counts))

    def taps(self, x: Array, fill: Any) -> Iterator[Array]:
        """Yield, for each place within a window, in order, the element there of every window."""
        padded = lax.pad(x, np.asarray(fill, x.dtype), [(*width, 0) for width in self.widths(x.ndim)])
        for place in itertools.product(*map(range, self.kernel)):
            each = zip(place, self.dilation, self.counts, self.stride)
            ends = [(i * d, None if varies(n) else i * d + (n - 1) * s + 1, s) for i, d, n, s in each]
            yield self._counted(padded[(..., *itertools.starmap(slice, ends))])


def _later_wins(best: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
    """Apply the CPU's rule when `other` comes later: the first maximum, but the last NaN. Padding has index -1."""
    return (other[1] >= 0) & ((other[0] > best[0]) | (other[0] != other[0]) | (best[1] < 0))


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    takes_b = jnp.where(a[1] < b[1], _later_wins(a, b), ~_later_wins(b, a))
    return jnp.where(takes_b, b[0], a[0]), jnp.where(takes_b, b[1], a[1])


def _max_pool(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def forward(op: Context, x: Array, *geometry: Any) -> tuple[Array, Array]:
        windows = Windows.of(rank, x.shape, op.shape, *geometry[:4])
        lowest = np.asarray(-np.inf if is_inexact(x.dtype) else np.iinfo(x.dtype).min, x.dtype)
        places = lax.iota(np.int32, math.prod(windows.sizes)).reshape(windows.sizes)
        if math.prod(windows.kernel) > MOST_UNROLLED_TAPS:
            operands = (x, jnp.broadcast_to(places, x.shape))
            values, indices = windows.reduce(operands, (lowest, np.int32(-1)), _better, x.ndim)
            return values, indices.astype(np.int64)
        taps = zip(windows.taps(x, lowest), windows.taps(places, -1))
        values, indices = next(taps)
        for tap in taps:
            indices = jnp.where(_later_wins((values, indices), tap), tap[1], indices)
            values = jnp.maximum(values, tap[0])
        return values, jnp.broadcast_to(indices, op.shape).astype(np.int64)

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def backward(op: Context, grad: Array, x: Array, *rest: Any) -> Array:
        return convert(scatter_to_planes(widen(grad), rest[-1], x.shape, rank), op.dtype)


def scatter_to_planes(values: Array, indices: Array, shape: Sequence[int], rank: int) -> Array:
    """Add `values` into zeros of `shape`, at `indices` that count within the last `rank` dimensions."""
    planes, area, count = math.prod(shape[:-rank]), math.prod(shape[-rank:]), math.prod(values.shape[-rank:])
    rows = jnp.zeros((planes, area), values.dtype)
    added = jax.vmap(lambda row, at, new: row.at[at].add(new, mode="drop"))
    return added(rows, indices.reshape(planes, count), values.reshape(planes, count)).reshape(shape)


def _average(x: Array, windows: Windows, count_padding: bool, divisor: Array | None) -> Array:
    total = windows.reduce(x, np.zeros((), x.dtype), lax.add, x.ndim)
    xp: Any = jnp if varies(*windows.sizes) else np
    divisors = xp.ones((), np.int32)
    for size, count, kernel, stride, pad in zip(
        windows.sizes, windows.counts, windows.kernel, windows.stride, windows.padding
    ):
        starts, margin = xp.arange(count, dtype=np.int32) * stride - pad, pad if count_padding else 0
        divisors = divisors[..., None] * (xp.minimum(starts + kernel, size + margin) - xp.maximum(starts, -margin))
    return lax.div(total, jnp.broadcast_to(jnp.asarray(divisors if divisor is None else divisor, x.dtype), total.shape))


def _average_pool(rank: int) -> None:
    @lowers(f"avg_pool{rank}d", runtime=["divisor_override"])
    def forward(op: Context, x: Array, *options: Any) -> Array:
        windows = Windows.of(rank, x.shape, op.shape, *options[:3], [1])
        return convert(_average(widen(x), windows, *options[4:]), op.dtype)

    @lowers(f"avg_pool{rank}d_backward", runtime=["divisor_override"])
    def backward(op: Context, grad: Array, x: Array, *options: Any) -> Array:
        windows = Windows.of(rank, x.shape, grad.shape, *options[:3], [1])
        transposed = jax.linear_transpose(lambda x: _average(x, windows, *options[4:]), widen(x))
        return convert(transposed(widen(grad))[0], op.dtype)


def _adaptive_average(x: Array, counts: Sequence[int]) -> Array:
    for axis, count in zip(range(x.ndim - len(counts), x.ndim), counts):
        places, starts, ends = adaptive_windows(x.shape[axis], count)
        trailing = tuple(range(2, x.ndim - axis + 1))
        windows = jnp.take(x, jnp.minimum(places, x.shape[axis] - 1), axis, mode="clip")
        windows = jnp.where(jnp.expand_dims(places < ends, trailing), windows, 0)
        x = windows.sum(axis + 1) / (ends - starts).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return x


def adaptive_windows(size: int, count: int) -> tuple[Any, Any, Any]:
    """Return a row for each window: enough places from its start on, its start, and its end."""
    xp: Any = jnp if varies(size, count) else np
    outputs = xp.arange(count)[:, None]
    parts = count if varies(count) else max(count, 1)
    starts, ends = outputs * size // parts, -(-(outputs + 1) * size // parts)
    longest = bound(size // parts) + 2 if xp is jnp else (ends - starts).max(initial=0)
    return starts + xp.arange(longest), starts, ends


def _adaptive_average_pool(rank: int) -> None:
    @lowers(f"_adaptive_avg_pool{rank}d")
    def forward(op: Context, x: Array, _size: Sequence[int]) -> Array:
        return convert(_adaptive_average(widen(x), op.shape[-rank:]), op.dtype)

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def backward(op: Context, grad: Array, x: Array) -> Array:
        _, pullback = jax.vjp(lambda x: _adaptive_average(x, grad.shape[-rank:]), widen(x))
        return convert(pullback(widen(grad))[0], op.dtype)


for _rank in (2, 3):
    _max_pool(_rank)
    _average_pool(_rank)
    _adaptive_average_pool(_rank)
