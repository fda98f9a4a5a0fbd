"""Matrix products by oneDNN or BLAS, where `choices` prefers them to XLA's."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.dtypes import FLOAT32, convert, opmath
from torch_pjrt._lowering.linalg.narrow import Narrow
from torch_pjrt._platforms.cpu import choices, library, weight_products
from torch_pjrt._platforms.cpu.library import Call, View

aten = torch.ops.aten
_MULTIPLES = (1, 8, 16, 16)  # at which the batch, the rows, the inner axis and the columns are cut


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    bias: Array | None = None,
) -> Array:
    """`lax.dot_general` in its best form. Half precision is summed in float32, and rounded once `bias` is added.

    An operand is not copied if, in memory, its batch axes come first, and its contracted axes next or last.
    """
    dtype = np.dtype(preferred_element_type or lhs.dtype)
    is_half = opmath(lhs.dtype) != lhs.dtype

    def plain(lhs: Array, rhs: Array, bias: Array | None = None) -> list[Array]:
        total = _by_xla(lhs, rhs, dimension_numbers, precision, opmath(dtype))
        return [convert(total if bias is None else total + convert(bias, total.dtype), dtype)]

    operands = [lhs, rhs] if bias is None else [lhs, rhs, bias]
    if not library.serves(*operands) or lhs.dtype != rhs.dtype or not opmath(lhs.dtype) == opmath(dtype) == FLOAT32:
        return plain(*operands)[0]
    left, right = (Axes(x.shape, *axes) for x, axes in zip((lhs, rhs), zip(*dimension_numbers)))
    sizes = (left.size(left.batch), left.size(left.free), left.size(left.inner), right.size(right.free))
    # The libraries give half precision only as they get it.
    working = dtype if is_half and dtype == lhs.dtype and choices.onednn_takes(dtype) else FLOAT32
    shape = (*(lhs.shape[axis] for axis in left.batch + left.free), *(rhs.shape[axis] for axis in right.free))

    form = choices.for_product(working, *sizes)
    is_plain = lhs.ndim == rhs.ndim == 2 and lhs.dtype == FLOAT32
    if form == "onednn" and is_plain and choices.is_too_quick_for_onednn(*sizes[1:]):
        form = "xla"
    has_few_rows = rhs.dtype in weight_products.FORMATS and choices.is_bound_by_weight(*sizes)
    if form == "xla" and not has_few_rows:
        return plain(*operands)[0]

    def by_library(lhs: Array, rhs: Array, bias: Array | None = None) -> list[Array]:
        if (total := with_stored_weight(lhs, rhs, left, right, form, working, bias)) is not None:
            return [convert(total, dtype).reshape(shape)]
        a, b = convert(left.grouped(lhs), working), convert(right.grouped(rhs), working)
        transposed = (not left.is_inner_last(lhs), right.is_inner_last(rhs))
        if working == FLOAT32:
            total = _multiply(form, sizes, shape, transposed, a, b)
            return [convert(total if bias is None else total + convert(bias, FLOAT32), dtype)]
        addends = [] if bias is None else [_as_matrices(convert(bias, dtype), shape, sizes)]
        return [_multiply(form, sizes, shape, transposed, a, b, *addends)]

    return library.either(by_library, plain, operands, [Spec(shape, dtype)])[0]


def with_stored_weight(
    lhs: Array,
    rhs: Array,
    left: "Axes",
    right: "Axes",
    form: choices.ProductForm,
    working: np.dtype,
    bias: Array | None,
) -> Array | None:
    """Return the product as a matrix, if it is quickest with `rhs` read as stored. A library would use `working`."""
    sizes = left.size(left.batch), left.size(left.free), left.size(left.inner), right.size(right.free)
    (batch, rows, inner, columns), is_inner_last = sizes, right.is_inner_last(rhs)
    narrow, stored = library.narrow_form(rhs), right.grouped(rhs)
    if batch > 1 or rhs.dtype not in weight_products.FORMATS or (bias is not None and bias.ndim > 2):
        return None
    is_in_order = library.memory_order(rhs) == (right.free + right.inner if is_inner_last else right.inner + right.free)
    matrix = (columns, inner) if is_inner_last else (inner, columns)
    weight = weight_products.Weight.of(narrow, *matrix) if narrow is not None and is_in_order else None
    is_narrow = weight is not None or rhs.dtype != working
    weight = weight or weight_products.Weight.of(Narrow(stored), *matrix)
    assert weight is not None
    x = lax.transpose(lhs, left.batch + left.free + left.inner).reshape(rows, inner)
    if choices.is_bound_by_weight(*sizes) and (
        form == "xla" or choices.suits_own_loops(is_narrow, rows, is_inner_last)
    ):
        total = weight_products.by_own_loops(x, weight, sums_rows=not is_inner_last)
    elif not (is_narrow and is_inner_last and inner * columns >= choices.LEAST_ELEMENTS_OF_A_WEIGHT):
        return None
    elif bias is not None and working != FLOAT32:
        return weight_products.by_panels(
            x, weight, form, jnp.atleast_2d(jnp.broadcast_to(convert(bias, working), (*bias.shape[:-1], columns)))
        )
    else:
        total = weight_products.by_panels(convert(x, working), weight, form)
    return total if bias is None else total + convert(bias, FLOAT32)


def integer_product(a: Array, b: Array) -> Array:
    """Return the product of two matrices of int8, in int32. XLA would write both out in that width."""

    def plain(a: Array, b: Array) -> list[Array]:
        return [jnp.matmul(a, b, preferred_element_type=np.int32)]

    def by_library(a: Array, b: Array) -> list[Array]:
        is_transposed = library.memory_order(b) == (1, 0)
        parts = library.cut(
            b.shape[1], library.piece_count(library.cost(a.size * b.shape[1], b.size)) if is_transposed else 1, 16
        )

        def pieces(x: View, y: View, out: View) -> Iterator[Call]:
            y = y.permute(1, 0) if is_transposed else y
            return (Call(aten._int_mm.default, x, y[:, part], into=[out[:, part]]) for part in parts)

        return list(library.run(pieces, [a, b.T if is_transposed else b], [result]))

    result = Spec((a.shape[0], b.shape[1]), np.dtype(np.int32))
    if not (library.serves(a, b) and a.dtype == b.dtype == np.int8 and choices.takes_integers(a.size * b.shape[1])):
        return plain(a, b)[0]
    return library.either(by_library, plain, [a, b], [result])[0]


def _by_xla(lhs: Array, rhs: Array, dimension_numbers: Any, precision: Any, dtype: np.dtype) -> Array:
    """XLA adds up a row times a column one term at a time, which loses three digits over a million terms."""
    left, right = (Axes(x.shape, *axes) for x, axes in zip((lhs, rhs), zip(*dimension_numbers)))
    if not (left.size(left.free) == 1 and right.size(right.free) == 1):
        return lax.dot_general(lhs, rhs, dimension_numbers, precision, dtype)
    a, b = (
        lax.squeeze(lax.transpose(convert(x, dtype), axes.free + axes.batch + axes.inner), range(len(axes.free)))
        for x, axes in ((lhs, left), (rhs, right))
    )
    total = (a * b).sum(tuple(range(len(left.batch), a.ndim)))
    return total.reshape(*total.shape, *[1] * (len(left.free) + len(right.free)))


class Axes:
    """The roles of one operand's axes."""

    def __init__(self, shape: Sequence[int], inner: Sequence[int], batch: Sequence[int]) -> None:
        self.shape, self.inner, self.batch = shape, tuple(inner), tuple(batch)
        self.free = tuple(axis for axis in range(len(shape)) if axis not in self.inner + self.batch)

    def is_inner_last(self, x: Array) -> bool:
        return library.memory_order(x)[-1] not in self.free

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def grouped(self, x: Array) -> Array:
        """Return `x` with its batch axes first. Of the other two roles, the last in memory stays last."""
        return lax.transpose(
            x, self.batch + (self.free + self.inner if self.is_inner_last(x) else self.inner + self.free)
        )


def as_matrices(views: Sequence[View], sizes: Sequence[int], transposed: Sequence[bool]) -> list[View]:
    """Return the two grouped operands with three axes. XLA would make a copy for a reshape that follows another."""
    batch, rows, inner, columns = sizes
    return [
        x.view(batch, width, height).permute(0, 2, 1) if is_transposed else x.view(batch, height, width)
        for x, is_transposed, (height, width) in zip(views, transposed, [(rows, inner), (inner, columns)])
    ]


def _as_matrices(bias: Array, shape: tuple[int, ...], sizes: Sequence[int]) -> Array:
    batch, rows, _, columns = sizes
    if bias.shape[-1:] == (bias.size,) == (columns,) == shape[-1:]:
        return bias.reshape(1, 1, columns)
    return jnp.broadcast_to(bias, shape).reshape(batch, rows, columns)


def _multiply(
    form: choices.ProductForm,
    sizes: tuple[int, ...],
    shape: tuple[int, ...],
    transposed: Sequence[bool],
    *operands: Array,
) -> Array:
    batch, rows, _, columns = sizes
    dtype = operands[0].dtype
    batches, heights, depths, widths = cheapest_parts(form, sizes, transposed, cuts_inner=dtype == FLOAT32)

    def pieces(*views: View) -> Iterator[Call]:
        a, b = as_matrices(views, sizes, transposed)
        addends, out = views[2:-1], views[-1].view(len(depths), batch, rows, columns)
        for some, down, (term, inner), across in itertools.product(batches, heights, enumerate(depths), widths):
            matrices = some.start if some.stop - some.start == 1 else some
            x, y, target = a[matrices, down, inner], b[matrices, inner, across], out[term, matrices, down, across]
            if form == "blas":
                yield Call(aten.mm.out if len(x.shape) == 2 else aten.bmm.out, x, y, out=target)
                continue
            addend = [each.expand(batch, rows, columns)[matrices, down, across] for each in addends]
            start = Call(aten.copy_.default, target, *addend) if addend else target
            yield Call(torch.ops.torch_pjrt.onednn_product.default, _dense(x), _dense(y), start, bool(addend))

    if len(depths) == 1:
        return library.run(pieces, operands, [Spec(shape, dtype)])[0]
    (terms,) = library.run(pieces, operands, [Spec((len(depths), *shape), dtype)])
    return functools.reduce(lax.add, jnp.unstack(terms))


def _dense(x: View) -> View | Call:
    """torch would make a matrix with gaps row-major, which for a column-major one is a slow transposition."""
    return x if x.is_dense else Call(aten.clone.default, x)


def cheapest_parts(
    form: choices.ProductForm, sizes: tuple[int, ...], transposed: Sequence[bool], cuts_inner: bool
) -> list[list[slice]]:
    """Return the cuts of the batch, rows, inner axis and columns for which the largest piece ends soonest."""
    a_is_transposed, b_is_transposed = transposed

    def cost(parts: Sequence[Sequence[slice]]) -> float:
        batch, rows, inner, columns = map(library.longest, parts)
        _, cuts_rows, terms, cuts_columns = (len(each) - 1 for each in parts)
        # Cutting an operand's last axis leaves gaps, and torch gives oneDNN a copy without them.
        copies_a = form == "onednn" and rows > 1 and (cuts_rows if a_is_transposed else terms) > 0
        copies_b = form == "onednn" and columns > 1 and (terms if b_is_transposed else cuts_columns) > 0
        moved = rows * inner * (1 + 2 * copies_a) + inner * columns * (1 + 2 * copies_b)
        return library.cost(2 * batch * rows * inner * columns, batch * (moved + rows * columns * (3 if terms else 1)))

    count = library.piece_count(cost([[slice(0, size)] for size in sizes]))
    grids = (grid for grid in library.grids(count, 4) if cuts_inner or grid[2] == 1)
    return min((list(map(library.cut, sizes, grid, _MULTIPLES)) for grid in grids), key=cost)
