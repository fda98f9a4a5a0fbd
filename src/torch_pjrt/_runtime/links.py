"""Bytes between the processes of a JAX cluster, on torch's gloo. A call to the coordinator costs far more."""

import contextlib
import functools
import json
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist

from torch_pjrt._private import internals

FOREVER = 365 * 86400.0  # seconds
_FRAME_BYTES, _LENGTH_BYTES = 256, 4  # gloo's receiver has to know a size, so a longer note follows its frame
_FRAME, _REST, _NEVER_SENT = range(3)  # tags


class Links:
    """A process's connections to some others. One thread at a time sends to each, and one reads from each.

    A send ends once its receiver asks for it. Each wait raises RuntimeError if the other process has gone, or if time
    runs out, which closes all of the connections.
    """

    def __init__(self, processes: Sequence[int], purpose: str, seconds: float) -> None:
        self.others = [process for process in processes if process != jax.process_index()]
        self._ranks = {process: rank for rank, process in enumerate(processes)}
        self._store = _Store(f"torch_pjrt/{purpose}/{hash(tuple(processes))}", seconds)
        options = internals.GlooOptions()
        with yielding_threads():
            options._devices = [_interface()]
        options._threads, options._timeout = 1, _duration(seconds)
        self._gloo: Any = dist.ProcessGroupGloo(self._store, self._ranks[jax.process_index()], len(processes), options)  # type: ignore[call-overload, arg-type, unused-ignore]

    def send_note(self, process: int, note: Any) -> list[dist.Work]:
        """Start sending anything that JSON holds."""
        text = json.dumps(note).encode()
        whole = np.frombuffer(bytearray(len(text).to_bytes(_LENGTH_BYTES) + text).ljust(_FRAME_BYTES), np.uint8)
        return [*self.send(process, whole[:_FRAME_BYTES], _FRAME), *self.send(process, whole[_FRAME_BYTES:])]

    def read_note(self, process: int, seconds: float) -> Any:
        frame = self.read(process, _FRAME_BYTES, seconds, _FRAME).tobytes()
        end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES])
        if end > _FRAME_BYTES:
            frame += self.read(process, end - _FRAME_BYTES, seconds).tobytes()
        return json.loads(frame[_LENGTH_BYTES:end])

    def send(self, process: int, data: np.ndarray, tag: int = _REST) -> list[dist.Work]:
        return [self._gloo.send([torch.from_numpy(data)], self._ranks[process], tag)] if data.size else []

    def read(self, process: int, size: int, seconds: float, tag: int = _REST) -> np.ndarray:
        data = np.empty(size, np.uint8)
        if size:
            self._gloo.recv([torch.from_numpy(data)], self._ranks[process], tag).wait(_duration(seconds))
        return data

    def close(self) -> None:
        """End every wait on these connections, here and at their other ends. Only a timeout makes gloo do that."""
        for process in self.others:
            with contextlib.suppress(RuntimeError):
                self.read(process, 1, 0, _NEVER_SENT)


@contextlib.contextmanager
def yielding_threads() -> Iterator[None]:
    """Threads that start in here never take a core from a running thread when they wake.

    gloo's reader spins until it gets a lock, which the thread that it has just displaced may hold.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, policy, priority)
        yield


def wait_for(sends: Sequence[dist.Work], seconds: float) -> None:
    for work in sends:
        work.wait(_duration(seconds))


_made: dict[str, list[tuple[set[int], Links]]] = {}
_connecting = threading.Lock()


def between(processes: Sequence[int], purpose: str, seconds: float) -> Links:
    """Return links that reach these processes. If there are none yet, each of the processes has to call this."""
    with _connecting:
        made = _made.setdefault(purpose, [])
        if (links := next((links for members, links in made if members.issuperset(processes)), None)) is None:
            made.append((set(processes), links := Links(sorted(processes), purpose, seconds)))
        return links


def made_for(purpose: str) -> list[Links]:
    return [links for _, links in _made.get(purpose, ())]


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(max(seconds, 1e-3), FOREVER))  # to gloo, 0 means its default


class _Store(dist.Store):
    """JAX's coordinator, as what gloo exchanges addresses through. A cluster need not have a store of torch's."""

    def __init__(self, folder: str, seconds: float) -> None:
        super().__init__()
        self._coordinator: Any = internals.cluster_state.client
        self._folder, self._milliseconds = folder, min(int(seconds * 1e3) if seconds < FOREVER else 2**31, 2**31 - 1)

    def set(self, key: str, value: Any) -> None:
        self._coordinator.key_value_set_bytes(f"{self._folder}/{key}", value, allow_overwrite=True)

    def get(self, key: str) -> bytes:
        return self._coordinator.blocking_key_value_get_bytes(f"{self._folder}/{key}", self._milliseconds)

    def wait(self, keys: list[str], *_: Any) -> None:  # type: ignore[override, unused-ignore]
        for key in keys:
            self.get(key)


@functools.cache
def _interface() -> Any:
    """Return gloo's device for the interface that leads to the coordinator."""
    host, _, port = str(internals.cluster_state.coordinator_address).rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # only looks the route up: nothing is sent
        return dist.ProcessGroupGloo.create_device(hostname=route.getsockname()[0])
