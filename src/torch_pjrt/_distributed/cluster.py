"""Joins the processes of a torch.distributed job into one JAX cluster."""

import atexit
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import jax
import torch.distributed as dist

from torch_pjrt import _platforms
from torch_pjrt._device import module
from torch_pjrt._distributed import messages, pending
from torch_pjrt._private import internals
from torch_pjrt._runtime import client, watchdog
from torch_pjrt._shim import native

HEARTBEAT_SECONDS = 60  # after this long without word from one process, JAX ends the others
_LINGER_SECONDS = 7 * 86400  # how long a finished process waits for one that still has work of its own


def connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> list[Any]:
    """Start the device, and return a device of each rank. The user may have joined the cluster already."""
    # torchrun can keep its store, and so the last attempt's keys, when it restarts the ranks.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if size > 1 and not jax.distributed.is_initialized():
        _join(store, rank, size, timeout)
    module.device_count()  # starts the device
    if size > 1 and size == jax.process_count() and not dist.is_initialized():
        watchdog.patience_seconds = timeout.total_seconds()
    store.set(f"device-{rank}", str(client.devices()[0].id))
    by_id = {device.id: device for device in jax.devices()}
    return [by_id[int(store.get(f"device-{each}"))] for each in range(size)]


def leave() -> None:
    """Wait until every process has finished."""
    pending.finish("the process is ending")
    messages.hang_up()
    watchdog.announce_leaving()
    jax.distributed.shutdown()


def _join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    if dist.is_initialized() and size < dist.get_world_size():
        raise RuntimeError('A subgroup can have the backend "xla" only once a group of all ranks has it.')
    if internals.xla_bridge.backends_are_initialized():
        raise RuntimeError('Call init_process_group("xla") before the first use of the xla device, or of JAX.')
    if rank == 0:
        host = _master_host(store)
        store.set("coordinator", f"{host} {_free_port(host)}")
    host, port = store.get("coordinator").decode().split()
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # Its handler would keep SIGTERM, with which torchrun stops the ranks, from ending the process.
    jax.config.update("jax_enable_preemption_service", False)
    cores = f"{socket.gethostname()} {sorted(os.sched_getaffinity(0))}"
    neighbours = _ranks_with_the_same("cores", cores, store, rank, size)
    jax.distributed.initialize(
        address,
        size,
        rank,
        local_device_ids=_own_gpus(store, rank, size),
        cluster_detection_method="deactivate",
        initialization_timeout=max(1, round(timeout.total_seconds())),
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_LINGER_SECONDS,
        coordinator_bind_address=address,
    )
    _platforms.prepare_cluster(host, int(port), neighbours.index(rank), len(neighbours))
    watchdog.start()
    atexit.register(_at_exit)


def _own_gpus(store: dist.Store, rank: int, size: int) -> list[int] | None:
    """Ranks that see the same GPUs take one each. Launchers differ in what they tell a rank, so the ranks compare."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    sharing = _ranks_with_the_same("gpus", f"{socket.gethostname()} {visible}", store, rank, size)
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or (visible and "," not in visible):
        return None
    return [sharing.index(rank)] if len(sharing) > 1 else None


def _ranks_with_the_same(topic: str, mine: str, store: dist.Store, rank: int, size: int) -> list[int]:
    store.set(f"{topic}-{rank}", mine)
    everyone = store.multi_get([f"{topic}-{each}" for each in range(size)])
    return [each for each, theirs in enumerate(everyone) if theirs.decode() == mine]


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


def _at_exit() -> None:
    """Next, JAX waits for the other processes, which may in turn be waiting for this one's next collective."""
    if native.forked():
        return
    if getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"):  # an uncaught exception
        watchdog.exit_at_once()
    watchdog.announce_leaving()
