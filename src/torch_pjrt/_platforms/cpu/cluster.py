"""The CPU client of a process that is one of several."""

import os
import socket
from typing import Any

import jax

from torch_pjrt._platforms.cpu import threads
from torch_pjrt._private import internals
from torch_pjrt._runtime import links


def prepare_client(host: str, port: int, place: int, processes_on_these_cores: int) -> None:
    """Have gloo listen on the interface that leads to the master. JAX would take that of the host's name."""
    if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
        return
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        where = {"interface": interface.split(",")[0]}
    else:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # only looks the route up: nothing is sent
            where = {"hostname": route.getsockname()[0]}
    with links.yielding_threads():
        collectives = internals.jaxlib.make_gloo_tcp_collectives(internals.cluster_state.client, **where)  # type: ignore[arg-type]

    def make_client() -> Any:
        with threads.sharing_cores(place, processes_on_these_cores):
            return internals.xla_bridge.make_cpu_client(collectives)

    internals.xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
