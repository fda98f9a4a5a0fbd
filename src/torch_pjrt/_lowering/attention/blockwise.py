"""Attention in plain XLA, a tile at a time. The backward pass computes each tile's scores again.

A short sequence is one tile, with no loop. Otherwise the loop works on the bounds of sizes that vary, so a rule must
hold its own arrays at their bounds.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.attention.tiles import (
    LARGEST_EXACT_LOGARITHM,
    Attention,
    Rule,
    Saved,
    Softmax,
    Span,
    Tile,
    added,
    grouped,
)
from torch_pjrt._lowering.context import PASSED
from torch_pjrt._lowering.dtypes import opmath
from torch_pjrt._runtime import client

T = TypeVar("T")
MOST_SPARSE_TILES_UNSKIPPED = 64  # where skipping makes the host wait. Beyond this, most tiles would be hidden.


def tile_shape(queries: Any, keys: Any) -> tuple[int, int]:
    """Where one length is short, the tile takes more of the other."""
    side, queries, keys = client.platform().attention_tile_side, sizes.bound(queries), sizes.bound(keys)
    if min(queries, keys) <= side // 8 or queries * keys <= side * side:
        return queries, keys
    return _even_share(queries, side * side // min(keys, side)), _even_share(keys, side * side // min(queries, side))


def _even_share(length: int, most: int) -> int:
    count, multiple = -(-length // most), max(1, most // 16)
    return min(length, -(-length // (count * multiple)) * multiple)


def is_one_tile(queries: Any, keys: Any) -> bool:
    return tile_shape(queries, keys) == (sizes.bound(queries), sizes.bound(keys))


@dataclass(frozen=True)
class _Blocks:
    """A length in blocks. The last one starts early enough to fit, so that nothing has to be padded."""

    length: Any
    size: int

    @property
    def count(self) -> int:
        return -(-sizes.bound(self.length) // self.size)

    def span(self, index: Array) -> Span:
        return Span(self.size, jnp.minimum(index * self.size, sizes.bound(self.length) - self.size))

    def owns(self, index: Array, positions: Array) -> Array | None:
        """Which of a span's positions are true ones that no earlier block had. None for all."""
        if not sizes.varies(self.length) and self.length % self.size == 0:
            return None
        return (positions >= index * self.size) & (positions < jnp.asarray(self.length, np.int32))


@dataclass(frozen=True)
class _Grid:
    """The tiles of all the scores, numbered row by row."""

    queries: _Blocks
    keys: _Blocks

    @classmethod
    def of(cls, query: Array, key: Array) -> "_Grid":
        rows, columns = tile_shape(query.shape[2], key.shape[2])
        return cls(_Blocks(query.shape[2], rows), _Blocks(key.shape[2], columns))

    def fold(self, attention: Attention, step: Callable[[Tile, T], T], start: T) -> T:
        """Run `step` on the tiles that may hold a visible score."""
        is_sparse = attention.rule.is_sparse and self.queries.count * self.keys.count > MOST_SPARSE_TILES_UNSKIPPED
        has_known_count = client.platform().waits_to_branch and not is_sparse
        numbers, count = self._listed(attention.rule) if has_known_count else self._found(attention.rule)
        return lax.fori_loop(np.int32(0), count, lambda turn, state: step(self._tile(numbers[turn]), state), start)

    def _tile(self, number: Array) -> Tile:
        row, column = lax.div(number, np.int32(self.keys.count)), lax.rem(number, np.int32(self.keys.count))
        rows, columns = self.queries.span(row), self.keys.span(column)
        owned = self.queries.owns(row, rows.positions[:, None]), self.keys.owns(column, columns.positions)
        limits = [each for each in owned if each is not None]
        return Tile(rows, columns, functools.reduce(jnp.logical_and, limits) if limits else None)

    def _listed(self, rule: Rule) -> tuple[Array, Any]:
        """Return the tiles that causality leaves, which the sizes alone decide, and their count."""
        rows, columns = np.ogrid[: self.queries.count, : self.keys.count]
        is_ahead = columns * self.keys.size >= (rows + 1) * self.queries.size
        numbers = np.flatnonzero(~(is_ahead & rule.is_causal))
        return jnp.asarray(numbers, np.int32), np.int32(len(numbers))

    def _found(self, rule: Rule) -> tuple[Array, Array]:
        """Return all tiles, those first that the rule's arrays and the true sizes leave, and the count of those."""
        keys = Span(sizes.bound(self.keys.length))
        is_true = keys.positions < jnp.asarray(self.keys.length, np.int32)

        def mark_row(row: Array, is_needed: Array) -> Array:
            seen = rule.seen(self.queries.span(row), keys) & is_true
            seen = jnp.pad(seen, (0, self.keys.count * self.keys.size - keys.size)).reshape(self.keys.count, -1)
            return lax.dynamic_update_index_in_dim(is_needed, seen.any(1), row, 0)

        rows = lax.div(
            jnp.asarray(self.queries.length, np.int32) + (self.queries.size - 1), np.int32(self.queries.size)
        )
        is_needed = lax.fori_loop(np.int32(0), rows, mark_row, jnp.zeros((self.queries.count, self.keys.count), bool))
        return jnp.argsort(~is_needed.ravel(), stable=True).astype(np.int32), is_needed.sum(dtype=np.int32)


def _ungrouped(x: Array, heads: Any) -> Array:
    """Padded heads would shift the groups, so where their number varies, each head of queries gets its own keys."""
    if x.shape[1] in (1, heads) or not sizes.varies(heads, x.shape[1]):
        return x
    return jnp.take(x, lax.iota(np.int32, heads) // jnp.asarray(heads // x.shape[1], np.int32), 1, mode="clip")


def forward(attention: Attention, query: Array, key: Array, value: Array) -> tuple[list[Array], Array | None]:
    """Return the result with each query's largest score and total, and the code of the rule's checks."""
    if is_one_tile(query.shape[2], key.shape[2]):
        softmax, code = attention.forward(query, key, value, Tile(Span(query.shape[2]), Span(key.shape[2])))
        return softmax.finished(query.dtype), code
    grid = _Grid.of(query, key)
    shapes = [(*query.shape[:3], value.shape[3]), query.shape[:3], query.shape[:3]]
    query, key, value = (sizes.to_bounds(_ungrouped(x, query.shape[1])) for x in (query, key, value))

    def step(tile: Tile, state: tuple[Softmax, Any]) -> tuple[Softmax, Any]:
        rows, columns, (whole, worst) = tile.rows, tile.columns, state
        earlier = Softmax(*map(rows.of, whole))
        part, code = attention.forward(rows.of(query), columns.of(key), columns.of(value), tile, earlier)
        return Softmax(*map(rows.replaced, whole, part)), worst if code is None else jnp.maximum(worst, code)

    zeros = jnp.zeros(query.shape[:3], opmath(query.dtype))
    nothing_seen = Softmax(jnp.zeros((*zeros.shape, value.shape[3]), zeros.dtype), zeros - np.inf, zeros)
    start: tuple[Softmax, Any] = nothing_seen, np.int64(PASSED)
    softmax, code = grid.fold(attention, step, start)
    return list(map(sizes.from_bounds, softmax.finished(query.dtype), shapes)), code


def exact_statistics(attention: Attention, query: Array, key: Array, largest: Array, total: Array) -> list[Array]:
    """Return exact statistics for a softmax that was kept as one logarithm, which loses the total of a hidden row."""

    def recomputed() -> list[Array]:
        return forward(attention, query, key, key[..., :1])[0][1:]

    if client.platform().waits_to_branch:
        return recomputed()
    is_coarse = (abs(largest) > LARGEST_EXACT_LOGARITHM) & (largest != -np.inf)
    return lax.cond(is_coarse.any(), recomputed, lambda: [largest, total])


def backward(attention: Attention, saved: Saved, key: Array, value: Array, sources: Sequence[Array]) -> list[Array]:
    """Return the gradients of the queries, keys, values and `sources`, which are the rule's arrays that need one."""
    sources = [saved.query, key, value, *sources]
    if is_one_tile(saved.query.shape[2], key.shape[2]):
        tile = Tile(Span(saved.query.shape[2]), Span(key.shape[2]))
        sums = [jnp.zeros(source.shape, opmath(source.dtype)) for source in sources[3:]]
        *grads, sums = attention.backward(saved, key, value, tile, sums)
        return [grad.astype(source.dtype) for grad, source in zip([*grads, *sums], sources)]
    grid = _Grid.of(saved.query, key)
    key_heads, sources[1:3] = key.shape[1], [_ungrouped(x, saved.query.shape[1]) for x in (key, value)]
    saved, (key, value) = Saved(*map(sizes.to_bounds, saved)), map(sizes.to_bounds, sources[1:3])

    def step(tile: Tile, grads: list[Array]) -> list[Array]:
        rows, columns = tile.rows, tile.columns
        some_saved = Saved(*map(rows.of, saved))
        *parts, sums = attention.backward(some_saved, columns.of(key), columns.of(value), tile, grads[3:])
        return [*map(added, grads, parts, (rows, columns, columns)), *sums]

    zeros = [jnp.zeros(tuple(map(sizes.bound, source.shape)), opmath(source.dtype)) for source in sources]
    grads = [sizes.from_bounds(grad, source.shape) for grad, source in zip(grid.fold(attention, step, zeros), sources)]
    grads[1:3] = [x if x.shape[1] == key_heads else grouped(x, key_heads).sum(2) for x in grads[1:3]]
    return [grad.astype(source.dtype) for grad, source in zip(grads, sources)]
