"""`torch.xla.XLAGraph` and `torch.xla.graph`, which stand for CUDA's graphs."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.streams import index_of
from torch_pjrt._shim import native


class XLAGraph:
    """The ops between `capture_begin` and `capture_end`, which `replay` runs with none of their Python code.

    XLA plans a program's memory itself, so pools and error modes are accepted and mean nothing.
    """

    def __init__(self, keep_graph: bool = False, *, pool: Any = None, capture_error_mode: str = "default") -> None:
        self._steps: list[Any] | None = None
        self._capture: contextlib.AbstractContextManager[None] | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "default") -> None:
        if self._steps is not None or self._capture is not None:
            raise RuntimeError("This graph has a capture already. Call reset() before you capture another.")
        device = index_of(None)
        from torch_pjrt._record import captured_steps

        self._found: list[Any] = []
        capture = captured_steps.capturing(device, self._found)
        capture.__enter__()
        self._capture = capture

    def capture_end(self) -> None:
        self.__exit__(None, None, None)

    @hidden_from_dynamo
    def replay(self) -> None:
        """Run the ops on what their tensors hold now, and write the results into the same tensors."""
        if self._steps is None:
            raise RuntimeError("This graph has no capture to replay.")
        index_of(None)  # raises in a forked child
        for step in self._steps:
            step.run()

    def instantiate(self) -> None:
        """Do nothing: the program is compiled at the first replay."""

    def reset(self) -> None:
        self._steps, self._found = None, []

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def __enter__(self) -> Self:
        self.capture_begin()
        return self

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            raise RuntimeError("This graph is not being captured.")
        capture.__exit__(error_type, error, traceback)
        self._steps = self._found if error is None else None


@contextlib.contextmanager
def graph(
    xla_graph: XLAGraph, pool: Any = None, stream: Any = None, capture_error_mode: str = "default"
) -> Iterator[None]:
    """Capture the block's ops into `xla_graph`, and run none of them."""
    with xla_graph:
        yield


def is_current_stream_capturing() -> bool:
    return bool(getattr(native.thread_recorder(), "is_capturing_step", False))
