"""Finds out, before a collective or a program on a mesh starts, whether every rank is about to start the same one.

XLA pairs collectives by their order alone, so unlike ones would exchange the wrong data, or hang. Each rank tells
those 1, 2, 4, ... places after it what it does and what trouble it has heard of, so all end with one verdict.
"""

import contextlib
import json
import select
import threading
from collections.abc import Sequence
from typing import NamedTuple

from torch_pjrt._runtime import links

NONE, FAILED_INPUT, DIFFERENCE, ABSENCE = range(4)
_one_at_a_time = threading.Lock()


class Trouble(NamedTuple):
    kind: int = NONE  # the greatest prevails
    message: str = ""


def reach(processes: Sequence[int], rank: int, call: str, trouble: Trouble, seconds: float) -> Trouble:
    with _one_at_a_time:
        return _reach(processes, rank, call, trouble, seconds)


def _reach(processes: Sequence[int], rank: int, call: str, trouble: Trouble, seconds: float) -> Trouble:
    size = len(processes)
    for distance in (1 << power for power in range((size - 1).bit_length())):
        with contextlib.suppress(OSError):  # the rank that expects word from it reports that
            links.for_agreeing[processes[(rank + distance) % size]].send_bytes(json.dumps([call, *trouble]).encode())
        if trouble.kind != ABSENCE:
            other = (rank - distance) % size
            trouble = max(trouble, _hear(processes[other], other, rank, call, seconds))
    return trouble


def _hear(process: int, other: int, rank: int, call: str, seconds: float) -> Trouble:
    link, poller = links.for_agreeing[process], select.poll()
    poller.register(link, select.POLLIN)
    if not poller.poll(min(seconds * 1000, 2**31 - 1)):
        links.hang_up(link)  # or it would take the word that it was sent for a promise
        return Trouble(ABSENCE, f"Rank {other} did not join in {call} within {seconds:g} seconds.")
    try:
        theirs, *heard = json.loads(link.recv_bytes())
    except (EOFError, OSError):
        return Trouble(ABSENCE, f"Rank {other} has exited, died or given up, and did not join in {call}.")
    if theirs == call:
        return Trouble(*heard)
    calls = [f"rank {each} called {called}" for each, called in sorted([(rank, call), (other, theirs)])]
    return max(Trouble(*heard), Trouble(DIFFERENCE, f"The ranks differ: {', but '.join(calls)}."))
