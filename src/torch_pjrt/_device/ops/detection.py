"""torchvision's `nms`, which reads how many boxes it keeps, and its ops' rules for autocast."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.handlers import handles
from torch_pjrt._device.ops import device_share
from torch_pjrt._ir import operators
from torch_pjrt._lowering.spatial import detection
from torch_pjrt._private import internals, patches

_IN_FLOAT32 = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")  # as on CUDA
_rules = torch.library.Library("torchvision", "IMPL")


@handles("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    is_shaped = boxes.ndim == 2 and boxes.shape[1] == 4 and scores.shape == boxes.shape[:1]
    if not (is_shaped and boxes.is_floating_point()):
        return NotImplemented  # the CPU has the error
    device_share.require_one_device("nms", boxes, scores)
    order = scores.sort(stable=True, descending=True).indices
    if len(order) < 2:
        return order
    candidates, limit = torch.ones_like(order, dtype=torch.bool), _rounded_down(threshold, boxes.dtype)
    kept = device_share.record_alike("torchvision::nms", detection.survivors, candidates, boxes[order], limit)
    return order[kept]


def _rounded_down(threshold: float, dtype: torch.dtype) -> Tensor:
    """An overlap in single precision is above the result just when it is above the double."""
    nearest = torch.tensor(threshold, dtype=torch.promote_types(dtype, torch.float32), device="cpu")
    return nearest.nextafter(nearest - torch.inf) if nearest.item() > threshold else nearest


@hidden_from_dynamo
def _in_float32(overload: internals.OpOverload, x: Tensor, *rest: Any) -> Any:
    """A result in floating point gets the first operand's dtype back."""

    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.float() if is_narrow else value

    with internals.DisableAutocast():
        results = overload(*map(widened, (x, *rest)))
    return internals.pytree.tree_map(lambda y: y.to(x.dtype) if y.is_floating_point() else y, results)


def _add_autocast_rules(_torchvision: Any) -> None:
    for operator in filter(None, (operators.find(f"torchvision::{name}") for name in _IN_FLOAT32)):
        if not operator.has_kernel("AutocastXLA"):
            _rules.impl(operator.short_name, functools.partial(_in_float32, operator.overload), "AutocastXLA")


patches.after_import("torchvision", _add_autocast_rules)
