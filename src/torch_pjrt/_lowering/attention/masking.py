"""The rule of `scaled_dot_product_attention`: masks, causality, dropout, and sequences packed end to end."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.attention import dropout
from torch_pjrt._lowering.attention.tiles import Span, Tile, added


class Masking(NamedTuple):
    mask: Array | None  # boolean or additive, with four axes
    windows: Array | None  # for each query, the first key that it sees and the end of them: (2, queries)
    seed: Array | None  # None without dropout
    dropout_p: Any
    is_causal: bool

    @property
    def is_sparse(self) -> bool:
        return self.windows is not None

    def at_bounds(self) -> "Masking":
        mask, windows = self.mask, self.windows
        return self._replace(
            mask=None if mask is None else sizes.to_bounds(mask, False if mask.dtype == bool else -np.inf),
            windows=None if windows is None else sizes.to_bounds(windows),
        )

    def seen(self, rows: Span, columns: Span) -> Array | bool:
        seen = columns.positions <= rows.positions.max() if self.is_causal else True
        if self.windows is not None:
            first, end = rows.of(self.windows, 1)
            first = jnp.where(first < end, first, columns.size)
            seen &= (columns.positions >= first.min()) & (columns.positions < end.max())
        if self.mask is not None:
            mask = rows.of(self.mask)
            seen &= (mask if mask.dtype == bool else mask != -np.inf).any((0, 1, 2))
        return seen

    def scores(self, products: Array, tile: Tile) -> tuple[Array, None]:
        scores = products
        if self.mask is not None:
            mask = tile.columns.of(tile.rows.of(self.mask), 3)
            scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)
        if self.is_causal:
            scores = jnp.where(tile.columns.positions <= tile.rows.positions[:, None], scores, -np.inf)
        if self.windows is not None:
            first, end = tile.rows.of(self.windows, 1)[..., None]
            scores = jnp.where((tile.columns.positions >= first) & (tile.columns.positions < end), scores, -np.inf)
        return scores, None

    def pull_back(self, products: Array, grad: Array, tile: Tile, sums: list[Array]) -> tuple[Array, list[Array]]:
        if not sums:
            return grad, sums
        shared = tuple(axis for axis, size in enumerate(sums[0].shape) if size == 1)
        return grad, [added(sums[0], grad.sum(shared, keepdims=True).astype(sums[0].dtype), tile.rows, tile.columns)]

    def dropped(self, weights: Array, tile: Tile) -> Array:
        if self.seed is None:
            return weights
        batch, head = (lax.broadcasted_iota(np.uint32, (*weights.shape[:2], 1, 1), axis) for axis in range(2))
        row, column = tile.rows.positions[:, None].astype(np.uint32), tile.columns.positions.astype(np.uint32)
        is_kept = dropout.is_kept(
            self.seed.astype(np.uint32), self.dropout_p.astype(np.float32), batch, head, row, column
        )
        return jnp.where(is_kept, weights * (1 / (1 - self.dropout_p)).astype(weights.dtype), 0)
