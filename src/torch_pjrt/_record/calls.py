"""Describes a call as its operands, its numbers and the rest, in the order of csrc/signature.h."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_pjrt._ir.arguments import Constant, Number, Operand, leaves
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.plans import Slot
from torch_pjrt._ir.views import View
from torch_pjrt._lowering import dtypes
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.table import Lowering, shipped
from torch_pjrt._runtime import client
from torch_pjrt._shim import native

Origin = tuple[int, int | None]  # an argument's position, and the place in it if it is a list
INT64 = np.dtype(np.int64)


class Effects(NamedTuple):
    """What a call writes and returns."""

    written: tuple[int, ...]
    returns: tuple[Any, ...]  # as a plan's
    results: tuple[Spec | None, ...]
    promoted: np.dtype | None


def device_of(arguments: Sequence[Any]) -> int:
    """Return the index of the xla device that a call is for."""
    for leaf in leaves(arguments):
        if isinstance(leaf, torch.Tensor) and leaf.is_xla:
            return leaf.get_device()
    index = next((a.index for a in arguments if isinstance(a, torch.device) and a.type == "xla"), None)
    return native.checked_index(-1 if index is None else index)


class Call:
    def __init__(self, operator: Operator, arguments: Sequence[Any], runtime: Collection[int], key: str) -> None:
        """`key` is the same for the calls that share a plan, in every process."""
        self.key = key
        self.operator, self.arguments, self.runtime = operator, arguments, runtime
        self.operands: list[Operand] = []
        self.operand_origins: list[Origin] = []
        self.slots: list[Slot] = []
        self.slot_origins: list[Origin] = []
        self.device = device_of(arguments)
        self.template = tuple(
            tuple(self._describe(item, (position, place)) for place, item in enumerate(argument))
            if isinstance(argument, list | tuple)
            else self._describe(argument, (position, None))
            for position, argument in enumerate(arguments)
        )

    def operands_at(self, positions: Collection[int]) -> tuple[int, ...]:
        return tuple(i for i, (position, _) in enumerate(self.operand_origins) if position in positions)

    def _describe(self, value: Any, origin: Origin) -> Operand | Number | Constant:
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and value.is_xla:
            view = View.of(value, native.locate(value)[1])
            offset_slot = self._add_slot(Slot(INT64, varies=False), origin) if view.has_offset else None
            self.operands.append(Operand(len(self.operands), view, offset_slot))
            self.operand_origins.append(origin)
            return self.operands[-1]
        if origin[0] in self.runtime and (is_tensor or isinstance(value, int | float | complex)):
            dtype = dtypes.to_numpy(value.dtype) if is_tensor else dtypes.of_number(value)
            slot = self._add_slot(Slot(dtype, varies=dtypes.is_inexact(dtype)), origin)
            return Number(slot, dtype, value.dtype if is_tensor else None)
        return Constant(None if isinstance(value, torch.Generator) else value)

    def _add_slot(self, slot: Slot, origin: Origin) -> int:
        self.slots.append(slot)
        self.slot_origins.append(origin)
        return len(self.slots) - 1


def number_types(call: Call, lowering: Lowering, results: Sequence[Spec | None]) -> Callable[[np.dtype], np.dtype]:
    """Return a function from the dtype of one of the call's numbers to the one that the lowering gets it in.

    Python's numbers are doubles, which TPUs emulate and most GPUs are slow at. So there the host rounds them,
    unless a tensor is a double too, or a result is of integers, which 2.0**24 + 1 must reach whole.
    """
    if client.platform().has_fast_doubles or not (lowering in shipped or lowering.takes_rounded_numbers):
        return lambda dtype: dtype
    made = [spec.dtype for spec in results if spec is not None]
    given = [operand.view.array_dtype for operand in call.operands]
    is_exact = any(dtype in dtypes.SINGLE for dtype in (*given, *made)) or any(dtype.kind in "iu" for dtype in made)
    return lambda dtype: dtype if is_exact else dtypes.SINGLE.get(dtype, dtype)
