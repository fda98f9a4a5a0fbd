"""Finds the values that are a narrow weight made wide, by the ops that compute them, whichever library wrote those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import torch

from torch_pjrt._ir.graph import Graph, Statement
from torch_pjrt._ir.plans import OpPlan
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.linalg.narrow import Encoding, Narrow, Packing

SMALLEST = 1 << 14  # elements
_BYTES = {torch.int8, torch.uint8}
_STORED = {*_BYTES, torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16}
_HOLD_ANY_BYTE = {torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}


@dataclass(frozen=True)
class Part:
    source: int
    dtype: torch.dtype  # as which its storage is read


class _Bits(NamedTuple):
    """A byte of `stored`, masked and then shifted to the right."""

    stored: int
    mask: int = 255
    shift: int = 0


def found_in(graph: Graph, numbers: Sequence[Any]) -> dict[int, Narrow]:
    """Return, by source, the `Part`s of each such value. `numbers` has those that are known as Python's own."""
    finder = _Finder(numbers)
    for statement in graph.statements():
        plan = statement.plan
        if isinstance(plan, OpPlan) and len(statement.outputs) == 1 and plan.signature.operator.namespace == "aten":
            finder.visit(statement, plan)
    return {
        source: jax.tree.map(lambda part: Part(part, finder.dtypes[part]), finder.narrow[source])
        for source in finder.wide
    }


class _Finder:
    def __init__(self, numbers: Sequence[Any]) -> None:
        self.numbers = numbers
        self.narrow: dict[int, Narrow] = {}
        self.wide: set[int] = set()  # those of them that are large and floating
        self._bits: dict[int, _Bits] = {}
        self.dtypes: dict[int, torch.dtype] = {}  # of the stored sources

    def visit(self, statement: Statement, plan: OpPlan) -> None:
        result = plan.views[plan.written[0] if plan.written else -1]
        if not result.is_whole or any(view.conj or view.neg for view in plan.views) or plan.signature.operator.outs:
            return
        name, output = plan.signature.operator.base.strip("_"), statement.outputs[0]
        operands = list(zip(statement.sources, plan.views))
        numbers = [each if type(each := self.numbers[index]) is int else None for index in statement.numbers]
        if name in ("bitwise_and", "rshift", "bitwise_right_shift") and len(operands) == 1:
            return self._follow_bits(output, name, *operands[0], result, *numbers[:1])
        found = None
        if name == "copy" and len(operands) == 2:
            found = self._cast(self._operand(*operands[1], result), result.dtype)
        elif name == "cat" and len(operands) == 2:
            found = self._joined(operands, result)
        elif name in ("mul", "add", "sub") and len(operands) == 2 and numbers in ([], [1]):
            main, side = operands[::-1] if name != "sub" and not _is_laid_out_as(operands[0][1], result) else operands
            found = self._combined(name, self._operand(*main, result), *side, result)
        if found is not None:
            self.narrow[output], self.dtypes[output] = found, result.dtype
            if (
                result.dtype.is_floating_point
                and result.numel >= SMALLEST
                and (found.zeros is None or found.scales is not None)
            ):
                self.wide.add(output)
        return None

    def _operand(self, source: int, view: View, result: View) -> Narrow | None:
        if not _is_laid_out_as(view, result):
            return None
        if source not in self.narrow and view.dtype in _STORED:
            return Narrow(source) if self._is_read_as(source, view.dtype) else None
        return self.narrow.get(source) if self._is_read_as(source, view.dtype) else None

    def _is_read_as(self, source: int, dtype: torch.dtype) -> bool:
        """Note the dtype of a source, and return False if its storage is also viewed as another."""
        return self.dtypes.setdefault(source, dtype) == dtype

    def _follow_bits(self, output: int, name: str, source: int, view: View, result: View, number: Any = None) -> None:
        if number is not None and view.dtype == result.dtype == torch.uint8 and _is_laid_out_as(view, result):
            stored, mask, shift = self._bits.get(source, _Bits(source))
            if name == "bitwise_and":
                self._bits[output] = _Bits(stored, mask & (number << shift), shift)
            elif 0 <= number < 8:
                self._bits[output] = _Bits(stored, mask >> shift + number << shift + number, shift + number)

    def _joined(self, operands: Sequence[tuple[int, View]], result: View) -> Narrow | None:
        low, high = (self._bits.get(source) for source, _ in operands)
        if low is None or (low, high) != (_Bits(low.stored, 0x0F, 0), _Bits(low.stored, 0xF0, 4)):
            return None
        is_outermost = all(view.is_whole and view.strides == result.strides for _, view in operands)
        if not is_outermost or any(view.dtype != torch.uint8 for _, view in operands):
            return None
        return (
            Narrow(low.stored, encoding=Encoding(Packing.HALVES)) if self._is_read_as(low.stored, torch.uint8) else None
        )

    def _cast(self, narrow: Narrow | None, dtype: torch.dtype) -> Narrow | None:
        if narrow is None or dtype == torch.float32:
            return narrow
        stored = self.dtypes[narrow.stored]
        if narrow.scales is not None:
            rounding: Any = {"rounds_scaled" if narrow.offsets is None else "rounds_sum": True}
            return replace(narrow, encoding=replace(narrow.encoding, **rounding)) if dtype == torch.bfloat16 else None
        if narrow.zeros is not None and self.dtypes.get(narrow.zeros) != stored:  # the difference may need more bits
            return None
        holds = dtype in _HOLD_ANY_BYTE and (stored in _BYTES or (dtype.is_floating_point and narrow.zeros is None))
        return narrow if holds and stored.itemsize == 1 else None

    def _combined(self, name: str, narrow: Narrow | None, source: int, view: View, result: View) -> Narrow | None:
        group = _group_of(view, result)
        if narrow is None or group is None or narrow.offsets is not None or self.dtypes[narrow.stored].itemsize > 1:
            return None
        if narrow.encoding.group not in (0, group) or not self._is_read_as(source, view.dtype):
            return None
        if not view.dtype.is_floating_point and (name != "sub" or narrow.scales is not None):
            return None
        if (plain := self.narrow.get(source)) is not None and plain == Narrow(plain.stored):
            source = plain.stored  # it was only made wider
        encoding = replace(narrow.encoding, group=group)
        if narrow.scales is None and name == "mul" and result.dtype.is_floating_point:
            return self._cast(replace(narrow, scales=source, encoding=encoding), result.dtype)
        if narrow.scales is None and name == "sub" and narrow.zeros is None:
            return self._cast(replace(narrow, zeros=source, encoding=encoding), result.dtype)
        if narrow.scales is not None and name != "mul":
            encoding = replace(encoding, subtracts_offsets=name == "sub")
            return self._cast(replace(narrow, offsets=source, encoding=encoding), result.dtype)
        return None


def _is_laid_out_as(view: View, result: View) -> bool:
    return view.is_whole and view.sizes == result.sizes and view.steps == result.steps and view.moving == result.moving


def _group_of(side: View, result: View) -> int | None:
    """Return how many of the result's elements, which follow each other in memory, meet each element of `side`."""
    extra = len(result.sizes) - len(side.sizes)
    own = tuple(dim + extra for dim in side.moving)
    if not side.is_whole or own != result.moving[: len(own)] or side.dtype.is_complex or side.dtype == torch.float64:
        return None
    return math.prod(result.sizes[dim] for dim in result.moving[len(own) :])
