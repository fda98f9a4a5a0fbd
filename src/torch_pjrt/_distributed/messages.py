"""Arrays that one rank sends to another. They go by way of the hosts, and wait at the receiver's until asked for.

XLA has no transfer that one side can start alone. Two ranks would each have to stop their device for it at the
same point of their order, which `isend` and `irecv` do not promise.
"""

import atexit
import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch.distributed as dist

from torch_pjrt._execute.values import Failure
from torch_pjrt._runtime import links
from torch_pjrt._shim import native

_PURPOSE = "messages"
_PATROL_SECONDS = 0.25
_FAREWELL_SECONDS = 30.0


class Message(NamedTuple):
    sender: int  # a process
    label: str  # its group and tag, by which it is asked for
    contents: str  # what the sender says it is, or why it has no data
    data: np.ndarray | None  # bytes


class _Request(NamedTuple):
    senders: Sequence[int]
    label: str
    deliver: Callable[[Message | Failure], None]
    seconds: float
    since: float

    def takes(self, message: Message) -> bool:
        return message.label == self.label and message.sender in self.senders


_lock = threading.Lock()
_unclaimed: list[Message] = []
_requests: list[_Request] = []
_gone: set[int] = set()
_sending = defaultdict[int, threading.Lock](threading.Lock)
_listeners: dict[links.Links, list[threading.Thread]] = {}
_routes: dict[int, links.Links] = {}  # by process


def connect(processes: Sequence[int], seconds: float) -> None:
    """Each of the processes calls this."""
    if len(processes) > 1 and (route := links.between(processes, _PURPOSE, seconds)) not in _listeners:
        new = [process for process in route.others if _routes.setdefault(process, route) is route]
        _listeners[route] = [_started(functools.partial(_listen, process)) for process in new]
    _start_patrolling()


def send(process: int, label: str, contents: str, array: np.ndarray | None) -> None:
    """Return once the data has left. The receiver need not have asked for it."""
    data = None if array is None else np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    if process == jax.process_index():
        return _sort(Message(process, label, contents, None if data is None else data.copy()))
    route = _routes[process]
    with _sending[process]:
        sends = route.send_note(process, [label, contents, None if data is None else data.size])
        return links.wait_for([*sends, *(() if data is None else route.send(process, data))], links.FOREVER)


def request(senders: Sequence[int], label: str, deliver: Callable[[Message | Failure], None], seconds: float) -> None:
    """`deliver` gets the first such message, now or on another thread."""
    wanted = _Request(senders, label, deliver, seconds, time.monotonic())
    with _lock:
        place = next((place for place, message in enumerate(_unclaimed) if wanted.takes(message)), None)
        if place is None:
            return _requests.append(wanted)
        message = _unclaimed.pop(place)
    return deliver(message)


def hang_up() -> None:
    """A farewell is taken only after all that was sent before it. No thread may be inside gloo when Python exits."""
    if native.forked():
        return
    for process, route in _routes.items():
        with contextlib.suppress(RuntimeError):
            links.wait_for([] if process in _gone else route.send_note(process, None), _FAREWELL_SECONDS)
    for route, listeners in _listeners.items():
        route.close()
        for listener in listeners:
            listener.join(_FAREWELL_SECONDS)


def _started(work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, name="torch_pjrt messages", daemon=True)).start()
    return thread


def _listen(process: int) -> None:
    route = _routes[process]
    with contextlib.suppress(RuntimeError):
        while (note := route.read_note(process, links.FOREVER)) is not None:
            label, contents, size = note
            _sort(Message(process, label, contents, None if size is None else route.read(process, size, links.FOREVER)))
    _gone.add(process)


@functools.cache
def _start_patrolling() -> None:
    def patrol() -> None:
        while True:
            time.sleep(_PATROL_SECONDS)
            _fail_hopeless_requests()

    _started(patrol)
    atexit.register(hang_up)


def _sort(message: Message) -> None:
    with _lock:
        place = next((place for place, wanted in enumerate(_requests) if wanted.takes(message)), None)
        if place is None:
            return _unclaimed.append(message)
        wanted = _requests.pop(place)
    return wanted.deliver(message)


def _fail_hopeless_requests() -> None:
    with _lock:
        reasons = [(wanted, _why_hopeless(wanted)) for wanted in _requests]
        _requests[:] = [wanted for wanted, reason in reasons if reason is None]
    for wanted, reason in reasons:
        if reason is not None:
            wanted.deliver(
                Failure(dist.DistBackendError, f"Nothing came from processes {list(wanted.senders)} {reason}.")
            )


def _why_hopeless(wanted: _Request) -> str | None:
    if _gone.issuperset(wanted.senders):
        return f"{wanted.label}, as they have exited or died"
    is_late = time.monotonic() - wanted.since > wanted.seconds
    return f"{wanted.label} within {wanted.seconds:g} seconds" if is_late else None
