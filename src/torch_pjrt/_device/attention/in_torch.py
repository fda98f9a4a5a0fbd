"""The fused ops in torch's own ops: their CPU kernels, for replay, and a backward pass that torch can transform."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pjrt._lowering.attention import dropout
from torch_pjrt._lowering.attention.blockwise import LARGEST_EXACT_LOGARITHM

aten = torch.ops.aten
_ROWS = 256  # queries at a time


class Call(NamedTuple):
    """The arguments of `pjrt::attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    windows: Tensor | None
    seed: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    allows_library: bool


class _Rows(NamedTuple):
    """Some of the queries, against all keys."""

    part: slice
    scores: Tensor
    kept: Tensor | float  # what dropout multiplies the weights by


def _widened(call: Call) -> Call:
    """Return the operands in the dtype of the arithmetic, with a head of keys for each head of queries."""
    dtype, group = torch.promote_types(call.query.dtype, torch.float32), call.query.shape[1] // call.key.shape[1]
    key, value = (x.to(dtype).repeat_interleave(group, 1) if group > 1 else x.to(dtype) for x in call[1:3])
    scale = call.query.shape[3] ** -0.5 if call.scale is None else call.scale
    return call._replace(query=call.query.to(dtype), key=key, value=value, scale=scale)


def _by_rows(call: Call, step: int) -> Iterator[_Rows]:
    batch, head, every_row, column = (
        torch.arange(size, device=call.query.device) for size in (*call.query.shape[:3], call.key.shape[2])
    )
    for start in range(0, len(every_row), step):
        part = slice(start, start + step)
        scores, row, kept = call.query[:, :, part] @ call.key.mT * call.scale, every_row[part, None], 1.0
        if call.mask is not None:
            mask = call.mask[:, :, part] if call.mask.shape[2] > 1 else call.mask
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if call.is_causal:
            scores = scores.where(column <= row, -torch.inf)
        if call.windows is not None:
            first, end = call.windows[:, part, None]
            scores = scores.where((column >= first) & (column < end), -torch.inf)
        if call.seed is not None:
            position = batch[:, None, None, None], head[:, None, None], row, column
            kept = dropout.is_kept(call.seed, call.dropout_p, *position).to(scores.dtype) / (1 - call.dropout_p or 1)
        yield _Rows(part, scores, kept)


def _product(call: Call, scores: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    """Return `weights @ x`. Among packed sequences, what is not finite counts only where its score is not hidden."""
    if call.windows is None:
        return weights @ x
    is_seen = scores != -torch.inf
    total = weights.where(is_seen, 0) @ x.where(x.isfinite(), 0)
    for limit, is_present in ((torch.inf, ~(x < torch.inf)), (-torch.inf, ~(x > -torch.inf))):
        total = total + torch.where(is_seen.to(x.dtype) @ is_present.to(x.dtype) > 0, limit, 0).to(x.dtype)
    return total


def _flash_options(call: Call) -> dict[str, Any] | None:
    """Return the options of the CPU's fused kernel, or None if it does not serve the call."""
    if not call.allows_library or call.windows is not None or call.seed is not None:
        return None
    if call.query.shape[3] != call.value.shape[3] or any(x.stride(3) != 1 for x in call[:3]):
        return None
    mask = call.mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, call.query.new_zeros(()), -torch.inf)
    elif mask is not None and call.query.dtype == torch.float64:
        mask = mask.double()
    return {"dropout_p": 0.0, "is_causal": call.is_causal, "attn_mask": mask, "scale": call.scale}


def forward_on_cpu(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    if (options := _flash_options(call)) is not None:
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(*call[:3], **options)
        return [out, logsumexp, torch.ones_like(logsumexp)]
    wide, parts = _widened(call), []
    for _, scores, kept in _by_rows(wide, _ROWS):
        largest = scores.amax(3, keepdim=True)
        weights = (scores - largest.where(largest != -torch.inf, 0)).exp()
        total = weights.sum(3, keepdim=True)
        out = _product(call, scores, weights * kept, wide.value) / total.where(total != 0, 1)
        parts.append((out.to(call.query.dtype), largest[..., 0], total[..., 0]))
    return [torch.cat(each, 2) for each in zip(*parts)]


def backward_on_cpu(*arguments: Any) -> list[Tensor]:
    call, (grad, (out, largest, total), mask_needs_grad) = Call(*arguments[:-3]), arguments[-3:]
    is_coarse = (largest[largest.isfinite()].abs() > LARGEST_EXACT_LOGARITHM).any()
    if mask_needs_grad or is_coarse or (options := _flash_options(call)) is None:
        return gradients(call, grad, mask_needs_grad, _ROWS)
    logsumexp = (largest + total.log()).where(total != 0, 0)
    return list(aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, *call[:3], out, logsumexp, **options))


def gradients(call: Call, grad: Tensor, mask_needs_grad: bool, step: int) -> list[Tensor]:
    """Return the gradients of the queries, keys, values and perhaps the mask, taking `step` queries at a time."""
    wide = _widened(call)
    grad, query_grads, mask_grads = grad.to(wide.query.dtype), [], []
    key_grad, value_grad = torch.zeros_like(wide.key), torch.zeros_like(wide.value)
    for part, scores, kept in _by_rows(wide, step):
        some_grad = grad.narrow(2, part.start, scores.shape[2])  # batched gradients have no rule for a whole slice
        weights, weights_grad = torch._safe_softmax(scores, 3), some_grad @ wide.value.mT * kept
        weights_grad = weights_grad if call.windows is None else weights_grad.where(scores != -torch.inf, 0)
        scores_grad = weights * (weights_grad - (weights * weights_grad).sum(3, keepdim=True))
        query_grads.append(_product(call, scores, scores_grad, wide.key) * wide.scale)
        key_grad = key_grad + _product(call, scores.mT, scores_grad.mT, wide.query[:, :, part]) * wide.scale
        value_grad = value_grad + _product(call, scores.mT, (weights * kept).mT, some_grad)
        if call.mask is not None and mask_needs_grad:
            mask_grads.append(scores_grad.sum_to_size(*call.mask.shape[:2], scores.shape[2], call.mask.shape[3]))
    grads = [torch.cat(query_grads, 2)]
    grads += [x.reshape(*call.key.shape[:2], -1, *x.shape[2:]).sum(2) for x in (key_grad, value_grad)]
    if call.mask is not None and mask_needs_grad:
        grads.append(torch.cat(mask_grads, 2).sum_to_size(call.mask.shape))
    return [each.to(source.dtype) for each, source in zip(grads, call[:4]) if source is not None]
