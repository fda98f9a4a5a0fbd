"""`scaled_dot_product_attention` on jagged nested tensors.

Their sequences lie end to end, and are attended to as one, in which each query has a window of keys.
So nothing is padded, and the lengths are data that the host never reads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.attention import dense, fused
from torch_pjrt._device.attention.in_torch import Call
from torch_pjrt._private import internals, patches


def _attention(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    query = args[0] if args else kwargs["query"]
    is_ours = query.is_xla and query.is_nested and query.ndim <= 4 and query._ragged_idx == query.ndim - 2
    return (_packed if is_ours else original)(*args, **kwargs)


def _packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:

    query, key, value, attn_mask = internals.autocast_nested_attention(query, key, value, attn_mask)
    internals.validate_nested_attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
    operands = [_values(x)[(None,) * (5 - x.ndim)] for x in (query, key, value)]
    _check(query, key, value, operands, dropout_p, enable_gqa)
    if all(x.numel() for x in operands):
        windows = _windows(query, key, is_causal)
        out = fused.attend(Call._make([*operands, None, windows, None, dropout_p, False, scale, False]))
    else:
        out = operands[0] @ operands[1].mT @ operands[2]
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    values = out[0].transpose(0, 1).contiguous() if query.ndim == 4 else out[0, 0]
    result = internals.nested_view(values, query.offsets(), query.lengths(), **lengths)
    return result.transpose(1, 2) if query.ndim == 4 else result


def _check(query: Tensor, key: Tensor, value: Tensor, operands: list[Tensor], p: float, enable_gqa: bool) -> None:
    name = "scaled_dot_product_attention"
    (_, heads, _, width), keys, values = (x.shape for x in operands)
    heads_fit = heads == keys[1] or ((enable_gqa or keys[1] == 1) and heads % keys[1] == 0)
    batches_fit = query.ndim == key.ndim == value.ndim and query.size(0) == key.size(0) == value.size(0)
    if not (heads_fit and batches_fit and width == keys[3] and keys[:3] == values[:3]):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise RuntimeError(f"{name}: the shapes of the jagged query, key and value do not fit each other: {shapes}")
    if query.dtype not in dense.DTYPES:
        raise RuntimeError(f"{name}: expected floating point tensors, but got {query.dtype}")
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if key.offsets() is not value.offsets() or key.lengths() is not value.lengths():
        are_equal = (key.offsets() == value.offsets()).all() & (_lengths(key) == _lengths(value)).all()
        torch._assert_async(are_equal, f"{name}: the sequences of key and value must have the same offsets and lengths")


def _lengths(x: Tensor) -> Tensor:
    return x.offsets().diff() if x.lengths() is None else x.lengths()


def _places(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each row of the values, its sequence, its place in that, and whether it is part of it."""
    rows, starts = torch.arange(x._values.shape[-2], device=x.device), x.offsets()[:-1]
    sequence = (torch.searchsorted(starts.long(), rows, right=True) - 1).clamp(min=0)
    place = rows - starts[sequence]
    return sequence, place, (place >= 0) & (place < _lengths(x)[sequence])


def _values(x: Tensor) -> Tensor:
    """The gaps between sequences may hold anything."""
    return x.values() if x.lengths() is None else x.values().where(_places(x)[2][:, None], 0)


def _windows(query: Tensor, key: Tensor, is_causal: bool) -> Tensor:
    sequence, place, is_real = _places(query)
    first, length = key.offsets()[sequence], _lengths(key)[sequence] * is_real
    return torch.stack([first, first + (length.minimum(place + 1) if is_causal else length)]).int()


def connect() -> None:
    patches.apply("torch.nested._internal.ops:jagged_scaled_dot_product_attention", _attention)
