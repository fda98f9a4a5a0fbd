"""The least time that a step could take: its arithmetic at the machine's best rate, or its weights at its bandwidth."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from harness import seconds_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS

# The backward pass reads a weight and writes its gradient. AdamW reads four arrays and writes three.
FURTHER_PASSES_IN_TRAINING = 9


@dataclass
class Machine:
    float32_rate: float  # FLOP/s of a large product, by torch or by the device, whichever is faster
    bfloat16_rate: float
    bandwidth: float  # bytes/s that an addition in place reads and writes

    @classmethod
    def measure(cls, baseline: str) -> "Machine":
        import torch_pjrt  # noqa: F401 (it adds the device)

        side = 2048 if baseline == "cpu" else 8192
        float32, bfloat16 = (
            max(_product_rate(device, dtype, side) for device in (baseline, "xla"))
            for dtype in (torch.float32, torch.bfloat16)
        )
        x = torch.zeros(1 << 26, device=baseline)
        return cls(float32, max(float32, bfloat16), 2 * x.nbytes / _best_seconds(lambda: x.add_(1)))

    def least_seconds(self, name: str) -> tuple[float, str]:
        """And which limit sets it. Arithmetic is that of products and convolutions, with all of attention's scores."""
        workload, weights = WORKLOADS[name](), []

        def note_weights(module: nn.Module, _: object) -> None:
            if not isinstance(module, nn.Embedding):
                weights.extend(each.nbytes for each in module.parameters(recurse=False))

        for module in workload.model.modules():
            module.register_forward_pre_hook(note_weights)
        rate = self.bfloat16_rate if workload.autocast else self.float32_rate
        workload.autocast = False  # the count is the same, and a CPU may be very slow at bfloat16
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            workload.step_on("cuda" if torch.cuda.is_available() else "cpu")()
        stored = sum(each.nbytes for each in workload.model.parameters())
        moved = sum(weights) + FURTHER_PASSES_IN_TRAINING * stored * workload.trains
        return max((counter.get_total_flops() / rate, "arithmetic"), (moved / self.bandwidth, "memory"))

    def __str__(self) -> str:
        rates = f"{self.float32_rate / 1e9:.0f} GFLOP/s in float32, {self.bfloat16_rate / 1e9:.0f} in bfloat16"
        return f"{rates}, and {self.bandwidth / 1e9:.0f} GB/s"


def _product_rate(device: str, dtype: torch.dtype, side: int) -> float:
    a, b = torch.randn(2, side, side).to(device, dtype)
    return 2 * side**3 / _best_seconds(lambda: a @ b)


def _best_seconds(compute: Callable[[], torch.Tensor]) -> float:
    def finish() -> None:
        result = compute()
        torch.get_device_module(result.device).synchronize()

    return min(seconds_of(finish) for _ in range(6))
