"""What libraries for quantization need in order to use the device."""

from collections.abc import Callable
from types import ModuleType

import torch

from torch_pjrt._private.patches import wrap


def patch_integer_products(kernels: ModuleType) -> None:
    """torchao would read each input on the host, to print it, and then multiply in int32."""

    def multiply(original: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._int_mm(a, b) if a.is_xla else original(a, b)

    wrap(kernels, "safe_int_mm", multiply)


def add_optimizer_kernel(kernels: ModuleType) -> None:
    """bitsandbytes' 8-bit update for the CPU is written in torch's ops, so it serves any device."""
    if (update := getattr(kernels, "_optimizer_update_8bit_blockwise_cpu", None)) is not None:
        torch.library.register_kernel("bitsandbytes::optimizer_update_8bit_blockwise", "xla", update)
