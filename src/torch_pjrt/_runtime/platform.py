"""What the core asks of the hardware. These defaults serve any PJRT plugin, and `_platforms` has those that differ."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # importing the package must not import JAX
    import jax
    import torch
    from jax.extend.core import Jaxpr

T = TypeVar("T")
Setting = bool | int | float | str
Options = tuple[tuple[str, Setting], ...]


@dataclass(frozen=True, eq=False)
class Platform:
    name: str  # for people: "CPU", "CUDA" or "TPU"

    # Its own forms of lowerings, by an op's name or by a function that is marked `replaceable`.
    forms: Mapping[Hashable, Callable[..., Any]] = field(default_factory=dict)
    # Compile options that guard values. Beside each setting is what happens without it.
    guards: Mapping[str, tuple[Setting, str]] = field(default_factory=dict)
    # Custom calls that are ready without JAX's having lowered them.
    own_calls: frozenset[str] = frozenset()

    # Its devices are the host's processor and memory, so torch's CPU kernels can work on their arrays.
    is_host: bool = False
    # Several processes of one machine can each take a device.
    splits_between_processes: bool = False
    has_fast_doubles: bool = False
    has_fast_halves: bool = True
    has_fast_exact_division: bool = False
    # The host launches each turn of a loop, and waits for the device to learn of a branch or of an unknown count.
    waits_to_branch: bool = False

    # The elements that a device reads and writes while the host records one tensor: an estimate, from 1 TB/s and 10 µs.
    work_of_recording: int = 2_500_000

    attention: Any = None  # its fused kernel: see `_lowering/attention/kernels.py`
    attention_tile_side: int = 1024  # smaller tiles would take more turns of a loop
    pallas_block: int = 128

    def start(self) -> None:
        """Prepare the process, when the device is first used."""

    def device_memory(self, device: Any) -> int:
        """Return its bytes. If the plugin does not say, a huge number that any mesh can multiply."""
        return (device.memory_stats() or {}).get("bytes_limit", 1 << 44)

    def cache_key(self) -> Any:
        """Return whatever else a compiled program depends on."""

    def products_skip_padding(self) -> bool:
        return False

    def review(self, jaxpr: Jaxpr) -> None:
        """Raise Unsupported for a traced lowering that the compiler is known to refuse."""

    def lowering_for(self, devices: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Return the context in which one of our own programs is traced and lowered."""
        return contextlib.nullcontext()

    def lower(self, program: jax.stages.Traced, devices: int) -> jax.stages.Lowered:
        return program.lower()

    def options_for(self, given: Options, devices: int) -> Options:
        """Return the options for a program that `lower` made."""
        return given

    def before_compile(self, program: jax.stages.Lowered) -> None:
        """Raise NotImplementedError for a program that the compiler would not survive."""

    def after_compile(self) -> None:
        pass

    def run(self, launch: Callable[[], T], allocated_bytes: int, devices: int) -> T:
        return launch()

    def copy_on_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def runs_pallas(self) -> bool:
        return True

    def pallas_call(self, kernel: Callable[..., None], **options: Any) -> Callable[..., Any]:
        from jax.experimental import pallas

        return pallas.pallas_call(kernel, **options)


known: dict[str, Callable[[], Platform]] = {}  # by JAX's name


def named(name: str) -> Platform:
    return known[name]() if name in known else Platform(name.upper())
