from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

class Value:
    """One storage's contents, which never change. The result of a job is filled when that job is launched."""

    array: Any  # a NumPy array while an upload waits on the host. Dropped once nothing can read it.
    type: Any  # an ArrayType, or None if it was never written
    failure: Any  # what spoiled it, or with an array, what held its last write back
    is_shared: bool  # JAX code can also see the array, so that it must never be donated

class Recording:
    numbers: list[Any]
    inputs: list[Value]
    def __len__(self) -> int: ...
    def nodes(self) -> list[tuple[Any, tuple[int, ...], int]]: ...
    def plans(self) -> tuple[Any, ...]: ...
    def phases(self) -> bytes: ...
    def line(self, position: int) -> tuple[CodeType, int] | None: ...

class Tape:
    """See csrc/tape.h. Storages are given by their ids."""

    recording: Recording
    input_storages: list[int]  # only of a private tape
    start: int
    has_checks: bool
    has_forward_checks: bool
    review_at: int
    cut_before: object
    def __init__(self, is_private: bool) -> None: ...
    def __len__(self) -> int: ...
    def snapshot(self) -> Recording: ...
    def find(self, storage: int) -> int | None: ...
    def source_of(self, storage: int) -> int: ...
    def has_written(self, value: Value) -> bool: ...
    def pending(self) -> list[tuple[int, int]]: ...
    def meets_new_tensors(self, position: int) -> bool: ...
    def cut(self) -> tuple[Recording, bytes, list[int], list[Value], frozenset[int]]:
        """Whoever takes the recording has to `stop_reading` its inputs."""

class Lock:
    """See csrc/signals.h."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def pause(self, wait: Callable[[], object]) -> None: ...

class Liveness:
    def __bool__(self) -> bool: ...

class IndexRule:
    """See csrc/signature.h."""

    def __init__(
        self, indices: int, dim_argument: int, ignored: int, offsets: int, dim: int | None, wraps: bool
    ) -> None: ...

class Route:
    def __init__(
        self, id: int, runtime_mask: int, plans_each_value: bool, mutates: bool, index_rule: IndexRule | None
    ) -> None: ...

MOST_MIRRORED: int  # elements of a storage that the host keeps a copy of

def on_first_use(callback: Callable[[], None]) -> None: ...
def open(device_count: int, capacity: int, local_rank: int) -> None: ...
def device_count() -> int:
    """Zero before the device's first use."""

def become_accelerator() -> bool:
    """Have a bare index mean this device. Return whether that could be done. See csrc/accelerator.h."""

def forked() -> bool: ...
def checked_index(index: int) -> int:
    """Start the device, and return `index` (the current device's for -1) or raise."""

def fail_at_exit() -> None:
    """Have the process end with status 1, once Python has shut down."""

def current_device() -> int: ...
def set_device(index: int) -> None: ...
def current_stream(index: int) -> int:
    """The id of this thread's current stream on a device. The default stream's is 0."""

def set_stream(index: int, stream: int) -> None: ...
def connect_marks(make: Callable[[int, bool], Any]) -> None:
    """`make(device, is_timed)` gives what a recorded event holds. See _device/marks.py."""

def default_generator(index: int) -> torch.Generator: ...
def seed_all(seed: int) -> None: ...
def draw(generator: torch.Generator | None, index: int) -> tuple[int, int]:
    """Use up one offset, and return the seed and that offset."""

def stand_in_generator(generator: torch.Generator | None) -> None: ...
def pause_draws(paused: bool) -> bool: ...
def locate(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The storage's id and size in bytes, and the tensor's offset in elements."""

def resize_storage(tensor: torch.Tensor, nbytes: int) -> None: ...
def stored(storage: int) -> Value | None: ...
def store(storage: int, value: Value) -> None: ...
def writer(storage: int) -> Tape | None:
    """The tape that has a newer value pending."""

def release_dead() -> None:
    """Drop the values of the storages that have died."""

def is_stored(value: Value) -> bool: ...
def is_donatable(value: Value) -> bool: ...
def is_alive(storage: int) -> bool: ...
def start_reading(values: Sequence[Value]) -> None: ...
def stop_reading(values: Sequence[Value]) -> None: ...
def note_contents(storage: int, host: torch.Tensor, may_keep: bool) -> None:
    """`host` is a CPU tensor with all of the storage's bytes, which never change. See csrc/contents.h."""

def share_contents(source: int, target: int) -> None: ...
def mirror(storage: int) -> bytearray | None: ...
def mirrored_item(tensor: torch.Tensor) -> Any:
    """The one element of a tensor that has a mirror, or else None."""

def forget_contents() -> None: ...
def trust_indices(trusts: bool) -> bool:
    """Say whether this thread's captures leave out the checks of indices. Return the earlier setting."""

def has_good_indices(route: Route, name: str, overload: str, arguments: Sequence[Any]) -> bool: ...
def thread_recorder() -> Any: ...
def adopt_thread(recorder: object) -> Liveness: ...
def switch_tapes(is_capturing: bool) -> None:
    """Have this thread ask for its tapes again."""

def rest_openmp() -> None: ...
def set_phase(phase: int) -> int: ...
def intercept(route: int) -> None:
    """Send each of this thread's calls of one route to Python, or with -1 none."""

def usage(index: int) -> tuple[int, int]:
    """The bytes in live storages now, and at most."""

def set_peak(index: int, peak: int) -> None: ...
def statistics(index: int) -> list[tuple[int, int, int]]:
    """For the bytes and for the count of storages: now, at most, and all that were ever allocated."""

def reset_peaks(index: int) -> None: ...
def large_storages(index: int) -> list[tuple[int, tuple[CodeType, int] | None]]:
    """The bytes of each, and the line that made it."""

def on_shortage(describe: Callable[[int], str]) -> None:
    """`describe(device)` gives the end of the allocator's error."""

def native_plan(plan: object, is_mirrored: bool, rule: int, sources: Sequence[int], size: int) -> object: ...
def connect(
    plans: dict[bytes, object],  # native plans, by their calls' keys
    file_roles: dict[str, int],
    resolve: Callable[[int, bytes, list[Any]], object],  # gives a native plan, or a list of the op's results
    route_late: Callable[[str, str], Route | None],
    fall_back: Callable[[str, str, list[Any]], list[Any]],
    tape_for: Callable[[int], Tape],
    hand_over: Callable[[int], None],  # another tape has this storage pending
    review: Callable[[int, bool], None],  # a device's tape has reached `review_at`, or if true, `cut_before`
    settle_index: Callable[[int, torch.Tensor, int, int | None], bool],  # see csrc/indices.h
) -> None: ...
def record(plan: object, storages: Sequence[int]) -> None:
    """For a plan that takes no numbers and returns nothing."""

def plainly(function: Callable[[], Any]) -> Any:
    """Call `function` below autograd, autocast, functorch and any mode."""

def is_serving() -> bool:
    """Whether this thread is planning, replaying or falling back for the device."""

def with_numbers_as_tensors(call: Callable[[], Any]) -> Any: ...
def add_kernel(namespace: str, name: str, route: Route) -> None: ...
def call_operator(name: str, overload: str, arguments: Sequence[Any]) -> list[Any]: ...
