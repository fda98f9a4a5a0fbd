"""Finds out whether the CPU would refuse a large call because what it writes overlaps another operand."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._ir.arguments import map_leaves, tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._shim import native

_LONGEST_SIDE, _MOST_ELEMENTS = 16, 1 << 20


def check_overlaps(operator: Operator, arguments: Sequence[Any]) -> None:
    """Which overlaps are errors differs from op to op, so a small call with the same overlap is tried."""
    for position in (position for position in operator.written if isinstance(arguments[position], torch.Tensor)):
        for other in tensors_in([*arguments[:position], *arguments[position + 1 :]]):
            if _overlap(arguments[position], other):
                _try_small(operator, arguments, arguments[position], other)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """torch looks only at tensors without gaps."""
    if not all(t.is_xla and t.numel() and torch.ops.aten.is_non_overlapping_and_dense(t) for t in (a, b)):
        return False
    (storage, _, start), (other_storage, _, other_start) = native.locate(a), native.locate(b)
    start, other_start = start * a.itemsize, other_start * b.itemsize
    return storage == other_storage and start < other_start + b.nbytes and other_start < start + a.nbytes


def _try_small(operator: Operator, arguments: Sequence[Any], written: torch.Tensor, other: torch.Tensor) -> None:
    def sizes(tensor: torch.Tensor) -> torch.Size:
        return torch.Size(min(size, _LONGEST_SIDE) for size in tensor.shape)

    if max(sizes(tensor).numel() for tensor in tensors_in(arguments)) > _MOST_ELEMENTS:
        return
    shared = torch.zeros(16 * (max(sizes(written).numel(), sizes(other).numel()) + 1), dtype=torch.uint8, device="cpu")
    is_shifted = (written.data_ptr(), written.stride()) != (other.data_ptr(), other.stride())
    shorter = written if written.nbytes <= other.nbytes else other

    def small(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_xla):
            return value
        if value is not written and value is not other:
            return torch.zeros(sizes(value), dtype=value.dtype, device="cpu")
        start = int(is_shifted and value is shorter)
        return shared.view(value.dtype)[start : start + sizes(value).numel()].view(sizes(value))

    try:
        operator(map_leaves(small, arguments))
    except Exception as error:
        if "single memory location" in str(error):  # any other may be about the shrinking
            raise
