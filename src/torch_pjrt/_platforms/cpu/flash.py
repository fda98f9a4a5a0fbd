"""torch's own flash attention for the CPU, called from the program."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_pjrt._lowering.attention.kernels import Kernel
from torch_pjrt._lowering.attention.tiles import logsumexp
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.dtypes import opmath
from torch_pjrt._platforms.cpu import choices, library
from torch_pjrt._platforms.cpu.library import Call, Element, View

LEAST_FLOPS = 4 * choices.LEAST_MULTIPLICATIONS  # from here on, its two products would each be a call
LEAST_ROWS = 256  # of a piece: with fewer queries, the kernel works in smaller blocks
_LARGEST_BOOLEAN_MASK = 1 << 24  # the kernel needs it as floats, and skips nothing that it hides
_PIECES_OF_A_THREAD = 4  # they even out the load, and each holds its results twice for a while
_SWAP, _ALL = (0, 2, 1, 3), slice(None)
aten = torch.ops.aten


class CpuFlash(Kernel):
    TAKES_MASKS, PADDING, LOSES_TOTALS = True, None, True
    either = staticmethod(library.either)

    def serves(self, query: Any, key: Any, value: Any, mask: Any = None, *, is_causal: bool, scale: float) -> bool:
        return (
            library.serves()
            and query.shape[3] == value.shape[3]
            and _flops(query, key) >= LEAST_FLOPS
            and (mask is None or mask.dtype != bool or mask.size <= _LARGEST_BOOLEAN_MASK)
        )

    def forward(self, query: Array, key: Array, value: Array, *mask: Array, **options: Any) -> list[Array]:
        statistic = Spec(query.shape[:3], opmath(query.dtype))
        kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
        if query.shape[2] == 1 and not options["is_causal"] and opmath(query.dtype) == np.float32:
            kernel = torch.ops.torch_pjrt.attend_one_query.default
        operands = [query, *_enough_heads(query, key, value)]
        out, largest = _run(kernel, operands, mask, [Spec(query.shape, query.dtype), statistic], **options)
        return [out, largest, jnp.ones_like(largest)]

    def backward(
        self,
        grad: Array,
        results: Sequence[Array],
        query: Array,
        key: Array,
        value: Array,
        *mask: Array,
        **options: Any,
    ) -> list[Array]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        out, largest, total = results
        if mask and mask[0].dtype != bool:  # the total could be lost in the logarithm, so it goes into the gradient
            grad = (grad / jnp.where(total == 0, 1, total)[..., None]).astype(grad.dtype)
            total = jnp.minimum(total, 1)
        operands = [grad, query, *_enough_heads(query, key, value), out, logsumexp(largest, total)]
        query_grad, *others = _run(kernel, operands, mask, [Spec(x.shape, x.dtype) for x in operands[1:4]], **options)
        return [query_grad, *(x.reshape(*key.shape[:2], -1, *key.shape[2:]).sum(2) for x in others)]


def _flops(query: Any, key: Any) -> int:
    return 4 * query.size * key.shape[2]


def _enough_heads(query: Array, key: Array, value: Array) -> list[Array]:
    """Threads share out the keys' heads, so too few of those are repeated."""
    is_enough = key.shape[0] * key.shape[1] >= library.piece_count(_flops(query, key))
    return [x if is_enough else jnp.repeat(x, query.shape[1] // key.shape[1], 1) for x in (key, value)]


def _run(
    kernel: Any,
    operands: list[Array],
    masks: Sequence[Array],
    results: list[Spec],
    is_causal: bool,
    scale: float,
    lengths: Array | None = None,
) -> list[Array]:
    """`lengths` are the true numbers of queries and of keys, if either has padding."""
    is_forward = len(operands) == 3
    query, key = operands[:2] if is_forward else operands[1:3]
    masks = [jnp.where(m, 0, -np.inf).astype(query.dtype) if m.dtype == bool else m for m in masks]
    masks = [m.astype(query.dtype) if query.dtype == np.float64 else m for m in masks]

    def is_by_position(x: Any) -> bool:
        """A model's projections keep the heads of one position together. A cache of earlier keys does not."""
        return len(x.shape) == 4 and x.shape[2] == query.shape[2]

    def pieces(*views: View) -> Iterator[Call]:
        given, made = views[len(masks) :][: len(operands)], views[-len(results) :]
        queries, keys = (None if lengths is None else Element(views[-len(results) - 1], axis) for axis in range(2))
        given, made = (
            tuple(view.permute(*_SWAP) if is_by_position(x) else view for view, x in zip(each, arrays))
            for each, arrays in ((given, operands), (made, results))
        )
        for batch, heads, rows in _cuts(query, key, cuts_rows=is_forward and not is_causal):
            part = functools.partial(_part, batch=batch, heads=heads, key_heads=key.shape[1])
            # Rows are cut only in a forward pass, where one of padding spoils no other.
            own = queries if rows == _ALL else None
            ends, result_ends = (
                ([own, keys, keys], [own] * 2) if is_forward else ([own, own, keys, keys, own, own], [own, keys, keys])
            )
            mask = _up_to(_up_to(part(views[0], rows), own), keys, dim=3) if masks else None
            inputs = list(map(_up_to, [part(given[0], rows), *(part(view, _ALL) for view in given[1:])], ends))
            into = list(map(_up_to, [part(view, rows) for view in made], result_ends))
            yield Call(kernel, *inputs, 0.0, is_causal, attn_mask=mask, scale=scale, into=into)

    arrays = [x.transpose(_SWAP) if is_by_position(x) else x for x in operands]
    specs = [Spec(tuple(x.shape[axis] for axis in _SWAP), x.dtype) if is_by_position(x) else x for x in results]
    made = library.run(pieces, [*masks, *arrays, *([] if lengths is None else [lengths])], specs)
    return [x.transpose(_SWAP) if is_by_position(spec) else x for x, spec in zip(made, results)]


def _up_to(part: Any, end: Element | None, dim: int = 2) -> Any:
    return part if end is None else Call(aten.slice.Tensor, part, dim, 0, end)


def _cuts(query: Array, key: Array, cuts_rows: bool) -> Iterator[tuple[slice, slice, slice]]:
    """Yield cuts of the batch, the keys' heads and the queries. Causality and the keys' gradients need all queries."""
    flops = _flops(query, key)
    threads = library.piece_count(flops)
    count = threads * max(1, min(_PIECES_OF_A_THREAD, int(flops / threads / library.LEAST_FLOPS_OF_A_PIECE)))
    batches = library.cut(query.shape[0], count)
    heads = library.cut(key.shape[1], -(-count // len(batches)))
    rest = -(-count // (len(batches) * len(heads)))
    rows = library.cut(query.shape[2], rest if cuts_rows else 1, LEAST_ROWS)
    return itertools.product(batches, heads, rows if len(rows) > 1 else [_ALL])


def _part(view: View, rows: slice, batch: slice, heads: slice, key_heads: int) -> View:
    """An axis of size one is shared."""
    group = view.shape[1] // key_heads
    parts = batch, slice(heads.start * group, heads.stop * group), rows
    return view[tuple(_ALL if size == 1 else part for size, part in zip(view.shape, parts))]
