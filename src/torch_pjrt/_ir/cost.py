"""The one measure of cost, called work. Its unit is the time to read or write one element."""

import math
from collections.abc import Sequence
from typing import Any

from torch_pjrt._ir.signatures import Signature

MULTIPLICATIONS_LIKE_AN_ELEMENT = 32


def work_of(signature: Signature, shapes: Sequence[Sequence[int]]) -> int:
    """Return an op's traffic and arithmetic together. The shapes are its operands', and then its new tensors'."""
    times, factors = multiplications(signature, shapes)
    return sum(map(math.prod, shapes)) + math.prod(factors, start=times) // MULTIPLICATIONS_LIKE_AN_ELEMENT


def multiplications(signature: Signature, shapes: Sequence[Sequence[Any]]) -> tuple[int, Sequence[Any]]:
    """Return a number and the sizes whose product is an op's count of multiplications. Sizes may be formulas."""
    operator, operands = signature.operator, shapes[: len(shapes) - len(signature.fresh)]
    if operator.outs or len(operands) < 2:
        return 0, ()
    if operator.namespace == "aten" and operator.base in ("mm", "addmm", "bmm", "baddbmm"):
        return 1, (*operands[-2], operands[-1][-1])
    if operator.name == "aten::convolution":
        return 1, (*shapes[-1], *operands[1][1:])
    if operator.name == "aten::convolution_backward":
        return 2, (*operands[0], *operands[2][1:])
    if "attention" in operator.base and len(operands) >= 3 and len(operands[2]) > 1:
        return 2, (*operands[0], operands[2][-2])
    return 0, ()
