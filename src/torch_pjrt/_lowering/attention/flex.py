"""`flex_attention`: a block mask and the user's functions, as a rule for tiles."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering.attention import blockwise
from torch_pjrt._lowering.attention.tiles import Attention, Saved, Span, Tile
from torch_pjrt._lowering.context import PASSED, Context

_LOG_2 = float(np.log(2))  # torch's op keeps its statistics in base 2


class Settings(NamedTuple):
    """Each function takes a tile's four axes of positions, then its own arrays, and then the user's tensors."""

    mask_mod: Callable[..., Any]
    score_mod: Callable[..., Any]  # of the scores
    pull_back: Callable[..., Any] | None  # of the scores and their gradient
    needs_grad: tuple[int, ...]  # those of the user's tensors that `pull_back` gives gradients for, after the scores'
    block_sizes: tuple[int, int]
    scale: float


class _Rule(NamedTuple):
    op: Context
    settings: Settings
    partial: Array  # the blocks in which `mask_mod` decides, as (batch, heads, queries' blocks, keys' blocks)
    full: Array
    tensors: Sequence[Array]
    is_causal: bool = False
    is_sparse: bool = True

    def seen(self, rows: Span, columns: Span) -> Array:
        height, width = self.settings.block_sizes
        return (self.partial | self.full).any((0, 1))[rows.positions // height].any(0)[columns.positions // width]

    def scores(self, products: Array, tile: Tile) -> tuple[Array, Array | None]:
        op = replace(self.op, checks=[], codes=[])
        (scores,) = self._call(self.settings.score_mod, op, products, tile, products)
        scores = jnp.where(self._is_visible(op, products, tile), scores.astype(products.dtype), -np.inf)
        return scores, functools.reduce(jnp.maximum, op.codes) if op.codes else None

    def pull_back(self, products: Array, grad: Array, tile: Tile, sums: list[Array]) -> tuple[Array, list[Array]]:
        op = replace(self.op, checks=[], codes=[])
        grad, *parts = self._call(self.settings.pull_back, op, products, tile, products, grad)
        grad = jnp.where(self._is_visible(op, products, tile), grad.astype(products.dtype), 0)
        return grad, [total + part.astype(total.dtype) for total, part in zip(sums, parts)]

    def dropped(self, weights: Array, tile: Tile) -> Array:
        return weights

    def _is_visible(self, op: Context, products: Array, tile: Tile) -> Array:
        height, width = self.settings.block_sizes
        rows, columns = tile.rows.positions // height, tile.columns.positions // width
        partial, full = (blocks[:, :, rows][..., columns] for blocks in (self.partial, self.full))
        return full | partial & self._call(self.settings.mask_mod, op, products, tile)[0].astype(bool)

    def _call(self, function: Any, op: Context, products: Array, tile: Tile, *arrays: Array) -> list[Array]:
        positions = [*(lax.iota(np.int32, size) for size in products.shape[:2]), tile.rows.positions]
        return function(op, [*positions, tile.columns.positions, *arrays, *self.tensors])


def _listed_blocks(counts: Array, indices: Array, query: Array, columns: int) -> Array:
    """A block mask lists, for each row of blocks, the first `counts` of `indices`."""
    indices = jnp.where(lax.iota(np.int32, indices.shape[-1]) < counts[..., None], indices, columns)
    blocks = jnp.zeros((*counts.shape, columns), bool)
    blocks = jnp.put_along_axis(blocks, indices, True, -1, inplace=False, mode="drop")[(None,) * (4 - blocks.ndim)]
    for axis, size in enumerate(blocks.shape[:2]):
        if size not in (1, query.shape[axis]):  # torch's kernels wrap around
            blocks = jnp.take(blocks, lax.iota(np.int32, query.shape[axis]) % size, axis)
    return blocks


def _attention(op: Context, settings: Settings, query: Array, key: Array, rest: Sequence[Array]) -> Attention:
    """`rest` is the block mask's two lists, then the user's tensors."""
    columns = -(-key.shape[2] // settings.block_sizes[1])
    partial, full = (_listed_blocks(rest[at], rest[at + 1], query, columns) for at in (0, 2))
    return Attention(op, _Rule(op, settings, partial, full, rest[4:]), settings.scale)


def forward(op: Context, settings: Settings, query: Array, key: Array, value: Array, *rest: Array) -> list[Array]:
    attention = _attention(op, settings, query, key, rest)
    (out, largest, total), code = blockwise.forward(
        attention, query, key.astype(query.dtype), value.astype(query.dtype)
    )
    if code is not None:
        op.require(code == PASSED, IndexError, "score_mod or mask_mod used the index {}, which is out of bounds", code)
    return [out, (largest + lax.log(total)) / _LOG_2, largest / _LOG_2]


def backward(op: Context, settings: Settings, query: Array, key: Array, value: Array, *rest: Array) -> list[Array]:
    *others, out, logsumexp, grad, logsumexp_grad = rest
    attention, statistics = _attention(op, settings, query, key, others), (logsumexp * _LOG_2, jnp.ones_like(logsumexp))
    saved = Saved.of(query, grad, out, *blockwise.exact_statistics(attention, query, key, *statistics))
    saved = saved._replace(along=saved.along - logsumexp_grad / _LOG_2)
    sources = [others[4 + index] for index in settings.needs_grad]
    return blockwise.backward(attention, saved, key, value, sources)
