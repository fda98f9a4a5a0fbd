"""Attention in plain XLA, a tile at a time. The backward pass computes each tile's scores again.

A short sequence is one tile, with no loop. Otherwise the loops work on the bounds of sizes that vary, so a rule must
hold its own arrays at their bounds. Tiles that the rule hides entirely are skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.attention.tiles import Attention, Rule, Saved, Softmax, Span, Tile, added, grouped
from torch_pjrt._lowering.context import PASSED
from torch_pjrt._lowering.dtypes import opmath

T = TypeVar("T")
CPU_SIDE = 256  # of a tile, whose scores should stay in the cache
ACCELERATOR_SIDE = 1024  # there a step of a loop costs more
LARGEST_EXACT_LOGARITHM = 512  # float32 rounds it by 3e-5, and each weight is then off by as much


def tile_shape(platform: str, queries: Any, keys: Any) -> tuple[int, int]:
    """Where one length is short, the tile takes more of the other."""
    side, queries, keys = CPU_SIDE if platform == "cpu" else ACCELERATOR_SIDE, sizes.bound(queries), sizes.bound(keys)
    if min(queries, keys) <= side // 8 or queries * keys <= side * side:
        return queries, keys
    return _even_share(queries, side * side // min(keys, side)), _even_share(keys, side * side // min(queries, side))


def _even_share(length: int, most: int) -> int:
    count, multiple = -(-length // most), max(1, most // 16)
    return min(length, -(-length // (count * multiple)) * multiple)


def is_one_tile(platform: str, queries: Any, keys: Any) -> bool:
    return tile_shape(platform, queries, keys) == (sizes.bound(queries), sizes.bound(keys))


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

    def fold(self, step: Callable[[Array, T], T], start: T) -> T:
        length = jnp.asarray(self.length, np.int32)
        return lax.fori_loop(np.int32(0), lax.div(length + (self.size - 1), np.int32(self.size)), step, start)

    def fold_seen(self, rule: Rule, rows: Span, step: Callable[[Array, T], T], start: T) -> T:
        """Over the blocks of keys that some of these queries see."""
        every = Span(sizes.bound(self.length))
        if (seen := rule.seen(rows, every)) is True:
            return self.fold(step, start)
        seen = seen & (every.positions < jnp.asarray(self.length, np.int32))
        is_needed = jnp.pad(seen, (0, self.count * self.size - every.size)).reshape(self.count, self.size).any(1)
        indices = lax.iota(np.int32, self.count)

        def first_after(index: Any) -> Array:
            return jnp.min(jnp.where(is_needed & (indices > index), indices, self.count))

        return lax.while_loop(
            lambda state: state[0] < self.count,
            lambda state: (first_after(state[0]), step(*state)),
            (first_after(-1), start),
        )[1]


def _grid(attention: Attention, query: Array, key: Array) -> tuple[_Blocks, _Blocks]:
    rows, columns = tile_shape(attention.op.platform, query.shape[2], key.shape[2])
    return _Blocks(query.shape[2], rows), _Blocks(key.shape[2], columns)


def _ungrouped(x: Array, heads: Any) -> Array:
    """Padded heads would shift the groups, so where their number varies, each head of queries gets its own keys."""
    if x.shape[1] in (1, heads) or not sizes.varies(heads, x.shape[1]):
        return x
    return jnp.take(x, lax.iota(np.int32, heads) // jnp.asarray(heads // x.shape[1], np.int32), 1, mode="clip")


def forward(attention: Attention, query: Array, key: Array, value: Array) -> tuple[list[Array], Array | None]:
    """The result with each query's largest score and total, and the code of the rule's checks."""
    if is_one_tile(attention.op.platform, query.shape[2], key.shape[2]):
        softmax, code = attention.forward(query, key, value, Tile(Span(query.shape[2]), Span(key.shape[2])))
        return softmax.finished(query.dtype), code
    queries, keys = _grid(attention, query, key)
    shapes = [(*query.shape[:3], value.shape[3]), query.shape[:3], query.shape[:3]]
    query, key, value = (sizes.to_bounds(_ungrouped(x, query.shape[1])) for x in (query, key, value))

    def nothing_seen(length: int) -> Softmax:
        zeros = jnp.zeros((*query.shape[:2], length), opmath(query.dtype))
        return Softmax(jnp.zeros((*zeros.shape, value.shape[3]), zeros.dtype), zeros - np.inf, zeros)

    def row_step(row: Array, state: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
        rows = queries.span(row)
        some_queries = rows.of(query)

        def column_step(column: Array, state: tuple[Softmax, Any]) -> tuple[Softmax, Any]:
            columns = keys.span(column)
            tile = Tile(rows, columns, keys.owns(column, columns.positions))
            softmax, code = attention.forward(some_queries, columns.of(key), columns.of(value), tile, state[0])
            return softmax, state[1] if code is None else jnp.maximum(state[1], code)

        softmax, code = keys.fold_seen(attention.rule, rows, column_step, (nothing_seen(rows.size), state[1]))
        parts = zip(state[0], softmax.finished(query.dtype))
        return [rows.replaced(whole, part) for whole, part in parts], code

    start: tuple[list[Array], Any] = nothing_seen(query.shape[2]).finished(query.dtype), np.int64(PASSED)
    results, code = queries.fold(row_step, start)
    return list(map(sizes.from_bounds, results, shapes)), code


def exact_statistics(attention: Attention, query: Array, key: Array, largest: Array, total: Array) -> list[Array]:
    """For a softmax that was kept as one logarithm, which loses a row's total if a huge number hides all its keys."""
    is_coarse = (abs(largest) > LARGEST_EXACT_LOGARITHM) & (largest != -np.inf)
    return lax.cond(
        is_coarse.any(), lambda: forward(attention, query, key, key[..., :1])[0][1:], lambda: [largest, total]
    )


def backward(attention: Attention, saved: Saved, key: Array, value: Array, sources: Sequence[Array]) -> list[Array]:
    """The gradients of the queries, the keys, the values and `sources`, which are the rule's arrays that need one."""
    sources = [saved.query, key, value, *sources]
    if is_one_tile(attention.op.platform, saved.query.shape[2], key.shape[2]):
        tile = Tile(Span(saved.query.shape[2]), Span(key.shape[2]))
        sums = [jnp.zeros(source.shape, opmath(source.dtype)) for source in sources[3:]]
        *grads, sums = attention.backward(saved, key, value, tile, sums)
        return [grad.astype(source.dtype) for grad, source in zip([*grads, *sums], sources)]
    queries, keys = _grid(attention, saved.query, key)
    key_heads, sources[1:3] = key.shape[1], [_ungrouped(x, saved.query.shape[1]) for x in (key, value)]
    saved, (key, value) = Saved(*map(sizes.to_bounds, saved)), map(sizes.to_bounds, sources[1:3])

    def row_step(row: Array, grads: list[Array]) -> list[Array]:
        rows = queries.span(row)
        some_saved, own_rows = Saved(*map(rows.of, saved)), queries.owns(row, rows.positions[:, None])

        def column_step(column: Array, grads: list[Array]) -> list[Array]:
            columns = keys.span(column)
            own = keys.owns(column, columns.positions)
            tile = Tile(rows, columns, own_rows if own is None else own if own_rows is None else own & own_rows)
            *parts, sums = attention.backward(some_saved, columns.of(key), columns.of(value), tile, grads[3:])
            return [grads[0] + parts[0], added(grads[1], parts[1], columns), added(grads[2], parts[2], columns), *sums]

        start = [jnp.zeros(some_saved.query.shape, grads[0].dtype), *grads[1:]]
        query_grad, *others = keys.fold_seen(attention.rule, rows, column_step, start)
        return [added(grads[0], query_grad, rows), *others]

    zeros = [jnp.zeros(tuple(map(sizes.bound, source.shape)), opmath(source.dtype)) for source in sources]
    grads = [sizes.from_bounds(grad, source.shape) for grad, source in zip(queries.fold(row_step, zeros), sources)]
    grads[1:3] = [x if x.shape[1] == key_heads else grouped(x, key_heads).sum(2) for x in grads[1:3]]
    return [grad.astype(source.dtype) for grad, source in zip(grads, sources)]
