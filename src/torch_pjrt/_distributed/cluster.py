"""Joins the processes of a torch.distributed job into one JAX cluster."""

import atexit
import contextlib
import functools
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import jax
import torch.distributed as dist
from jax._src import xla_bridge
from jax._src.distributed import global_state
from jax._src.lib import _jax

from torch_pjrt._runtime import peers
from torch_pjrt._shim import native

HEARTBEAT_SECONDS = 60  # after this long without word from one process, JAX ends the others


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    """Do nothing if there is one process, or the user has called `jax.distributed.initialize` already."""
    if size == 1 or jax.distributed.is_initialized():
        return
    if dist.is_initialized():
        raise RuntimeError('A subgroup can have the backend "xla" only if the default group has it.')
    if xla_bridge.backends_are_initialized():
        raise RuntimeError('Call init_process_group("xla") before the first use of the xla device, or of JAX.')
    if rank == 0:
        host = _master_host(store)
        store.set("coordinator", f"{host} {_free_port(host)}")
    host, port = store.get("coordinator").decode().split()
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    seconds = max(1, round(timeout.total_seconds()))
    shares_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and "JAX_LOCAL_DEVICE_IDS" not in os.environ
    # Its handler would keep SIGTERM, with which torchrun stops the ranks, from ending the process.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        size,
        rank,
        local_device_ids=[int(os.environ["LOCAL_RANK"])] if shares_host else None,  # concerns GPUs only
        cluster_detection_method="deactivate",
        initialization_timeout=seconds,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=seconds,
        coordinator_bind_address=address,
    )
    peers.patience_seconds = seconds
    _route_cpu_collectives(host, int(port))
    atexit.register(_leave_at_once_after_error)


def _master_host(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return os.environ.get("MASTER_ADDR") or getattr(store, "host", "127.0.0.1")


def _free_port(host: str) -> int:
    family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as trial:
        try:
            trial.bind(address)
        except OSError as error:
            raise RuntimeError(
                f"Rank 0 cannot listen on {host}: MASTER_ADDR must be an address of its host."
            ) from error
        return trial.getsockname()[1]


def _route_cpu_collectives(host: str, port: int) -> None:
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
    collectives = _jax.make_gloo_tcp_collectives(global_state.client, **where)  # type: ignore[arg-type]
    factory = functools.partial(xla_bridge.make_cpu_client, collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def _leave_at_once_after_error() -> None:
    """At exit JAX waits for the other processes, which would in turn be waiting for this one's next collective."""
    if getattr(sys, "last_value", None) is not None and not native.forked():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
