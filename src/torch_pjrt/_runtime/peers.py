"""Checks that the processes of a mesh are about to do the same thing."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax

from torch_pjrt._runtime import agreement, watchdog

_broken: dict[tuple[int, ...], str] = {}  # processes that fell out of step once stay so


def require_agreement(devices: Sequence[Any], action: str, details: Any) -> None:
    """Raise unless each process that owns one of `devices` makes this call too, with the same details."""
    processes = tuple(sorted({device.process_index for device in devices}))
    call = f"on the mesh to {action} ({hashlib.sha256(str(details).encode()).hexdigest()[:16]})"
    if processes not in _broken and (problem := _disagreement(processes, call)):
        _broken[processes] = (
            f"The processes {list(processes)} have to {action} together. {problem} Each must run the "
            "same ops on a mesh, keep the same tensors, and read them at the same points."
        )
    if processes in _broken:
        raise RuntimeError(_broken[processes])


def _disagreement(processes: tuple[int, ...], call: str) -> str:
    seconds = watchdog.patience_seconds
    try:
        agreement.connect(processes, seconds)
    except RuntimeError:
        return f"One of them has died, or did not join in within {seconds:g} seconds."
    return agreement.reach(processes, processes.index(jax.process_index()), call, agreement.Trouble(), seconds).message
