"""Products that read a weight once, at its stored width. `_shim/csrc/weight_products.cpp` is the other half.

With few rows, a product takes as long as its weight takes to read, and the libraries would first copy that into their
own order. So the shim's own loops do it. With many, a library gets the weight a panel at a time, as that is made wide.
"""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.dtypes import FLOAT32, convert
from torch_pjrt._lowering.linalg.narrow import Narrow, Packing
from torch_pjrt._platforms.cpu import choices, library, threads
from torch_pjrt._platforms.cpu.library import Call, View
from torch_pjrt._shim import native

CALL = "torch_pjrt_weight_product"
jax.ffi.register_ffi_target(CALL, jax.ffi.pycapsule(ctypes.CDLL(native.__file__)[CALL]), platform="cpu")

_STORED = (np.float32, jnp.bfloat16, np.float16, np.int8, np.uint8, jnp.float8_e4m3fn, jnp.float8_e5m2)
FORMATS = list(map(np.dtype, _STORED))  # in the order of `Format` in widening.h
_ELEMENTS_OF_A_PIECE = 1 << 15
_ELEMENTS_OF_A_PANEL, _FEWEST_ROWS_OF_A_PANEL = 1 << 17, 128  # the library copies the other operand for each panel
_MOST_TERMS_IN_TURN = 1024  # a longer sum would lose digits


class Weight(NamedTuple):
    """A matrix, as it lies in memory."""

    rows: int
    length: int
    parts: list[Array]
    layout: list[int]  # `Weight::Layout` in weights.h

    @classmethod
    def of(cls, narrow: Narrow, rows: int, length: int) -> "Weight | None":
        """Return None for one that the shim cannot read, such as one whose groups run across its rows."""
        encoding, group = narrow.encoding, min(narrow.encoding.group, length)
        packing = encoding.packing
        dtype = narrow.stored.dtype if packing == Packing.NONE else np.dtype(np.uint8)
        if dtype not in FORMATS:
            return None
        if (group and (length % group or encoding.group % group)) or (
            packing == Packing.HALVES and (rows % 2 or length % 16)
        ):
            return None
        offsets = -narrow.offsets.astype(FLOAT32) if encoding.subtracts_offsets else narrow.offsets
        numbers = [
            x if x is None or x.dtype in FORMATS else convert(x, FLOAT32)
            for x in (narrow.zeros, narrow.scales, offsets)
        ]
        if encoding.group > length:
            numbers = [x if x is None else jnp.repeat(x.ravel(), encoding.group // length) for x in numbers]
        formats = [-1 if x is None else FORMATS.index(x.dtype) for x in numbers]
        layout = [
            rows,
            length,
            FORMATS.index(dtype),
            packing,
            encoding.tiles,
            group,
            encoding.rounds_scaled,
            encoding.rounds_sum,
            *formats,
        ]
        return cls(rows, length, [narrow.stored, *(x for x in numbers if x is not None)], list(map(int, layout)))


def by_own_loops(x: Array, weight: Weight, sums_rows: bool) -> Array:
    """Return `x @ weight` if it sums the weight's rows, or else `x @ weight.T`, in float32."""
    pieces = -(-weight.rows * weight.length // _ELEMENTS_OF_A_PIECE)
    if sums_rows:  # each piece then gives a term of every result
        pieces = max(min(pieces, 2 * threads.count()), weight.rows // _MOST_TERMS_IN_TURN)
    shape = (pieces, len(x), weight.length) if sums_rows else (len(x), weight.rows)
    call = jax.ffi.ffi_call(CALL, jax.ShapeDtypeStruct(shape, FLOAT32))
    total = call(
        convert(x, FLOAT32), *weight.parts, settings=np.array([len(x), sums_rows, pieces, *weight.layout], np.int64)
    )
    return total.sum(0) if sums_rows else total


def by_panels(x: Array, weight: Weight, form: choices.ProductForm, bias: Array | None = None) -> Array:
    """Return `x @ weight.T + bias` in the dtype of `x`, which holds the weight's values exactly."""
    height = max(_ELEMENTS_OF_A_PANEL // weight.length, _FEWEST_ROWS_OF_A_PANEL, len(x) // 2)
    panels = library.cut(weight.rows, threads.count() * -(-weight.rows // (height * threads.count())), 16)

    def pieces(a: View, *views: View) -> Iterator[Call]:
        parts, addends, out = views[: len(weight.parts)], views[len(weight.parts) : -1], views[-1]
        for rows in panels:
            wide = Call(
                torch.ops.torch_pjrt.widened_rows.default,
                parts,
                weight.layout,
                rows.start,
                rows.stop,
                x.dtype != FLOAT32,
            )
            b, target = Call(torch.ops.aten.t.default, wide), out[:, rows]
            if form == "blas":
                yield Call(torch.ops.aten.mm.out, a, b, out=target)
                continue
            start = Call(torch.ops.aten.copy_.default, target, addends[0][:, rows]) if addends else target
            yield Call(torch.ops.torch_pjrt.onednn_product.default, a, b, start, bool(addends))

    addends = [] if bias is None else [bias]
    return library.run(pieces, [x, *weight.parts, *addends], [Spec((len(x), weight.rows), x.dtype)])[0]
