"""torch's own flash attention for the CPU, called from the program."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_pjrt._lowering.attention.tiles import logsumexp
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.cpu import library
from torch_pjrt._lowering.cpu.library import Call, View
from torch_pjrt._lowering.dtypes import opmath

TAKES_MASKS = True
LEAST_FLOPS = 1e6  # for less, a call costs more than it saves
LEAST_ROWS = 256  # of a piece: with fewer queries, the kernel works in smaller blocks
_LARGEST_BOOLEAN_MASK = 1 << 24  # the kernel needs it as floats, and skips nothing that it hides
_PIECES_OF_A_THREAD = 4  # they even out the load, and each holds its results twice for a while
_SWAP, _ALL = (0, 2, 1, 3), slice(None)
aten = torch.ops.aten
either = library.either


def serves(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float) -> bool:
    return (
        library.serves()
        and query.shape[3] == value.shape[3]
        and _flops(query, key) >= LEAST_FLOPS
        and (mask is None or mask.dtype != bool or mask.size <= _LARGEST_BOOLEAN_MASK)
    )


def forward(query: Array, key: Array, value: Array, *mask: Array, is_causal: bool, scale: float) -> list[Array]:
    statistic = Spec(query.shape[:3], opmath(query.dtype))
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    operands = [query, *_enough_heads(query, key, value)]
    out, largest = _run(kernel, operands, mask, [Spec(query.shape, query.dtype), statistic], is_causal, scale)
    return [out, largest, jnp.ones_like(largest)]


def backward(
    grad: Array, results: Sequence[Array], query: Array, key: Array, value: Array, *mask: Array, **options: Any
) -> list[Array]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    operands = [grad, query, *_enough_heads(query, key, value), results[0], logsumexp(*results[1:])]
    query_grad, *others = _run(kernel, operands, mask, [Spec(x.shape, x.dtype) for x in operands[1:4]], **options)
    return [query_grad, *(x.reshape(*key.shape[:2], -1, *key.shape[2:]).sum(2) for x in others)]


def _flops(query: Any, key: Any) -> int:
    return 4 * query.size * key.shape[2]


def _enough_heads(query: Array, key: Array, value: Array) -> list[Array]:
    """Threads share out the keys' heads, so too few of those are repeated."""
    is_enough = key.shape[0] * key.shape[1] >= library.piece_count(_flops(query, key))
    return [x if is_enough else jnp.repeat(x, query.shape[1] // key.shape[1], 1) for x in (key, value)]


def _run(
    kernel: Any, operands: list[Array], masks: Sequence[Array], results: list[Spec], is_causal: bool, scale: float
) -> list[Array]:
    is_forward = len(operands) == 3
    query, key = operands[:2] if is_forward else operands[1:3]
    masks = [jnp.where(m, 0, -np.inf).astype(query.dtype) if m.dtype == bool else m for m in masks]
    masks = [m.astype(query.dtype) if query.dtype == np.float64 else m for m in masks]

    def is_by_position(x: Any) -> bool:
        """A model's projections keep the heads of one position together. A cache of earlier keys does not."""
        return len(x.shape) == 4 and x.shape[2] == query.shape[2]

    def pieces(*views: View) -> Iterator[Call]:
        given, made = views[len(masks) :][: len(operands)], views[len(masks) + len(operands) :]
        given, made = (
            tuple(view.permute(*_SWAP) if is_by_position(x) else view for view, x in zip(each, arrays))
            for each, arrays in ((given, operands), (made, results))
        )
        for batch, heads, rows in _cuts(query, key, cuts_rows=is_forward and not is_causal):
            part = functools.partial(_part, batch=batch, heads=heads, key_heads=key.shape[1])
            mask = part(views[0], rows) if masks else None
            inputs = [part(given[0], rows), *(part(view, _ALL) for view in given[1:])]
            into = [part(view, rows) for view in made]
            yield Call(kernel, *inputs, 0.0, is_causal, attn_mask=mask, scale=scale, into=into)

    arrays = [x.transpose(_SWAP) if is_by_position(x) else x for x in operands]
    specs = [Spec(tuple(x.shape[axis] for axis in _SWAP), x.dtype) if is_by_position(x) else x for x in results]
    made = library.run(pieces, [*masks, *arrays], specs)
    return [x.transpose(_SWAP) if is_by_position(spec) else x for x, spec in zip(made, results)]


def _cuts(query: Array, key: Array, cuts_rows: bool) -> Iterator[tuple[slice, slice, slice]]:
    """Of the batch, the keys' heads and the queries. Causality and the keys' gradients need all queries together."""
    flops = _flops(query, key)
    threads = library.piece_count(flops)
    count = threads * max(1, min(_PIECES_OF_A_THREAD, int(flops / threads / library.LEAST_FLOPS_OF_A_PIECE)))
    batches = library.cut(query.shape[0], count)
    heads = library.cut(key.shape[1], -(-count // len(batches)))
    rest = -(-count // (len(batches) * len(heads)))
    return itertools.product(batches, heads, library.cut(query.shape[2], rest, LEAST_ROWS) if cuts_rows else [_ALL])


def _part(view: View, rows: slice, batch: slice, heads: slice, key_heads: int) -> View:
    """An axis of size one is shared."""
    group = view.shape[1] // key_heads
    parts = batch, slice(heads.start * group, heads.stop * group), rows
    return view[tuple(_ALL if size == 1 else part for size, part in zip(view.shape, parts))]
