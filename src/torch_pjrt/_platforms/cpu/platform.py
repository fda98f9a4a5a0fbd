"""What differs on the CPU platform."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from torch_pjrt._lowering import sealing
from torch_pjrt._platforms.cpu import (
    allocator,
    library,
    memory,
    padded_products,
    reductions,
    subnormals,
    threads,
    weight_products,
)
from torch_pjrt._platforms.cpu.flash import CpuFlash
from torch_pjrt._platforms.cpu.forms import FORMS
from torch_pjrt._private import internals
from torch_pjrt._runtime import options
from torch_pjrt._runtime.platform import Options, Platform, Setting, T

_GUARDS: dict[str, tuple[Setting, str]] = {
    "xla_cpu_enable_fast_min_max": (False, "maximum and minimum lose NaN"),
    "xla_cpu_experimental_ynn_fusion_type": ("", "large reductions can lose NaN, give wrong values or crash"),
    "xla_cpu_ftz": (False, "subnormal numbers become zero"),
    # `_lowering/sealing.py` stops the rules that are known. Only this platform can do without all of them.
    # With no simplifier to tidy up after it, the second pass piles up transposes until the compiler's stack overflows.
    options.DISABLED_PASSES: ("algsimp,reshape-mover", "XLA's simplifier can change values"),
}
# For a program on one device. As rules of lowering, these also reach into loops and the user's JAX functions.
_RULES: Any = (*reductions.RULES, (sealing.sealed_p, sealing.left_out))


class Cpu(Platform):
    def start(self) -> None:
        allocator.keep_freed_memory()
        threads.keep_to_share()

    def device_memory(self, device: Any) -> int:
        return memory.total()

    def cache_key(self) -> int:
        """Programs split their work by the number of threads."""
        return threads.count()

    def products_skip_padding(self) -> bool:
        return padded_products.are_served()

    def lowering_for(self, devices: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return library.lowering_for(devices)

    def lower(self, program: jax.stages.Traced, devices: int) -> jax.stages.Lowered:
        if devices > 1:
            return program.lower()
        return internals.lower_with_rules(program, _RULES)

    def options_for(self, given: Options, devices: int) -> Options:
        return given if devices > 1 else options.without_pass(given, reductions.XLA_PASS)

    def after_compile(self) -> None:
        allocator.release_freed_memory()

    def run(self, launch: Callable[[], T], allocated_bytes: int, devices: int) -> T:
        threads.make_room_for(allocated_bytes)
        is_here = devices == 1 and allocator.prefers_own_thread(allocated_bytes)
        return allocator.on_this_thread(launch) if is_here else launch()

    def copy_on_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        threads.copy_on_host(target, source)

    def pallas_call(self, kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
        return super().pallas_call(kernel, interpret=True, **options)


PLATFORM = Cpu(
    "CPU",
    forms=FORMS,
    guards=_GUARDS,
    own_calls=frozenset([library.CALL, weight_products.CALL, subnormals.CALL]),
    is_host=True,
    splits_between_processes=True,
    has_fast_doubles=True,
    has_fast_halves=False,
    has_fast_exact_division=True,
    work_of_recording=25_000,
    attention=CpuFlash(),
    attention_tile_side=256,  # a tile's scores should stay in the cache
)
