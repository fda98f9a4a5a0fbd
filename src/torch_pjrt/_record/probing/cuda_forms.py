"""Restates a call that only CUDA takes as one that the CPU takes, since libraries treat every accelerator as CUDA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt._ir import operators
from torch_pjrt._ir.arguments import leaves, map_leaves
from torch_pjrt._ir.operators import Operator
from torch_pjrt._record.probing.hollow_tensors import hollow

_HALVES = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TAKE_HALVES = """
    avg_pool3d avg_pool3d_backward multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward
    multilabel_margin_loss_backward polygamma round rrelu_with_noise rrelu_with_noise_functional
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
"""
# For each op, the dtypes that only its CUDA kernel takes, and one that the CPU's treats in the same way.
_STAND_IN_DTYPES = {
    **{name: dict.fromkeys(_HALVES, torch.float64) for name in _TAKE_HALVES.split()},
    "abs": {torch.bool: torch.uint8},
    "histc": dict.fromkeys(_INTEGERS, torch.float64),
    "nansum": {torch.complex64: torch.float32, torch.complex128: torch.float64},
    "trace": {torch.bool: torch.uint8},
}

# The CPU has a kernel for these, but it takes fewer kinds of scales.
_PLANNED_BY_META = ("_scaled_mm", "_scaled_mm_v2")


@dataclass
class Restated:
    operator: Operator
    arguments: list[Any]
    restore: Callable[[list[Any]], list[Any]]  # gives the arguments or returns of this call the original's dtypes
    dropped: int | None = None  # the position of an argument that only the original has


def cpu_takes_less(operator: Operator) -> bool:
    """Return whether the CPU's kernel cannot stand for this op's calls, so that its meta kernel has to answer."""
    return operator.base in _PLANNED_BY_META


def for_cpu(operator: Operator, arguments: Sequence[Any]) -> Restated | None:
    if operator.namespace != "aten":
        return None
    if operator.base in ("mm", "bmm", "addmm", "baddbmm") and "out_dtype" in operator.argument_names:
        return _product(operator, list(arguments))
    stand_ins = _STAND_IN_DTYPES.get(operator.base.removesuffix("_"))
    if stand_ins is None:
        return None
    present = [leaf.dtype if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(arguments)]
    dtype = present[0] if isinstance(present[0], torch.dtype) else present[1]
    if dtype not in stand_ins or stand_ins[dtype] in present:  # a mix of dtypes has to stay one
        return None
    wide = stand_ins[dtype]
    return Restated(operator, _retyped(arguments, dtype, wide), lambda values: _retyped(values, wide, dtype))


def _product(operator: Operator, arguments: list[Any]) -> Restated:
    position = operator.argument_names.index("out_dtype")
    result = arguments.pop(position)
    *addend, left, right = arguments[:position]
    name, dtype = operator.base, left.dtype
    if right.dtype != dtype:
        raise RuntimeError(f"{name}: expected both matrices to have one dtype, got {dtype} and {right.dtype}")
    if result != dtype and not (result == torch.float32 and dtype in _HALVES):
        raise RuntimeError(
            f"{name}: out_dtype must be the matrices' dtype, or float32 for half precision, got {result} for {dtype}"
        )
    if addend and addend[0].dtype not in (dtype, result):
        raise RuntimeError(f"{name}: expected the input to be {dtype} or {result}, got {addend[0].dtype}")
    arguments[:position] = _retyped(arguments[:position], dtype, result)
    plain = operators.find(f"{name}.out" if operator.outs else name)
    assert plain is not None
    return Restated(plain, arguments, lambda values: values, position)


def _retyped(values: Sequence[Any], old: torch.dtype, new: torch.dtype) -> list[Any]:
    def retype(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype == old:
            return hollow(value.shape, value.stride(), new)
        return new if value is old else value

    return map_leaves(retype, values)
