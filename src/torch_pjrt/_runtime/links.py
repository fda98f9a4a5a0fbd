"""Direct connections between the processes of a JAX cluster. A call to its coordinator costs more than a collective."""

import contextlib
import hmac
import json
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import jax

from torch_pjrt._private import internals

_GREETING_BYTES, _GREETING_SECONDS = 64, 10

# By process. One thread at a time reads each kind.
for_agreeing: dict[int, Connection] = {}
for_messages: dict[int, Connection] = {}
_KINDS = (for_agreeing, for_messages)
_connecting = threading.Lock()


def connect(processes: Sequence[int], seconds: float) -> None:
    """Each of the processes calls this. It listens only until those with lower numbers have called in."""
    coordinator: Any = internals.cluster_state.client
    me, folder = jax.process_index(), f"torch_pjrt/links/{hash(tuple(sorted(processes)))}"
    with _connecting:
        if not (missing := sorted(set(processes) - {me, *for_messages})):
            return
        family, host = _own_address()
        with socket.create_server((host, 0), family=family, backlog=2 * len(missing)) as listener:
            secret = secrets.token_hex(16)
            coordinator.key_value_set(f"{folder}/{me}", json.dumps([host, listener.getsockname()[1], secret]))
            for other in (process for process in missing if process > me):
                *address, theirs = json.loads(
                    coordinator.blocking_key_value_get(f"{folder}/{other}", int(seconds * 1e3))
                )
                for kind, links in enumerate(_KINDS):
                    link = socket.create_connection(tuple(address), seconds)
                    link.sendall(f"{theirs} {kind} {me}".encode().ljust(_GREETING_BYTES))
                    links[other] = _framed(link)
            listener.settimeout(seconds)
            while not all(process in links for process in missing for links in _KINDS):
                _admit(listener.accept()[0], secret)


def hang_up(link: Connection) -> None:
    """Unlike closing it, this reaches the other end even if a forked child has the descriptor too."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(link.fileno())) as end:
        end.shutdown(socket.SHUT_WR)


def hang_up_all() -> None:
    for link in [link for links in _KINDS for link in links.values()]:
        hang_up(link)


def _own_address() -> tuple[socket.AddressFamily, str]:
    """Return the address of the interface that leads to the coordinator."""
    host, _, port = str(internals.cluster_state.coordinator_address).rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # only looks the route up: nothing is sent
        return family, route.getsockname()[0]


def _admit(link: socket.socket, secret: str) -> None:
    with link, contextlib.suppress(OSError, ValueError):
        link.settimeout(_GREETING_SECONDS)
        given, kind, process = link.recv(_GREETING_BYTES, socket.MSG_WAITALL).split()
        if hmac.compare_digest(given, secret.encode()):
            _KINDS[int(kind)][int(process)] = _framed(link)


def _framed(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(link.detach())
