"""The lowerings of `pjrt::attention` and its backward op: a library's kernel where one serves, or else plain XLA.

All forms give and take the same statistics, so the two passes need not choose alike.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.attention import blockwise, isolation
from torch_pjrt._lowering.attention.kernels import Kernel
from torch_pjrt._lowering.attention.masking import Masking
from torch_pjrt._lowering.attention.tiles import Attention, Saved
from torch_pjrt._lowering.context import Context, Spec
from torch_pjrt._lowering.dtypes import opmath
from torch_pjrt._runtime import client


class _LibraryCall(NamedTuple):
    kernel: Kernel
    operands: list[Array]  # at their bounds: queries, keys, values and perhaps a mask
    options: dict[str, Any]
    # For a kernel that is told the true lengths: the operands with the padding that it wants, and then those lengths.
    with_lengths: list[Array] | None


def forward(op: Context, query: Array, key: Array, value: Array, *options: Any) -> Sequence[Array]:
    masking, (scale, allows_library) = Masking(*options[:5]), options[5:]
    call = _library_call(query, key, value, masking, scale) if allows_library else None
    if call is None:
        attention = _in_xla(op, query, key, masking, scale)
        if masking.windows is None:
            return blockwise.forward(attention, query, key, value)[0]
        out, *statistics = blockwise.forward(attention, query, key, isolation.finite_part(value))[0]
        return [out + isolation.infinite_sums(value, masking.windows, query.shape[1]), *statistics]

    def portable(*operands: Array) -> Sequence[Array]:
        return forward(op, *_plain_arguments(operands, **call.options))

    rows, wide = query.shape[:3], opmath(query.dtype)
    results = [Spec((*rows, value.shape[3]), query.dtype), Spec(rows, wide), Spec(rows, wide)]
    return _either(call, functools.partial(call.kernel.forward, **call.options), portable, [], results)


def backward(op: Context, query: Array, key: Array, value: Array, *options: Any) -> Sequence[Array]:
    masking, (scale, allows_library, grad, results, mask_needs_grad) = Masking(*options[:5]), options[5:]
    call = _library_call(query, key, value, masking, scale) if allows_library and not mask_needs_grad else None
    if call is None:
        attention = _in_xla(op, query, key, masking, scale)
        return blockwise.backward(attention, Saved.of(query, grad, *results), key, value, options[:mask_needs_grad])

    def by_library(grad: Array, *rest: Array, **lengths: Array) -> Sequence[Array]:
        return call.kernel.backward(grad, rest[:3], *rest[3:], **call.options, **lengths)

    def portable(grad: Array, *rest: Array) -> Sequence[Array]:
        return backward(op, *_plain_arguments(rest[3:], **call.options), grad, rest[:3], False)

    if call.kernel.LOSES_TOTALS and masking.mask is not None and masking.mask.dtype != bool:
        results = [
            results[0],
            *blockwise.exact_statistics(_in_xla(op, query, key, masking, scale), query, key, *results[1:]),
        ]
    return _either(call, by_library, portable, [grad, *results], [Spec(x.shape, x.dtype) for x in (query, key, value)])


def _in_xla(op: Context, query: Array, key: Array, masking: Masking, scale: Any) -> Attention:
    if scale is None:
        width = query.shape[3]
        scale = (jnp.asarray(width).astype(opmath(query.dtype)) if sizes.varies(width) else width) ** -0.5
    is_one_tile = blockwise.is_one_tile(query.shape[2], key.shape[2])
    return Attention(op, masking if is_one_tile else masking.at_bounds(), scale, masking.windows is not None)


def _library_call(query: Array, key: Array, value: Array, masking: Masking, scale: float | None) -> _LibraryCall | None:
    kernel, mask, keys = client.platform().attention, masking.mask, key.shape[2]
    if kernel is None or masking.seed is not None or masking.windows is not None:
        return None
    if sizes.varies(*query.shape[1::2], *value.shape[1::2]):  # the heads or the widths
        return None
    if sizes.varies(keys) and not (masking.is_causal and keys == query.shape[2]):  # a mask must hide the padding
        mask = jnp.ones((1, 1, 1, keys), bool) if mask is None else jnp.broadcast_to(mask, (*mask.shape[:3], keys))
    if mask is not None and not kernel.TAKES_MASKS:
        return None
    options = {"is_causal": masking.is_causal, "scale": query.shape[3] ** -0.5 if scale is None else scale}
    masks = [] if mask is None else [masking._replace(mask=mask).at_bounds().mask]
    own_masks = masks if masking.mask is not None else []  # a kernel that takes masks also takes lengths
    given: list[Any] = [query, key, value, *own_masks]
    if not kernel.serves(*(jax.ShapeDtypeStruct(_bounds(x), x.dtype) for x in given), **options):
        return None
    with_lengths: list[Any] | None = None
    if kernel.TAKES_MASKS and sizes.varies(query.shape[2], keys):
        lengths = jnp.stack([jnp.asarray(length).astype(jnp.int32) for length in (query.shape[2], keys)])
        lengths = lengths[None, None]  # with the axes of the batch and the heads, as every operand has
        with_lengths = [*(sizes.to_bounds(x, kernel.PADDING) for x in (query, key, value)), *own_masks, lengths]
    return _LibraryCall(kernel, [*map(sizes.to_bounds, (query, key, value)), *masks], options, with_lengths)  # type: ignore[list-item]


def _plain_arguments(operands: Sequence[Array], is_causal: bool, scale: float) -> tuple[Any, ...]:
    """Return the arguments of `forward` for a library's operands, in plain XLA."""
    return *operands[:3], operands[3] if operands[3:] else None, None, None, 0.0, is_causal, scale, False


def _bounds(x: Array | Spec) -> tuple[int, ...]:
    return tuple(map(sizes.bound, x.shape))


def _either(call: _LibraryCall, by_library: Any, portable: Any, earlier: list[Array], results: list[Spec]) -> Any:
    """The `earlier` operands come before the call's own."""
    operands = [*map(sizes.to_bounds, earlier), *call.operands]
    forms, count = (by_library, portable), len(operands)
    if call.with_lengths is not None:  # each form gets operands of its own, and XLA drops the other's
        operands += [*(sizes.to_bounds(x, call.kernel.PADDING) for x in earlier), *call.with_lengths]
        forms = (
            lambda *given: by_library(*given[count:-1], lengths=given[-1]),
            lambda *given: portable(*given[:count]),
        )
    made = call.kernel.either(*forms, operands, [Spec(_bounds(each), each.dtype) for each in results])
    return [sizes.from_bounds(x, each.shape) for x, each in zip(made, results)]
