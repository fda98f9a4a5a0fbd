"""Checks, through JAX's coordinator, that the processes of a mesh are about to do the same thing.

XLA pairs collectives by their order alone, so unlike programs would exchange the wrong data, or hang.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
from jax._src.distributed import global_state

from torch_pjrt._runtime import watchdog

_RANKS = "torch_pjrt/ranks"
_rounds = Counter[tuple[int, ...]]()
_broken: dict[tuple[int, ...], str] = {}  # processes that fell out of step once stay so


def digest(description: Any) -> str:
    return hashlib.sha256(str(description).encode()).hexdigest()


def require_agreement(devices: Sequence[Any], action: str, details: Any) -> None:
    """Raise unless each process that owns one of `devices` makes this call too, with the same details."""
    processes = tuple(sorted({device.process_index for device in devices}))
    if processes not in _broken and (problem := _disagreement(processes, digest((action, details)))):
        _broken[processes] = (
            f"The processes {list(processes)} have to {action} together, but {problem}. Each must run the "
            "same ops on a mesh, keep the same tensors, and read them at the same points."
        )
    if processes in _broken:
        raise RuntimeError(_broken[processes])


def _disagreement(processes: tuple[int, ...], mine: str) -> str | None:
    coordinator: Any = global_state.client
    _rounds[processes] += 1
    # No process can be two rounds ahead of another, so two folders are enough.
    folder = f"torch_pjrt/{hash(processes)}/{_rounds[processes] % 2}"
    try:
        coordinator.key_value_set(f"{folder}/{jax.process_index()}", mine, allow_overwrite=True)
        with watchdog.waiting_for(processes):
            coordinator.wait_at_barrier(folder, int(watchdog.patience_seconds * 1000), _ranks_of(processes))
        entries = coordinator.key_value_dir_get(folder)
    except jax.errors.JaxRuntimeError:
        return f"one of them has died, or did not join in within {watchdog.patience_seconds:g} seconds"
    other = next((key.rpartition("/")[2] for key, theirs in entries if theirs != mine), None)
    return other and f"process {other} is doing something else than process {jax.process_index()}"


@functools.cache
def _ranks_of(processes: tuple[int, ...]) -> list[int]:
    """The coordinator knows a process by its rank. On a TPU pod, its index follows from where its chips are."""
    if len(processes) == jax.process_count():
        return list(processes)
    coordinator: Any = global_state.client
    coordinator.key_value_set(f"{_RANKS}/{jax.process_index()}", str(global_state.process_id), allow_overwrite=True)
    patience = int(watchdog.patience_seconds * 1000)
    return [int(coordinator.blocking_key_value_get(f"{_RANKS}/{process}", patience)) for process in processes]
