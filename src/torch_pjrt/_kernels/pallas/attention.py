"""Flash attention: the scores exist one block at a time, and the backward pass computes them again.

Arrays are (batch, heads, length, width). `bias` is added to the scores, and may have size one in
its first three dimensions. A query that sees no key gives zeros, as in torch.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.experimental import pallas as pl
from torch import Tensor

from torch_pjrt._kernels.jax_ops import jax_op
from torch_pjrt._kernels.pallas import blocks
from torch_pjrt._runtime import client


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Declines dropout, a mask that needs a gradient, and anything but four dimensions that agree."""
    if dropout_p or not (_agree(query, key, value, enable_gqa) and client.platform().runs_pallas()):
        return NotImplemented
    scores = (*query.shape[:3], key.shape[2])
    if attn_mask is None:
        bias = query.new_zeros(())
    elif is_causal or not _is_plain_mask(attn_mask, query, scores):
        return NotImplemented
    else:
        bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    bias = bias.float()[(None,) * (4 - bias.ndim)].expand(-1, -1, -1, scores[3])
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return _attend(query, key, value, bias, is_causal, int(query.shape[3]) ** -0.5 if scale is None else scale)[0]


def _agree(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    return (
        all(
            t.ndim == 4 and t.numel() > 0 and (t.dtype, t.device) == (query.dtype, query.device)
            for t in (query, key, value)
        )
        and query.dtype in blocks.DTYPES
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
    )


def _is_plain_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> bool:
    return (
        mask.dtype in (torch.bool, torch.float32, query.dtype)
        and mask.device == query.device
        and not mask.requires_grad
        and 2 <= mask.ndim <= 4
        and all(size in (1, full) for size, full in zip(reversed(mask.shape), reversed(scores)))
    )


@dataclass(frozen=True)
class _Tiles:
    """How the scores are cut into blocks, and what one block holds."""

    queries: int
    keys: int
    is_causal: bool
    scale: float

    def scores(self, query: Array, key: Array, bias: Array, row: Array, column: Array) -> Array:
        scores = _product(query, key.T) * self.scale + bias
        if not self.is_causal:
            return scores
        rows = row * self.queries + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
        columns = column * self.keys + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        return jnp.where(columns <= rows, scores, -jnp.inf)

    def columns(self, row: Array, length: int) -> Any:
        """Return how many blocks of keys a block of queries can see."""
        count = length // self.keys
        return jnp.minimum(count, ((row + 1) * self.queries - 1) // self.keys + 1) if self.is_causal else count


def _product(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(jnp.float32), right.astype(jnp.float32), precision=lax.Precision.HIGHEST)


def _forward_kernel(tiles: _Tiles, *refs: Any) -> None:
    query_ref, key_ref, value_ref, bias_ref, out_ref, largest_ref, total_ref = refs
    row, query = pl.program_id(2), query_ref[...]

    def step(column: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, largest, total = state
        keys = pl.ds(column * tiles.keys, tiles.keys)
        scores = tiles.scores(query, key_ref[keys, :], bias_ref[:, keys], row, column)
        new_largest = jnp.maximum(largest, scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
        weighted = weighted * decay + _product(weights, value_ref[keys, :])
        return weighted, new_largest, total * decay + weights.sum(1, keepdims=True)

    zeros = jnp.zeros((tiles.queries, 1), jnp.float32)
    start = jnp.zeros(out_ref.shape, jnp.float32), zeros + jnp.finfo(jnp.float32).min, zeros
    weighted, largest, total = lax.fori_loop(0, tiles.columns(row, key_ref.shape[0]), step, start)
    total = jnp.where(total == 0, 1, total)
    # The two stay apart: added to a mask's huge negative number, the log of the total would be lost.
    out_ref[...], largest_ref[...], total_ref[...] = (weighted / total).astype(out_ref.dtype), largest, total


def _block_gradients(tiles: _Tiles, refs: Any, queries: Any, keys: Any, row: Array, column: Array) -> Any:
    """Return one block's attention weights, and the gradient of its products of queries and keys."""
    query_ref, key_ref, value_ref, bias_ref, grad_ref, largest_ref, total_ref, along_ref = refs
    bias = bias_ref[queries if bias_ref.shape[0] > 1 else slice(None), keys]
    scores = tiles.scores(query_ref[queries, :], key_ref[keys, :], bias, row, column)
    weights = jnp.exp(scores - largest_ref[queries, :]) / total_ref[queries, :]
    weights_grad = _product(grad_ref[queries, :], value_ref[keys, :].T)
    return weights, weights * (weights_grad - along_ref[queries, :]) * tiles.scale


def _query_kernel(tiles: _Tiles, *refs: Any) -> None:
    *inputs, out_ref = refs
    row, key_ref = pl.program_id(2), inputs[1]

    def step(column: Array, total: Array) -> Array:
        keys = pl.ds(column * tiles.keys, tiles.keys)
        return total + _product(_block_gradients(tiles, inputs, slice(None), keys, row, column)[1], key_ref[keys, :])

    start = jnp.zeros(out_ref.shape, jnp.float32)
    out_ref[...] = lax.fori_loop(0, tiles.columns(row, key_ref.shape[0]), step, start).astype(out_ref.dtype)


def _key_value_kernel(tiles: _Tiles, *refs: Any) -> None:
    *inputs, key_out_ref, value_out_ref = refs
    column, query_ref, grad_ref = pl.program_id(2), inputs[0], inputs[4]

    def step(row: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        queries = pl.ds(row * tiles.queries, tiles.queries)
        weights, products_grad = _block_gradients(tiles, inputs, queries, slice(None), row, column)
        key_part = _product(products_grad.T, query_ref[queries, :])
        return totals[0] + key_part, totals[1] + _product(weights.T, grad_ref[queries, :])

    first = column * tiles.keys // tiles.queries if tiles.is_causal else 0
    start = jnp.zeros(key_out_ref.shape, jnp.float32), jnp.zeros(value_out_ref.shape, jnp.float32)
    key_grad, value_grad = lax.fori_loop(first, query_ref.shape[0] // tiles.queries, step, start)
    key_out_ref[...], value_out_ref[...] = key_grad.astype(key_out_ref.dtype), value_grad.astype(value_out_ref.dtype)


def _spec(array: Any, axis: int | None, block: int) -> pl.BlockSpec:
    """Return one head of `array`, and along `axis` one block of it. A dimension of size one is shared."""
    is_cut = [at == axis and array.shape[at] > 1 for at in (2, 3)]

    def index(batch: Array, head: Array, step: Array) -> tuple[Any, ...]:
        outer = [place if size > 1 else 0 for place, size in zip((batch, head), array.shape)]
        return *outer, *(step if cut else 0 for cut in is_cut)

    return pl.BlockSpec((None, None, *(block if cut else size for cut, size in zip(is_cut, array.shape[2:]))), index)


def _launch(kernel: Any, tiles: _Tiles, inputs: list[Array], outputs: list[Any], by_keys: bool = False) -> list[Array]:
    """Run `kernel` on each block of queries, or of keys. `inputs` are query, key, value, bias, and more by query."""
    block = tiles.keys if by_keys else tiles.queries
    axes = [None, 2, 2, 3] + [None] * 4 if by_keys else [2, None, None, 2] + [2] * 4
    return blocks.launch(
        functools.partial(kernel, tiles),
        grid=(*outputs[0].shape[:2], outputs[0].shape[2] // block),
        in_specs=[_spec(array, axis, block) for array, axis in zip(inputs, axes)],
        out_specs=[_spec(output, 2, block) for output in outputs],
        out_shape=outputs,
    )(*inputs)


def _tiled(query: Array, key: Array, value: Array, bias: Array, is_causal: bool, scale: float) -> Any:
    tiles = _Tiles(blocks.block_for(query.shape[2]), blocks.block_for(key.shape[2]), is_causal, scale)
    bias = blocks.padded(blocks.padded(bias, 2) if bias.shape[2] > 1 else bias, 3, -jnp.inf)
    return tiles, [*(blocks.padded(blocks.widened(array), 2) for array in (query, key, value)), bias]


def _backward(grads: Any, query: Array, key: Array, value: Array, *options: Any, output: Any) -> Any:
    tiles, inputs = _tiled(query, key, value, *options)
    grad, (out, largest, total) = grads[0], output
    along = jnp.sum(grad.astype(jnp.float32) * out.astype(jnp.float32), axis=3, keepdims=True)
    grad = blocks.widened(grad)
    # An infinite maximum gives the padding's queries no weights.
    inputs += [blocks.padded(array, 2, fill) for array, fill in ((grad, 0), (largest, jnp.inf), (total, 1), (along, 0))]
    (query_grad,) = _launch(_query_kernel, tiles, inputs, inputs[:1])
    key_grad, value_grad = _launch(_key_value_kernel, tiles, inputs, inputs[1:3], by_keys=True)
    return *map(blocks.trimmed, (query_grad, key_grad, value_grad), (query.shape, key.shape, value.shape)), None


@jax_op("torch_pjrt::pallas_attention", backward=_backward)
def _attend(
    query: Array, key: Array, value: Array, bias: Array, is_causal: bool, scale: float
) -> tuple[Array, Array, Array]:
    """Return the result, and for each query its largest score and its softmax's denominator."""
    tiles, inputs = _tiled(query, key, value, bias, is_causal, scale)
    rows = inputs[0].shape[:3]
    statistic = jax.ShapeDtypeStruct((*rows, 1), jnp.float32)
    outputs = [jax.ShapeDtypeStruct((*rows, inputs[2].shape[3]), query.dtype), statistic, statistic]
    out, largest, total = (array[:, :, : query.shape[2]] for array in _launch(_forward_kernel, tiles, inputs, outputs))
    return out[..., : value.shape[3]], largest, total
