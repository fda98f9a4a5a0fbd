"""Arrays that one rank sends to another. They go by way of the hosts, and wait at the receiver's until asked for.

XLA has no transfer that one side can start alone. Two ranks would each have to stop their device for it at the
same point of their order, which `isend` and `irecv` do not promise.
"""

import contextlib
import functools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any, NamedTuple

import jax
import numpy as np

from torch_pjrt._distributed import transfers
from torch_pjrt._execute.values import Failure
from torch_pjrt._runtime import links

_PATROL_SECONDS = 0.25
_MOST_BYTES_AT_ONCE = 1 << 20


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


def send(process: int, label: str, contents: str, array: np.ndarray | None) -> None:
    """Return once the data has left. The receiver need not have asked for it."""
    data = None if array is None else np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if process == jax.process_index():
        return _sort(Message(process, label, contents, None if data is None else data.copy()))
    link = links.for_messages[process]
    with _sending[process]:
        link.send_bytes(json.dumps([label, contents, None if data is None else data.size]).encode())
        for part in () if data is None else _parts(data):
            link.send_bytes(part.data)
    return None


def request(senders: Sequence[int], label: str, deliver: Callable[[Message | Failure], None], seconds: float) -> None:
    """`deliver` gets the first such message, now or on another thread."""
    wanted = _Request(senders, label, deliver, seconds, time.monotonic())
    with _lock:
        place = next((place for place, message in enumerate(_unclaimed) if wanted.takes(message)), None)
        if place is None:
            return _requests.append(wanted)
        message = _unclaimed.pop(place)
    return deliver(message)


@functools.cache
def start_receiving() -> None:
    threading.Thread(target=_receive, name="torch_pjrt messages", daemon=True).start()


def _parts(data: np.ndarray) -> list[np.ndarray]:
    return [data[start : start + _MOST_BYTES_AT_ONCE] for start in range(0, data.size, _MOST_BYTES_AT_ONCE)]


def _receive() -> None:
    while True:
        senders: dict[Any, int] = {link: p for p, link in list(links.for_messages.items()) if p not in _gone}
        for link in connection.wait(senders, _PATROL_SECONDS):
            message = None
            with contextlib.suppress(EOFError, OSError):
                message = _read(senders[link], link)
            if message is None:
                _gone.add(senders[link])
            else:
                _sort(message)
        _fail_hopeless_requests()


def _read(sender: int, link: Any) -> Message:
    label, contents, size = json.loads(link.recv_bytes())
    data = None if size is None else np.empty(size, np.uint8)
    for part in () if data is None else _parts(data):
        link.recv_bytes_into(part)
    return Message(sender, label, contents, data)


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
            wanted.deliver(transfers.failure(f"Nothing came from processes {list(wanted.senders)} {reason}."))


def _why_hopeless(wanted: _Request) -> str | None:
    if _gone.issuperset(wanted.senders):
        return f"{wanted.label}, as they have exited or died"
    is_late = time.monotonic() - wanted.since > wanted.seconds
    return f"{wanted.label} within {wanted.seconds:g} seconds" if is_late else None
