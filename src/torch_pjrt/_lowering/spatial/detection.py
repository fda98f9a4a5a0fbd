"""torchvision's ops for detectors: `roi_align`, its gradient, and the suppression of overlapping boxes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import convert, widen
from torch_pjrt._lowering.elementwise.division import exact_divide
from torch_pjrt._lowering.movement.indexing import SAFE
from torch_pjrt._lowering.sealing import rounded
from torch_pjrt._lowering.table import lowers

_BOXES_AT_ONCE = 256


class _Tap(NamedTuple):
    """One pixel along an axis, for each box and bin."""

    places: Array
    weights: Array


class _Bins:
    """The bins of each box along one axis, and the evenly spaced samples whose mean each one is."""

    def __init__(self, edges: Array, scale: float, count: int, size: Any, ratio: int, aligned: bool) -> None:
        edges, self.size = rounded(edges * scale) - 0.5 * aligned, jnp.asarray(size, np.int32)
        start, extent = edges[:, :1], edges[:, 1:] - edges[:, :1]
        self.width = exact_divide(extent if aligned else jnp.maximum(extent, 1), jnp.asarray(count, edges.dtype))
        self.starts = start + rounded(jnp.arange(count, dtype=edges.dtype) * self.width)
        self.samples = jnp.full_like(self.width, ratio) if ratio > 0 else lax.ceil(self.width)
        self.skipped: Any = 0
        self.turns: Any = ratio
        if ratio <= 0:  # A box may be huge. Its samples are over half a pixel apart, so few of them are in the image.
            self.skipped = jnp.where(self.samples > 1, jnp.floor((-2 - self.starts) * self.samples / self.width), 0)
            self.skipped = jnp.maximum(self.skipped, 0)
            most = jnp.max(jnp.where(self.samples > 0, self.samples, 0), initial=0)
            self.turns = jnp.minimum(most, 2 * self.size + 8).astype(np.int32)

    def taps(self, turn: Array) -> list[_Tap]:
        """Return the two pixels around one sample of each bin."""
        number = self.skipped + turn.astype(self.width.dtype)
        point = self.starts + exact_divide((number + 0.5) * self.width, self.samples)
        counts = (number < self.samples) & (point >= -1) & (point <= self.size)
        point = jnp.clip(jnp.where(counts, point, 0), 0, self.size - 1)
        low = point.astype(np.int32)
        pair = (low, low + 1 - point), (jnp.minimum(low + 1, self.size - 1), point - low)
        return [_Tap(places, jnp.where(counts, weights / self.samples, 0)) for places, weights in pair]


def _over_taps(
    op: Context, visit: Callable[..., Array], start: Array, boxes: Array, shape: Any, bins: Any, *settings: Any
) -> Array:
    """Fold `visit(state, subscript, weights)` over the pixels that the bins read. Channels come last."""
    scale, ratio, aligned = settings
    images, boxes = op.checked_index(boxes[:, 0].astype(np.int32), shape[0]), widen(boxes)
    rows = _Bins(boxes[:, 2::2], scale, bins[0], shape[2], ratio, aligned)
    columns = _Bins(boxes[:, 1::2], scale, bins[1], shape[3], ratio, aligned)

    def visit_sample(turn: Array, state: Array) -> Array:
        for row in rows.taps(turn // columns.turns):
            for column in columns.taps(turn % columns.turns):
                subscript = images[:, None, None], row.places[:, :, None], column.places[:, None, :]
                state = visit(state, subscript, (row.weights[:, :, None] * column.weights[:, None, :])[..., None])
        return state

    return lax.fori_loop(0, rows.turns * columns.turns, visit_sample, start)


@lowers("torchvision::roi_align")
def roi_align(op: Context, x: Array, boxes: Array, scale: float, rows: int, columns: int, *settings: Any) -> Array:
    if 0 in (*op.shape, *x.shape):
        return lax.full(op.shape, 0, op.dtype)
    pixels = jnp.moveaxis(widen(x), 1, -1)

    def gather(total: Array, subscript: Any, weights: Array) -> Array:
        return total + jnp.where(weights == 0, 0, weights * pixels.at[subscript].get(mode=SAFE))

    blank = jnp.zeros((boxes.shape[0], rows, columns, x.shape[1]), pixels.dtype)
    total = _over_taps(op, gather, blank, boxes, x.shape, (rows, columns), scale, *settings)
    return convert(jnp.moveaxis(total, -1, 1), op.dtype)


@lowers("torchvision::_roi_align_backward")
def roi_align_backward(op: Context, grad: Array, boxes: Array, scale: float, *settings: Any) -> Array:
    if 0 in (*op.shape, *grad.shape):
        return lax.full(op.shape, 0, op.dtype)
    shares = jnp.moveaxis(widen(grad), 1, -1)

    def scatter(total: Array, subscript: Any, weights: Array) -> Array:
        return total.at[subscript].add(jnp.where(weights == 0, 0, weights * shares), mode=SAFE)

    blank = jnp.zeros((op.shape[0], *op.shape[2:], op.shape[1]), shares.dtype)
    total = _over_taps(op, scatter, blank, boxes, op.shape, grad.shape[2:], scale, *settings[-2:])
    return convert(jnp.moveaxis(total, -1, 1), op.dtype)


def _overlaps(some: Array, others: Array, threshold: Array) -> Array:
    """Return, for each pair of boxes, whether their intersection over their union is above the threshold."""
    a, b = some[:, :, None], others[:, None, :]

    def area(width: Array, height: Array) -> Array:
        return rounded(width * height)

    shared = area(*(jnp.maximum(jnp.minimum(a[i + 2], b[i + 2]) - jnp.maximum(a[i], b[i]), 0) for i in (0, 1)))
    return exact_divide(shared, area(a[2] - a[0], a[3] - a[1]) + area(b[2] - b[0], b[3] - b[1]) - shared) > threshold


def survivors(_op: Context, candidates: Array, boxes: Array, threshold: Array) -> list[Array]:
    """Return which candidates overlap no earlier one that survives.

    A block of them is settled by repeating that rule until nothing changes, and then strikes out the later ones.
    """
    count, block = candidates.shape[0], min(_BOXES_AT_ONCE, sizes.bound(candidates.shape[0]))
    alive, corners = sizes.to_bounds(candidates, False), sizes.to_bounds(widen(boxes)).T
    spare = -len(alive) % block
    alive, corners = jnp.pad(alive, (0, spare)), jnp.pad(corners, ((0, 0), (0, spare)))
    is_before = jnp.arange(block)[:, None] < jnp.arange(block)

    def settle(number: Array, alive: Array) -> Array:
        first = number * block
        own, entered = lax.dynamic_slice_in_dim(corners, first, block, 1), lax.dynamic_slice_in_dim(alive, first, block)
        strikes = _overlaps(own, own, threshold) & is_before

        def apply_rule(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return entered & ~(state[0][:, None] & strikes).any(0), state[0]

        kept = lax.while_loop(lambda state: (state[0] != state[1]).any(), apply_rule, (entered, ~entered))[0]
        is_struck = (kept[:, None] & _overlaps(own, corners, threshold)).any(0) & (jnp.arange(len(alive)) >= first)
        return lax.dynamic_update_slice_in_dim(alive & ~is_struck, kept, first, 0)

    blocks = (count + block - 1) // block
    alive = lax.fori_loop(0, jnp.asarray(blocks) if sizes.varies(count) else blocks, settle, alive)
    return [sizes.from_bounds(alive, (count,)) if sizes.varies(count) else alive[:count]]
