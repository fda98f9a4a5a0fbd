"""A rendezvous for processes on one machine, which no other machine can reach."""

import socket

import torch.distributed as dist

HOST = "127.0.0.1"


def open_store() -> dist.TCPStore:
    """Open a store on a free port of this host alone. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def variables(rank: int, size: int) -> dict[str, str]:
    """Return what torchrun would tell this rank of its place."""
    return {
        "MASTER_ADDR": HOST,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
    }
