"""Ops that take the lengths of sequences on the host: the CTC loss, and nn.TransformerEncoder's mask check.

The lengths go to the device as data, so that a batch with other lengths needs no new program.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_pjrt._device.functions import ArrayFunction
from torch_pjrt._device.handlers import handles
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._lowering.training import ctc
from torch_pjrt._record.planner import dense_like

Lengths: TypeAlias = Sequence[int] | Tensor


def _layouts(like: Tensor, *shapes: Sequence[int]) -> list[View]:
    return [dense_like(torch.empty(shape, dtype=like.dtype, device="meta")) for shape in shapes]


def _prepare_forward(tensors: list[Tensor], _numbers: Any) -> tuple[Lowering, list[View]]:
    (time, batch, _), longest = tensors[0].shape, tensors[3].shape[1]
    return _FORWARD, _layouts(tensors[0], [batch], [batch, time, 2 * longest + 1])


_FORWARD = Lowering(
    lambda op, _, arrays, numbers: ctc.forward(op, *arrays[:3], *numbers), label="aten::_ctc_loss", identity="ctc"
)
_BACKWARD = Lowering(
    lambda op, _, arrays, numbers: ctc.backward(op, *arrays, *numbers), label="aten::_ctc_loss_backward", identity="ctc"
)
_forward = ArrayFunction(_prepare_forward)
_backward = ArrayFunction(lambda tensors, _: (_BACKWARD, _layouts(tensors[1], tensors[1].shape)))


def _require(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(f"ctc_loss: {message}")


def _checked_lengths(log_probs: Tensor, targets: Tensor, blank: int, *lengths: Lengths) -> list[list[int]]:
    inputs, labels = (each.ravel().tolist() if isinstance(each, Tensor) else list(each) for each in lengths)
    _require(log_probs.is_xla, f"Expected log_probs to be on the device of targets, but it is on {log_probs.device}")
    _require(log_probs.dtype in (torch.float32, torch.float64), f"not implemented for {log_probs.dtype}")
    _require(log_probs.numel(), "log_probs tensor must not be empty")
    _require(log_probs.ndim == 3, f"expected log_probs to have 3 dimensions, got {log_probs.ndim}")
    _require(targets.dtype in (torch.int32, torch.int64), f"expected int32 or int64 targets, got {targets.dtype}")
    _require(targets.ndim in (1, 2), f"expected targets to have 1 or 2 dimensions, got {targets.ndim}")
    time, batch, classes = log_probs.shape
    _require(0 <= blank < classes, f"blank must be in label range, got {blank} for {classes} classes")
    _require(len(inputs) == batch, f"input_lengths must be of size batch_size ({batch}), got {len(inputs)}")
    _require(len(labels) == batch, f"target_lengths must be of size batch_size ({batch}), got {len(labels)}")
    _require(min(inputs + labels) >= 0, f"Expected lengths to have value at least 0, but got {min(inputs + labels)}")
    _require(max(inputs) <= time, f"Expected input_lengths to have value at most {time}, but got value {max(inputs)}")
    fits = (
        len(targets) == sum(labels) if targets.ndim == 1 else len(targets) == batch and targets.size(1) >= max(labels)
    )
    _require(fits, f"targets of shape {list(targets.shape)} do not fit target_lengths {labels}")
    return [inputs, labels]


@handles("_ctc_loss _ctc_loss.Tensor")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    _zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    lengths = _checked_lengths(log_probs, targets, blank, input_lengths, target_lengths)
    longest = max(lengths[1])
    # Room for more labels than this batch has keeps the program the same for the next one.
    room = log_probs.new_empty(0, min(targets.shape[-1], 1 << longest.bit_length()))
    operands = [log_probs, targets.to(log_probs.device), torch.tensor(lengths, device=log_probs.device), room]
    losses, alphas = _forward(operands, [blank])
    return losses, alphas


@handles("_ctc_loss_backward _ctc_loss_backward.Tensor")
def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    losses: Tensor,
    alphas: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    lengths = _checked_lengths(log_probs, targets, blank, input_lengths, target_lengths)
    operands = [grad, log_probs, targets.to(log_probs.device), torch.tensor(lengths, device=log_probs.device)]
    return _backward([*operands, losses, alphas], [blank, zero_infinity])[0]


@handles("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool or x.ndim != 3 or mask.shape != x.shape[:2]:
        return NotImplemented
    return bool((mask[:, :-1] >= mask[:, 1:]).all())
