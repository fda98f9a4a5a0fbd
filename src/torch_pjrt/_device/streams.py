"""`torch.xla.Stream` and `Event`. A thread's work on a device is one ordered queue, so a stream is only a name."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import torch

from torch_pjrt._private import internals
from torch_pjrt._shim import native

Device: TypeAlias = torch.device | str | int | None
_XLA = int(internals.DeviceType.XLA)
after_start: list[Callable[[], None]] = []  # to be called once the device has started


def index_of(device: Device) -> int:
    """Start the device, and return the index that `device` names."""
    if isinstance(device, str | torch.device):
        named = torch.device(device)
        if named.type != "xla":
            raise ValueError(f"Expected an xla device, but got: {device}")
        return index_of(named.index)
    if device is not None and (not hasattr(device, "__index__") or getattr(device, "ndim", 0) > 0):
        raise TypeError(f"Expected an xla device, its name or its index, but got {type(device).__name__}.")
    return native.checked_index(-1 if device is None else device)


class Stream(internals.Stream):
    """Work on all of a device's streams runs in the order in which it was recorded, whatever their priorities."""

    _contexts: list["StreamContext"]

    def __new__(cls, device: Device = None, priority: int = 0) -> Self:
        return super().__new__(cls, torch.device("xla", index_of(device)), priority=priority)

    def __enter__(self) -> Self:
        self.__dict__.setdefault("_contexts", []).append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._contexts.pop().__exit__()


class _EventType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, internals.Event) and instance.device.type == "xla"


class Event(internals.Event, metaclass=_EventType):
    """A place in the device's work. With `enable_timing`, recording it starts all that is pending."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Self:
        if interprocess:
            raise NotImplementedError("xla events cannot be shared between processes.")
        # Not of this class: torch's methods that take an event refuse a subclass.
        return internals.Event("xla", enable_timing=enable_timing, blocking=blocking)


class StreamContext:
    """A context in which a stream and its device are the current ones. With None it does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream if stream is None else _checked(stream)

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous = current_stream(self.stream.device_index), current_stream()
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for previous in self._previous:
                set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def current_stream(device: Device = None) -> Stream:
    index = index_of(device)
    return _stream_with_id(native.current_stream(index), index)


def default_stream(device: Device = None) -> Stream:
    return _stream_with_id(0, index_of(device))


def set_stream(stream: torch.Stream | None) -> None:
    """Make the stream, and its device, current in this thread."""
    if stream is not None:
        index = index_of(_checked(stream).device_index)
        native.set_device(index)
        native.set_stream(index, stream.stream_id)


def _stream_with_id(stream_id: int, index: int) -> Stream:
    return internals.Stream.__new__(Stream, stream_id=stream_id, device_index=index, device_type=_XLA)


def _checked(stream: Any) -> torch.Stream:
    if not isinstance(stream, internals.Stream):
        raise TypeError(f"Expected a stream, but got {type(stream).__name__}.")
    if stream.device.type != "xla":
        raise ValueError(f"Expected a stream of the xla device, but got one of {stream.device}.")
    return stream
