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
from torch_pjrt._distributed import pending
from torch_pjrt._distributed.operands import Targets, can_replace, expecting
from torch_pjrt._execute import arrivals
from torch_pjrt._execute.values import Failure
from torch_pjrt._runtime import agreement
from torch_pjrt._shim import native


def failure(message: str, cause: BaseException | None = None) -> Failure:
    return Failure(dist.DistBackendError, message, cause)


class Transfer:
    """What other threads hold of a `Work`. It has no tensor on the device, so their timing decides no tensor's life.

    Which tensors are alive at a cut is part of a graph: a loop would compile again whenever a thread was late.
    """

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self.ended: Future[Failure | None] = Future()
        self.sender: int | None = None

    def end(self, outcome: Failure | None) -> None:
        if outcome is not None:
            self.targets.fail(outcome)
            if not arrivals.failures or arrivals.failures[-1].was_raised:  # later ones mostly follow from it
                arrivals.failures.append(outcome)
        self.ended.set_result(outcome)


class Work(dist.Work):
    """As with NCCL, waiting for tensors on the device only orders later ops after the transfer."""

    def __init__(self, tensors: Sequence[torch.Tensor] = (), blocks: bool = False) -> None:
        super().__init__()
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.transfer = Transfer(Targets([expecting(self._stand_in(each)) for each in tensors if each.numel()]))
        self.ended = self.transfer.ended
        self._is_pending = False
        self._on_wait: Sequence[Callable[[], None]] = ()
        self._tensors, self._blocks = list(tensors), blocks or not all(tensor.is_xla for tensor in tensors)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A transfer can only replace a whole storage."""
        if not tensor.is_xla or can_replace(tensor):
            return tensor
        self._copies.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)))
        return self._copies[-1][1]

    def record_copies(self) -> None:
        """Record the copies into tensors that are only part of their storage.

        The next cut then waits for the transfer.
        """
        while self._copies:
            tensor, whole = self._copies.pop(0)
            tensor.data.copy_(whole)  # as with other backends, autograd does not see the write

    @classmethod
    def recorded(
        cls, tensors: Sequence[torch.Tensor], on_wait: Sequence[Callable[[], None]], blocks: bool = False
    ) -> "Work":
        """Its collective is on the tape, and stays there unless somebody asks for its end."""
        work = cls(blocks=blocks)
        work._tensors, work._is_pending, work._on_wait = list(tensors), True, on_wait
        return work

    def _hasten(self) -> Future[Failure | None]:
        if self._is_pending:
            self._is_pending = False
            pending.finish_in_background(self.ended)
        return self.ended

    @classmethod
    def that_wrote(cls, tensors: Sequence[torch.Tensor], parts: Sequence["Work"] = ()) -> "Work":
        """It ends once its parts have."""
        blocks = any(part._blocks for part in parts)
        if any(part._is_pending for part in parts):
            return cls.recorded(tensors, [call for part in parts for call in part._on_wait], blocks)
        work = cls(blocks=blocks)
        work._tensors = list(tensors)
        # A future keeps its callbacks, so one that held a work would keep its tensors until the cycle is collected.
        whole, endings = work.ended, [part.ended for part in parts]

        def end(_: Any = None) -> None:
            whole.set_result(next(filter(None, (ending.result() for ending in endings)), None))

        endings[-1].add_done_callback(end) if parts else end()
        return work

    @hidden_from_dynamo
    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout, it does wait on the host."""
        for call in self._on_wait:
            call()
        self.record_copies()
        if self._blocks or timeout:
            self._block(timeout.total_seconds() if timeout else None)
        return True

    def _block(self, seconds: float | None) -> None:
        if not futures.wait([self._hasten()], seconds).done:
            raise dist.DistBackendError(f"The transfer has not ended within {seconds:g} seconds.")
        if (outcome := self.ended.result()) is not None:
            raise outcome.exception()

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if is_done := self._hasten().done():
            self.record_copies()
        return is_done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        outcome = self.ended.result() if self._hasten().done() else None
        return outcome and outcome.exception()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        self._block(None)
        assert self.transfer.sender is not None
        return self.transfer.sender

    source_rank = _source_rank

    @hidden_from_dynamo
    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        if not self._blocks:
            future.set_result(self.result())
            return future
        self._hasten().add_done_callback(lambda _: future.set_result(None))
        return future.then(lambda _: self.result())  # so that C++ callers see an error as one


class Worker:
    """A thread that does its tasks in the order of their calls. Each gives its failure, or None."""

    def __init__(self, name: str) -> None:
        self._name, self._starting = name, threading.Lock()
        self._tasks = queue.SimpleQueue[tuple[Callable[[], Failure | None], Transfer]]()
        self._is_started = False

    def submit(self, task: Callable[[], Failure | None], transfer: Transfer) -> None:
        arrivals.under_way.add(transfer.ended)
        transfer.ended.add_done_callback(arrivals.under_way.discard)
        with self._starting:
            if not self._is_started:
                threading.Thread(target=self._serve, name=f"torch_pjrt {self._name}", daemon=True).start()
            self._is_started = True
            self._tasks.put((task, transfer))

    def _serve(self) -> None:
        while True:
            self._do(*self._tasks.get())

    def _do(self, task: Callable[[], Failure | None], transfer: Transfer) -> None:
        try:
            outcome = task()
        except Exception as error:
            outcome = failure(f"One of the {self._name} failed. Another rank may have died: {error}", error)
        transfer.end(outcome)


def finish_at_exit() -> None:
    """Have transfers end before the device and the cluster shut down, whose handlers were registered earlier."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _at_exit() -> None:
    has_crashed = getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")
    if not (native.forked() or has_crashed):
        try:
            pending.finish("the process is ending")
            arrivals.finish()  # Python prints what it raises, and goes on exiting
        finally:
            agreement.say_farewell()
