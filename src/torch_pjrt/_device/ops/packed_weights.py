"""The ops on packed 4-bit weights. The CPU has no kernel to plan them by, so their rules are stated here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import dispatch
from torch_pjrt._ir.operators import Operator
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.linalg import packed_matmul
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._private import internals
from torch_pjrt._record import planner

_TILES, _GROUPS = (2, 4, 8), (32, 64, 128, 256)


def _shown(x: Tensor) -> str:
    return f"{x.dtype} {list(x.shape)}"


def _packed(pairs: Tensor, tiles: int) -> View:
    if tiles not in _TILES:
        raise RuntimeError(f"_convert_weight_to_int4pack: innerKTiles must be one of {_TILES}, got {tiles}")
    if pairs.dtype != torch.uint8 or pairs.ndim != 2 or pairs.shape[0] % 8 or pairs.shape[1] % (8 * tiles):
        raise RuntimeError(
            f"_convert_weight_to_int4pack: expected a uint8 matrix with a multiple of 8 rows and of {8 * tiles} "
            f"columns, got {_shown(pairs)}"
        )
    return View.contiguous((pairs.shape[0] // 8, pairs.shape[1] // (8 * tiles), 32, tiles // 2), torch.int32)


def _product(x: Tensor, packed: Tensor, group: int, numbers: Tensor) -> View:
    if packed.dtype != torch.int32 or packed.ndim != 4 or packed.shape[2] != 32 or 2 * packed.shape[3] not in _TILES:
        raise RuntimeError(
            f"_weight_int4pack_mm: expected a weight from _convert_weight_to_int4pack, got {_shown(packed)}"
        )
    rows, inner = 8 * packed.shape[0], 32 * packed.shape[1] * packed.shape[3]
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32) or x.shape[1:] != (inner,):
        raise RuntimeError(f"_weight_int4pack_mm: expected a floating matrix with {inner} columns, got {_shown(x)}")
    if group not in _GROUPS or inner % group:
        raise RuntimeError(f"_weight_int4pack_mm: qGroupSize must be one of {_GROUPS} and divide {inner}, got {group}")
    if numbers.dtype != x.dtype or numbers.shape != (inner // group, rows, 2):
        wanted = f"{x.dtype} {[inner // group, rows, 2]}"
        raise RuntimeError(f"_weight_int4pack_mm: expected qScaleAndZeros to be {wanted}, got {_shown(numbers)}")
    return View.contiguous((len(x), rows), x.dtype)


def _register(name: str, lower: Callable[..., Any], result_of: Callable[..., View]) -> None:
    operator = Operator(internals.get_schema(f"aten::{name}", ""))
    lowering = Lowering(lower, identity=operator.name)

    def plan(call: Any) -> Any:
        return planner.plan_function(call, lowering, result_of(*call.arguments))

    dispatch.add_kernel(dispatch.Route(operator, plan=plan))


def connect() -> None:
    _register("_convert_weight_to_int4pack", packed_matmul.pack, _packed)
    _register("_weight_int4pack_mm", packed_matmul.multiply, _product)
