"""The threads that move data between ranks, and the work objects by which callers follow them."""

import atexit
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._distributed.operands import Targets
from torch_pjrt._execute import arrivals
from torch_pjrt._execute.values import Failure
from torch_pjrt._runtime import links
from torch_pjrt._shim import native


def failure(message: str, cause: BaseException | None = None) -> Failure:
    return Failure(dist.DistBackendError, message, cause)


class Work(dist.Work):
    """As with NCCL, waiting for tensors on the device only orders later ops after the transfer."""

    def __init__(self, tensors: Sequence[torch.Tensor] = (), blocks: bool = False) -> None:
        super().__init__()
        self.targets = Targets(tensors)
        self.ended: Future[Failure | None] = Future()
        self.sender: int | None = None
        self._tensors, self._blocks = list(tensors), blocks or self.targets.any_on_host

    @classmethod
    def that_wrote(cls, tensors: Sequence[torch.Tensor], parts: Sequence["Work"] = ()) -> "Work":
        """It ends once its parts have."""
        work = cls(blocks=any(part._blocks for part in parts))
        work._tensors = list(tensors)

        def end(_: Any = None) -> None:
            work.ended.set_result(next(filter(None, (part.ended.result() for part in parts)), None))

        parts[-1].ended.add_done_callback(end) if parts else end()
        return work

    def end(self, outcome: Failure | None) -> None:
        if outcome is not None:
            self.targets.fail(outcome)
            if not arrivals.failures or arrivals.failures[-1].was_raised:  # later ones mostly follow from it
                arrivals.failures.append(outcome)
        self.ended.set_result(outcome)

    @hidden_from_dynamo
    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout, it does wait on the host."""
        self.targets.record_copies()
        if self._blocks or timeout:
            self._block(timeout.total_seconds() if timeout else None)
        return True

    def _block(self, seconds: float | None) -> None:
        if not futures.wait([self.ended], seconds).done:
            raise dist.DistBackendError(f"The transfer has not ended within {seconds:g} seconds.")
        if (outcome := self.ended.result()) is not None:
            raise outcome.exception()

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if is_done := self.ended.done():
            self.targets.record_copies()
        return is_done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        outcome = self.ended.result() if self.ended.done() else None
        return outcome and outcome.exception()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        self._block(None)
        assert self.sender is not None
        return self.sender

    source_rank = _source_rank

    @hidden_from_dynamo
    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        if not self._blocks:
            future.set_result(self.result())
            return future
        self.ended.add_done_callback(lambda _: future.set_result(None))
        return future.then(lambda _: self.result())  # so that C++ callers see an error as one


class Worker:
    """A thread that does its tasks in the order of their calls. Each gives its failure, or None."""

    def __init__(self, name: str) -> None:
        self._name, self._starting = name, threading.Lock()
        self._tasks = queue.SimpleQueue[tuple[Callable[[], Failure | None], Work]]()
        self._last: Future[Any] | None = None

    def submit(self, task: Callable[[], Failure | None], work: Work) -> None:
        arrivals.under_way.add(work.ended)
        work.ended.add_done_callback(arrivals.under_way.discard)
        with self._starting:
            if self._last is None:
                threading.Thread(target=self._serve, name=f"torch_pjrt {self._name}", daemon=True).start()
            self._last = work.ended
            self._tasks.put((task, work))

    def drain(self) -> None:
        if self._last is not None:
            futures.wait([self._last])

    def _serve(self) -> None:
        while True:
            self._do(*self._tasks.get())

    def _do(self, task: Callable[[], Failure | None], work: Work) -> None:
        try:
            outcome = task()
        except Exception as error:
            outcome = failure(f"One of the {self._name} failed. Another rank may have died: {error}", error)
        work.end(outcome)


def finish_at_exit() -> None:
    """Before the device and the cluster shut down, whose handlers were registered earlier."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _at_exit() -> None:
    has_crashed = getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")
    if not (native.forked() or has_crashed):
        try:
            arrivals.finish()  # Python prints what it raises, and goes on exiting
        finally:
            links.hang_up_all()
