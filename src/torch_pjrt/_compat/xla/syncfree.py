"""Optimizers whose step is skipped by a flag on the device. torch's fused ones already are."""

import inspect
from collections.abc import Callable
from typing import Any

import torch


class _SkippedOnDevice(torch.optim.Optimizer):
    def __init__(self, *args: Any, **options: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **options).arguments
        # After a skipped first step, a fused SGD would dampen the gradient that starts its momentum.
        if not any(given.get(name) for name in ("foreach", "differentiable", "dampening")):
            options.setdefault("fused", True)
        super().__init__(*args, **options)

    def step(self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None) -> Any:
        if found_inf is None:
            return super().step(closure)
        if found_inf.ndim:
            raise ValueError(f"found_inf must be a scalar, but has the shape {tuple(found_inf.shape)}.")
        if not all(group["fused"] for group in self.param_groups):
            if not found_inf:
                return super().step(closure)
            with torch.enable_grad():
                return None if closure is None else closure()
        self.found_inf = (found_inf != 0).float()  # where GradScaler would put it
        try:
            return super().step(closure)
        finally:
            del self.found_inf


class SGD(_SkippedOnDevice, torch.optim.SGD):
    pass


class Adam(_SkippedOnDevice, torch.optim.Adam):
    pass


class AdamW(_SkippedOnDevice, torch.optim.AdamW):
    pass
