"""`scaled_dot_product_attention`. It is a composite above autograd, so ours takes its place there.

What the fused ops do not serve, invalid calls among it, goes to torch's composite, which holds all the scores.
"""

from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import composites
from torch_pjrt._device.attention import fused
from torch_pjrt._device.attention.in_torch import Call
from torch_pjrt._private import internals
from torch_pjrt._runtime import client

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FUSES_THREE_DIMENSIONS = _REFUSES_CAUSAL_MASKS = torch.__version__ >= "2.14"
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_BACKENDS = internals.SDPBackend
_MATH = _BACKENDS.MATH.value
_IS_ENABLED = {
    _MATH: internals.get_math_sdp_enabled,
    _BACKENDS.FLASH_ATTENTION.value: internals.get_flash_sdp_enabled,
    _BACKENDS.EFFICIENT_ATTENTION.value: internals.get_mem_efficient_sdp_enabled,
    _BACKENDS.CUDNN_ATTENTION.value: internals.get_cudnn_sdp_enabled,
    _BACKENDS.OVERRIDEABLE.value: internals.get_overrideable_sdp_enabled,
}


def _prefers_math() -> bool:
    """As `sdpa_kernel` has it."""
    for backend in internals.get_sdp_priority_order():
        if backend in _IS_ENABLED and _IS_ENABLED[backend]():
            return backend == _MATH
    return True


def _allows_library(mask: Tensor | None) -> bool:
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return False  # none gives this gradient, and their statistics are too coarse beside a mask's huge numbers
    return (kernel := client.platform().attention) is not None and kernel.is_enabled()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors = query, key, value, attn_mask
    # Only torch's fused kernels take a mask together with is_causal.
    is_refused = is_causal and attn_mask is not None and (_REFUSES_CAUSAL_MASKS or dropout_p or query.ndim != 4)
    is_valid = 0 <= dropout_p <= 1 and not is_refused
    if is_valid and fused.serves(*tensors) and not _prefers_math() and not torch.compiler.is_exporting():
        if attn_mask is None and _need_no_reshaping(query, key, value, enable_gqa):
            return fused.attend(Call(*tensors, None, None, dropout_p, is_causal, scale, _allows_library(None)))
        leading = _leading_sizes(*tensors, enable_gqa)
        if leading is not None:
            operands = _in_four_dimensions(*tensors, leading)
            out = fused.attend(Call(*operands, None, None, dropout_p, is_causal, scale, _allows_library(attn_mask)))
            shared = 1 if enable_gqa else 2  # sizes, in a call that torch's fused kernels take
            if all(x.ndim == 4 and x.shape[:shared] == leading[:shared] for x in (query, key, value)):
                return out
            if _FUSES_THREE_DIMENSIONS and query.ndim == key.ndim == value.ndim == 3:
                return out[0]
            # The backward pass needs `out` as it is. For other calls, torch's result is contiguous, and writable.
            return out.reshape(*leading, *out.shape[2:]).clone(memory_format=torch.contiguous_format)
    composite = internals.DispatchKey.CompositeImplicitAutograd
    out = internals.call_kernel(
        _ATTENTION, composite, *tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    if not out.is_nested and query.ndim == out.ndim == 4 and 0 < query.stride(1) < query.stride(2):
        return out.transpose(1, 2).contiguous().transpose(1, 2)  # as the fused op lays it out
    return out


def _need_no_reshaping(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Return whether they are valid operands of the fused op as they are. Each layer of each token asks."""
    own, shared, dtype = query.shape, key.shape, query.dtype
    if len(own) != 4 or len(shared) != 4 or shared != value.shape or 0 in own or 0 in shared:
        return False
    fits = (
        own[0] == shared[0] and own[3] == shared[3] and (own[1] % shared[1] == 0 if enable_gqa else own[1] == shared[1])
    )
    return fits and dtype in DTYPES and dtype is key.dtype is value.dtype and query.device == key.device == value.device


def _leading_sizes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Any, ...] | None:
    """Return the result's sizes but the last two, or None if the call is invalid or empty."""
    dtype, device, shapes = query.dtype, query.device, [query.shape, key.shape, value.shape]
    if not (dtype in DTYPES and dtype == key.dtype == value.dtype and device == key.device == value.device):
        return None
    if any(len(shape) < 2 + enable_gqa or 0 in shape for shape in shapes):
        return None
    if shapes[0][-1] != shapes[1][-1] or shapes[1][-2] != shapes[2][-2]:
        return None
    leading, *others = (tuple(shape[:-2]) for shape in shapes)
    for other in others:
        if enable_gqa:
            if leading[-1] % other[-1]:
                return None
            other = (*other[:-1], leading[-1])
        if len(other) != len(leading) or other != leading:
            try:
                leading = tuple(torch.broadcast_shapes(leading, other))
            except RuntimeError:
                return None
    if mask is None:
        return leading
    scores = (*leading, shapes[0][-2], shapes[1][-2])
    fits = mask.ndim <= len(scores) and all(n == full or n == 1 for n, full in zip(mask.shape[::-1], scores[::-1]))
    return leading if fits and mask.device == device and mask.dtype in (torch.bool, torch.float32, dtype) else None


def _in_four_dimensions(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, leading: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return them as (batch, heads, length, width).

    Keys and values keep their fewer heads, and a mask its sizes of one.
    """
    *batch, heads = (1, 1, *leading)[-max(2, len(leading)) :]
    key_heads, value_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (key, value))
    if key_heads != value_heads:
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) if x.ndim > 2 else x for x in (key, value))
        key_heads = heads

    def flat(x: Tensor, batch: list[Any], heads: Any) -> Tensor:
        if x.ndim == 4 and len(batch) == 1 and x.shape[:2] == (*batch, heads):
            return x
        return x.expand(*batch, heads, *x.shape[-2:]).flatten(0, -4)

    if mask is not None:
        if 0 in mask.stride() and not mask.requires_grad:  # or a loop over tiles would need all of it in memory
            mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
        if mask.ndim < len(batch) + 3:
            mask = mask[(None,) * (len(batch) + 3 - mask.ndim)]
        mask = flat(mask, [1] * len(batch) if all(n == 1 for n in mask.shape[:-3]) else batch, mask.shape[-3])
    return flat(query, batch, heads), flat(key, batch, key_heads), flat(value, batch, key_heads), mask


def connect() -> None:
    composites.replace(_ATTENTION, _attention)
