"""The table of shipped overrides. One is active by default only on a platform where it was measured faster."""

from typing import Any

from torch_pjrt._kernels import registry
from torch_pjrt._kernels.pallas import attention, rms_norm

_KERNELS: dict[str, Any] = {"scaled_dot_product_attention": attention.attention, "rms_norm": rms_norm.rms_norm}


def register() -> None:
    for op_symbol, kernel in _KERNELS.items():
        registry.add(registry.Override("pallas", op_symbol, "XLA", kernel, opt_in=True))
