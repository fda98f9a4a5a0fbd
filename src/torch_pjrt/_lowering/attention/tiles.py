"""The mathematics of one tile of scores: some queries against some keys, for every batch entry and head.

Arrays are (batch, heads, length, width). Keys and values may have fewer heads, each serving a group of the queries'.
A softmax is kept as each row's largest score and its total. As one logarithm, the total would be lost beside a
mask's huge negative number. A query that sees no key has a total of zero, and gives zeros.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.attention.isolation import finite_part
from torch_pjrt._lowering.context import Context
from torch_pjrt._lowering.dtypes import opmath
from torch_pjrt._lowering.sealing import rounded
from torch_pjrt._runtime import client

LARGEST_EXACT_LOGARITHM = 512  # float32 rounds it by 3e-5, and each weight is then off by as much


class Span(NamedTuple):
    """A stretch of the queries or of the keys."""

    size: Any
    start: Array | None = None  # None for all of them

    @property
    def positions(self) -> Array:
        offsets = lax.iota(np.int32, self.size)
        return offsets if self.start is None else self.start + offsets

    def of(self, x: Array, axis: int = 2) -> Array:
        """An axis of size one is shared."""
        if self.start is None or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis, allow_negative_indices=False)

    def replaced(self, x: Array, part: Array) -> Array:
        if self.start is None:
            return part
        return lax.dynamic_update_slice_in_dim(x, part, self.start, 2, allow_negative_indices=False)


class Tile(NamedTuple):
    rows: Span
    columns: Span
    counts: Array | None = None  # which of its scores count, where some are padding or belong to another tile


class Rule(Protocol):
    """How the scaled products of queries and keys become scores. Each method sees one tile."""

    @property
    def is_causal(self) -> bool:
        """Whether no query sees a key at a later position."""

    @property
    def is_sparse(self) -> bool:
        """Whether its arrays are meant to hide most tiles."""

    def seen(self, rows: Span, columns: Span) -> Array | bool:
        """Return a flag for each key, which is False if none of these queries sees it."""

    def scores(self, products: Array, tile: Tile) -> tuple[Array, Array | None]:
        """Return the scores, with -inf for what is hidden, and a check's code if the rule has checks."""

    def pull_back(self, products: Array, grad: Array, tile: Tile, sums: list[Array]) -> tuple[Array, list[Array]]:
        """Return the products' gradient from the scores'. Add those of the rule's own arrays to `sums`."""

    def dropped(self, weights: Array, tile: Tile) -> Array:
        """Return the weights after dropout."""


class Softmax(NamedTuple):
    """Over the keys so far. `weighted` is not yet divided by `total`."""

    weighted: Array
    largest: Array
    total: Array

    def finished(self, dtype: np.dtype) -> list[Array]:
        return [(self.weighted / _divisor(self.total)).astype(dtype), self.largest, self.total]


class Saved(NamedTuple):
    """What the backward pass knows of each query."""

    query: Array
    grad: Array
    largest: Array
    total: Array
    along: Array  # the mean of the weights' gradients, under the weights

    @classmethod
    def of(cls, query: Array, grad: Array, out: Array, largest: Array, total: Array) -> "Saved":
        return cls(query, grad, largest, total, jnp.sum(grad.astype(total.dtype) * out.astype(total.dtype), 3))


def logsumexp(largest: Array, total: Array) -> Array:
    """As libraries keep a softmax, with zero for a query that sees no key."""
    return jnp.where(total == 0, 0, largest + lax.log(total))


def _shift(largest: Array) -> Array:
    return jnp.where(largest == -np.inf, 0, largest)[..., None]


def _divisor(total: Array) -> Array:
    return jnp.where(total == 0, 1, total)[..., None]


class Attention(NamedTuple):
    op: Context
    rule: Rule
    scale: Any
    isolates: bool = False  # whether a NaN that is hidden from a query has no effect on it

    def forward(
        self, query: Array, key: Array, value: Array, tile: Tile, earlier: Softmax | None = None
    ) -> tuple[Softmax, Array | None]:
        scores, code = self._scores(rounded(self._by_key(query, key) * self.scale), tile)
        largest = scores.max(3) if earlier is None else jnp.maximum(earlier.largest, scores.max(3))
        weights = lax.exp(scores - _shift(largest))
        weighted, total = self._over_keys(self.rule.dropped(weights, tile), value), weights.sum(3)
        if earlier is not None:
            decay = lax.exp(earlier.largest[..., None] - _shift(largest))
            weighted, total = weighted + earlier.weighted * decay, total + earlier.total * decay[..., 0]
        return Softmax(weighted, largest, total), code

    def backward(
        self, saved: Saved, key: Array, value: Array, tile: Tile, sums: list[Array]
    ) -> tuple[Array, Array, Array, list[Array]]:
        """Return the tile's share of the gradients of its queries, keys and values, and the rule's new `sums`."""
        products = rounded(self._by_key(saved.query, key) * self.scale)
        scores = self._scores(products, tile)[0]
        weights = lax.exp(scores - _shift(saved.largest)) * (1 / _divisor(saved.total))
        grad = weights * (self.rule.dropped(self._by_key(saved.grad, value), tile) - saved.along[..., None])
        grad, sums = self.rule.pull_back(products, grad, tile, sums)
        weights, query, out_grad = self.rule.dropped(weights, tile), saved.query, saved.grad
        if self.isolates:
            weights = jnp.where(jnp.isfinite(out_grad).all(3, keepdims=True), weights, np.nan)
            grad, weights = (jnp.where(scores == -np.inf, 0, x) for x in (grad, weights))
            key, query, out_grad = map(finite_part, (key, query, out_grad))
        return (
            self._over_keys(grad, key) * self.scale,
            self._over_queries(grad, query, key.shape[1]) * self.scale,
            self._over_queries(weights, out_grad, key.shape[1]),
            sums,
        )

    def _scores(self, products: Array, tile: Tile) -> tuple[Array, Array | None]:
        scores, code = self.rule.scores(products, tile)
        return scores if tile.counts is None else jnp.where(tile.counts, scores, -np.inf), code

    def _by_key(self, x: Array, key: Array) -> Array:
        return self._product(grouped(x, key.shape[1]), key, [4], [3]).reshape(*x.shape[:3], key.shape[2])

    def _over_keys(self, weights: Array, x: Array) -> Array:
        if sizes.varies(x.shape[2]) and not sizes.varies(weights.shape[2]) and weights.shape[2] == 1:
            # For a product, a growing cache would be copied to clear its padding. A sum does that as it reads.
            terms = grouped(weights, x.shape[1]).swapaxes(3, 4) * x[:, :, None].astype(weights.dtype)
            return terms.sum(3).reshape(*weights.shape[:3], x.shape[3])
        return self._product(grouped(weights, x.shape[1]), x, [4], [2]).reshape(*weights.shape[:3], x.shape[3])

    def _over_queries(self, weights: Array, x: Array, heads: Any) -> Array:
        return self._product(grouped(weights, heads), grouped(x, heads), [2, 3], [2, 3])

    def _product(self, a: Array, b: Array, a_axes: Sequence[int], b_axes: Sequence[int]) -> Array:
        wide = opmath(b.dtype)
        dtype = b.dtype if client.platform().has_fast_halves else wide
        axes = (a_axes, b_axes), ((0, 1), (0, 1))
        return lax.dot_general(a.astype(dtype), b.astype(dtype), axes, self.op.precision, wide)


def grouped(x: Array, heads: Any) -> Array:
    return x.reshape(x.shape[0], heads, 1 if heads == x.shape[1] else x.shape[1] // heads, *x.shape[2:])


def added(sums: Array, part: Array, *spans: Span) -> Array:
    """`sums` with `part` added at these spans of its axes from the third on."""
    if spans[0].start is None:
        return sums + part
    starts: list[Any] = [np.int32(0)] * sums.ndim
    for axis, span in enumerate(spans, 2):
        starts[axis] = starts[axis] if sums.shape[axis] == 1 else span.start
    old = lax.dynamic_slice(sums, starts, part.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(sums, old + part, starts, allow_negative_indices=False)
