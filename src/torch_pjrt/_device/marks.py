"""What a recorded `torch.Event` holds: a place in one thread's work on one device."""

import contextlib
import time
import weakref
from collections import deque
from typing import Any

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._execute import downloads, executor
from torch_pjrt._execute.state import Queue
from torch_pjrt._record import recorder
from torch_pjrt._runtime import executables
from torch_pjrt._shim import native


class Mark:
    """Without timing it is only a count of nodes, so making one does not wait. It cuts only to start a copy."""

    @hidden_from_dynamo
    def __init__(self, device: int, is_timed: bool) -> None:
        self.owner, self.device = recorder.current(), device
        self.queue, self.tape = self.owner.queue(device), self.owner.tapes[device]
        self.position = self.tape.start + len(self.tape)
        if self.queue.downloads and self.owner.rules.automatic_cuts and not self.owner.captures:
            with self.queue.state.lock:
                self._launch("an event follows a copy to the host")
                downloads.start(self.queue)
        if is_timed:
            self.owner.cut("an event with timing was recorded", device)
            self.clock = _clocks.setdefault(self.queue, _Clock())
            with self.queue.state.lock:
                self.reading = self.clock.read_after(self._statuses())

    @hidden_from_dynamo
    def is_reached(self) -> bool:
        """It starts the work before the mark, so that a loop which polls comes to an end."""
        with self.queue.state.lock:
            self._launch("an event or a stream was queried")
            if not all(status.is_ready() for status in self._statuses()):
                return False
            if not self.queue.downloads:
                return True
        self.wait()
        return True

    @hidden_from_dynamo
    def wait(self) -> None:
        with self.queue.state.lock:
            self._launch("an event or a stream was synchronized")
            executor.finish_before(self.queue, self.position)
        if self.owner is recorder.current():
            self.owner.raise_failure(self.device)

    @hidden_from_dynamo
    def milliseconds_until(self, other: "Mark") -> float:
        """Both have been reached."""
        self.clock.note_ended()
        other.clock.note_ended()
        return 1000 * (other.reading.seconds - self.reading.seconds)

    def _launch(self, reason: str) -> None:
        if self.tape.start < self.position:
            if self.owner is recorder.current():
                self.owner.cut(reason, self.device)
            else:
                self.owner.enqueue(self.device, reason)
        executor.launch_all(self.queue)

    def _statuses(self) -> list[Any]:
        return [flight.status for flight in self.queue.flights if flight.job.cut.start < self.position]


class _Reading:
    seconds: float


class _Clock:
    """The host's time at which programs are first seen to have ended. One queue's readings never go backwards."""

    def __init__(self) -> None:
        self._lock = native.Lock()
        self._due = deque[tuple[_Reading, list[Any]]]()

    def read_after(self, statuses: list[Any]) -> _Reading:
        reading = _Reading()
        self._due.append((reading, statuses))
        self.note_ended()
        if not hasattr(reading, "seconds"):
            executables.in_background(lambda: self._watch(statuses))
        return reading

    def note_ended(self) -> None:
        with self._lock:
            while True:  # on Python 3.13.0, Ctrl-C at a loop's own test would keep the lock
                if not (self._due and all(status.is_ready() for status in self._due[0][1])):
                    break
                self._due.popleft()[0].seconds = time.perf_counter()

    def _watch(self, statuses: list[Any]) -> None:
        for status in statuses:
            with contextlib.suppress(Exception):  # whoever settles the program raises its error
                status.block_until_ready()
        self.note_ended()


_clocks = weakref.WeakKeyDictionary[Queue, _Clock]()
