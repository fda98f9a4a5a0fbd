"""Ends this process if it waits for another that will never come. XLA's collectives cannot be interrupted."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax

from torch_pjrt._private import internals
from torch_pjrt._runtime import agreement

PATROL_SECONDS = 15.0
patience_seconds = 600.0  # the process group "xla" sets it to its own timeout

_LEFT = "torch_pjrt/left"
_waits: dict[object, tuple[set[int], float]] = {}  # for which processes, and since when


def start() -> None:
    threading.Thread(target=_patrol, name="torch_pjrt watchdog", daemon=True).start()


@contextlib.contextmanager
def waiting_for(processes: Iterable[int]) -> Iterator[None]:
    _waits[token := object()] = (set(processes), time.monotonic())
    try:
        yield
    finally:
        del _waits[token]


def announce_leaving() -> None:
    """A process that exits stays connected until all do, so the others would not notice otherwise."""
    agreement.say_farewell()
    if internals.cluster_state.client is not None:
        internals.cluster_state.client.key_value_set(f"{_LEFT}/{jax.process_index()}", "", allow_overwrite=True)


def exit_at_once() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


def _patrol() -> None:
    coordinator: Any = internals.cluster_state.client
    suspect = None  # a process can leave just after its last collective, while we still finish ours
    while True:
        time.sleep(PATROL_SECONDS)
        if (wait := next(iter(list(_waits.values())), None)) is None:
            continue
        processes, since = wait
        left = processes & {int(key.rpartition("/")[2]) for key, _ in coordinator.key_value_dir_get(_LEFT)}
        if left and wait is suspect:
            _give_up(f"process {min(left)} has exited")
        if time.monotonic() - since > patience_seconds + PATROL_SECONDS:
            _give_up(f"the timeout of {patience_seconds:g} seconds has passed")
        suspect = wait if left else None


def _give_up(reason: str) -> NoReturn:
    print(f"torch_pjrt: process {jax.process_index()} stops, as it waits for the others but {reason}.", file=sys.stderr)
    exit_at_once()
