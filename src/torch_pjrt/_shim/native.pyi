from collections.abc import Callable, Sequence
from typing import Any

import torch

class Recipe:
    def __init__(
        self, plan: object, device: int, draws: int, written: Sequence[int], returns: Sequence[object]
    ) -> None: ...

def on_first_use(callback: Callable[[], None]) -> None: ...
def open(device_count: int, capacity: int) -> None: ...
def device_count() -> int:
    """Zero before the device's first use."""

def forked() -> bool: ...
def checked_index(index: int) -> int:
    """Start the device, and return `index` (the current device's for -1) or raise."""

def current_device() -> int: ...
def set_device(index: int) -> None: ...
def default_generator(index: int) -> torch.Generator: ...
def seed_all(seed: int) -> None: ...
def draw(generator: torch.Generator | None, index: int) -> tuple[int, int]:
    """Use up one offset, and return the seed and that offset."""

def pause_draws(paused: bool) -> bool: ...
def locate(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The storage's serial number and size in bytes, and the tensor's offset in elements."""

def resize_storage(tensor: torch.Tensor, nbytes: int) -> None: ...
def take_freed() -> list[int]:
    """The serial numbers of the storages that died since the last call."""

def usage(index: int) -> tuple[int, int]:
    """The bytes in live storages now, and at most."""

def set_peak(index: int, peak: int) -> None: ...
def connect(
    recipes: dict[bytes, Recipe],
    resolve: Callable[[int, bytes, list[Any]], Recipe | list[Any]],
    record: Callable[..., None],
    fallback: Callable[[str, str, list[Any]], list[Any]],
) -> None: ...
def plainly(function: Callable[[], Any]) -> Any:
    """Call `function` below autograd, autocast, functorch and any mode."""

def is_serving() -> bool:
    """Whether this thread is planning, replaying or falling back for the device."""

def with_numbers_as_tensors(call: Callable[[], Any]) -> Any: ...
def route(namespace: str, name: str, operator_id: int, runtime_mask: int) -> None: ...
def call_operator(name: str, overload: str, arguments: Sequence[Any]) -> list[Any]: ...
