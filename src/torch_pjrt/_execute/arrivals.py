"""Values that come from other processes. A thread of its own fills each, and whoever needs one waits here."""

import functools
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from torch_pjrt._execute.values import Failure, Value
from torch_pjrt._shim import native

_POLL_SECONDS = 0.05  # how soon a signal is answered

expected: dict[Value, Future[None]] = {}  # each has its type already, and leaves once it is filled or poisoned
under_way: set[Future[Any]] = set()  # collectives and sends, which a wait for the whole device includes
failures: list[Failure] = []  # of transfers, whose results may never be read


def pause_for_one(lock: native.Lock, values: Iterable[Value]) -> bool:
    """If one of them is still expected, wait a while without the lock, and return true: the caller looks again."""
    due = next(filter(None, map(expected.get, values)), None) if expected else None
    if due is not None:
        lock.pause(functools.partial(futures.wait, [due], _POLL_SECONDS))
    return due is not None


def pause_for_transfers(lock: native.Lock, shardings: Iterable[Any]) -> bool:
    """Likewise wait for the transfers under way, if work on these shardings involves other processes.

    Such work has collectives too, which must not overtake one that was called before.
    """
    due = list(under_way) if under_way and not all(each.is_fully_addressable for each in shardings) else []
    if due := [each for each in due if not each.done()]:
        lock.pause(functools.partial(futures.wait, due, _POLL_SECONDS))
    return bool(due)


def finish() -> None:
    """Wait for those under way, and raise a failure that nobody has seen. Hold no lock."""
    if under_way:
        futures.wait(list(under_way))
    while failures:
        if not (failure := failures.pop(0)).was_raised:
            raise failure.exception()
