"""Products of padded matrices. A library is told the true sizes as the program runs, so the padding costs nothing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.dtypes import FLOAT32
from torch_pjrt._platforms.cpu import choices, library, products
from torch_pjrt._platforms.cpu.library import Call, Element, View

aten = torch.ops.aten


def are_served() -> bool:
    return library.serves() and choices.onednn_takes(FLOAT32)


def product(
    lhs: Array, rhs: Array, summed: tuple[int, int], dim: int, factors: Sequence[tuple[Any, int]], precision: Any
) -> Array | None:
    left, right = (products.Axes(x.shape, [axis], []) for x, axis in zip((lhs, rhs), summed))
    sizes = (1, left.size(left.free), left.size(left.inner), right.size(right.free))
    if not library.serves(lhs, rhs) or lhs.dtype != FLOAT32 or (form := choices.for_product(FLOAT32, *sizes)) == "xla":
        return None
    if form == "onednn" and math.prod(sizes) < choices.LEAST_MULTIPLICATIONS_AT_ANY_SIZE:
        return None
    if dim != summed[0] and choices.is_bound_by_weight(*sizes):  # so few rows of padding cost little
        return None
    bounds, is_summed = [bound for _, bound in factors], dim == summed[0]

    def portable(lhs: Array, rhs: Array, true_sizes: Array) -> list[Array]:
        if is_summed:
            is_real = (jnp.indices(bounds).reshape(len(bounds), -1) < true_sizes[:, None]).all(0)
            lhs, rhs = (jnp.where(jnp.expand_dims(is_real, 1 - axis), x, 0) for x, axis in zip((lhs, rhs), summed))
        return [lax.dot_general(lhs, rhs, ((summed[:1], summed[1:]), ((), ())), precision)]

    def by_library(lhs: Array, rhs: Array, true_sizes: Array) -> list[Array]:
        if not is_summed and library.narrow_form(rhs) is not None:  # a wide copy would cost more than the padding
            total = products.with_stored_weight(lhs, rhs, left, right, form, FLOAT32, None)
            if total is not None:
                return [total]
        transposed = (not left.is_inner_last(lhs), right.is_inner_last(rhs))
        return [
            _multiply(form, sizes, transposed, bounds, is_summed, left.grouped(lhs), right.grouped(rhs), true_sizes)
        ]

    true_sizes = jnp.stack([jnp.asarray(size, np.int32) for size, _ in factors])
    return library.either(by_library, portable, [lhs, rhs, true_sizes], [Spec(sizes[1::2], FLOAT32)])[0]


def _multiply(
    form: choices.ProductForm,
    sizes: tuple[int, ...],
    transposed: Sequence[bool],
    bounds: Sequence[int],
    is_summed: bool,
    *operands: Array,
) -> Array:
    _, heights, depths, widths = products.cheapest_parts(form, sizes, transposed, cuts_inner=True)
    count, longest = len(depths if is_summed else heights), int(np.argmax(bounds))
    *matrices, true_sizes = operands
    # The threads share the true part of the longest factor evenly. After the sizes come the edges of their shares.
    numbers = jnp.concatenate([true_sizes, true_sizes[longest] * np.arange(count + 1, dtype=np.int32) // count])

    def pieces(a: View, b: View, numbers: View, out: View) -> Iterator[Call]:
        def real_part(matrix: View, dim: int, share: int) -> Any:
            """Return the part that is not padding, with an axis for each factor."""
            part: Any = matrix.unflatten(dim, bounds)
            for factor in range(len(bounds)):
                edges = [Element(numbers, len(bounds) + share + side) for side in (0, 1)]
                ends = edges if factor == longest else [0, Element(numbers, factor)]
                part = Call(aten.slice.Tensor, part, dim + factor, *ends)
            return part

        def operand(stored: View, is_transposed: bool, cuts: list[slice], dim: int | None, share: int) -> Any:
            """Its rows are joined in the order that they have in memory, where a copy is quick."""
            if dim is not None:
                cuts[dim] = slice(None)
            matrix: Any = stored[tuple(cuts[:: -1 if is_transposed else 1])]
            if dim is not None:
                dim ^= is_transposed
                matrix = Call(aten.flatten.using_ints, real_part(matrix, dim, share), dim, dim + len(bounds) - 1)
            return Call(aten.t.default, matrix) if is_transposed else matrix

        for (row, down), (term, inner), across in itertools.product(enumerate(heights), enumerate(depths), widths):
            x = operand(a, transposed[0], [down, inner], int(is_summed), term if is_summed else row)
            y = operand(b, transposed[1], [inner, across], 0 if is_summed else None, term)
            target = out[term, down, across] if is_summed else real_part(out[term, :, across], 0, row)
            yield Call(torch.ops.torch_pjrt.product_of_any_size.default, x, y, target, form == "onednn")

    (terms,) = library.run(pieces, [*matrices, numbers], [Spec((len(depths), *sizes[1::2]), FLOAT32)])
    return sum(jnp.unstack(terms)[1:], terms[0])
