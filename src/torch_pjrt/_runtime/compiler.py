"""Turns a lowered JAX function into an executable."""

import threading
import time
import weakref
from concurrent.futures import Future

import jax
import torch
from jax.sharding import NamedSharding, Sharding

from torch_pjrt._runtime import client, disk_cache, options, tuning
from torch_pjrt._runtime.metrics import counts

_compiles: weakref.WeakSet[Future[jax.stages.Compiled]] = weakref.WeakSet()


def compile_lowered(lowered: jax.stages.Lowered, user_options: options.Options, where: Sharding) -> jax.stages.Compiled:
    """`where` is any sharding over the devices that the program runs on."""
    overrides = options.with_defaults(user_options)
    devices = list(where.mesh.devices.flat if isinstance(where, NamedSharding) else where.device_set)
    entry = disk_cache.entry_for(lowered, overrides, devices)
    with client.numerics():
        compiled = disk_cache.load(entry, devices) if entry else None
    if compiled is not None:
        counts.disk_hits += 1
        return compiled
    start = time.perf_counter()
    compiled = _compile_interruptibly(lowered, overrides)
    tuning.release_freed_memory()
    counts.compiles += 1
    counts.compile_seconds += time.perf_counter() - start
    if entry:
        disk_cache.store(entry, compiled)
    return compiled


def _compile_interruptibly(lowered: jax.stages.Lowered, overrides: dict) -> jax.stages.Compiled:
    """XLA cannot be interrupted, so it works in a thread."""
    result: Future[jax.stages.Compiled] = Future()
    _compiles.add(result)

    def work() -> None:
        if not result.set_running_or_notify_cancel():
            return
        try:
            with client.numerics():
                result.set_result(lowered.compile(overrides))
        except BaseException as error:
            result.set_exception(error)

    if threading.main_thread().is_alive():
        threading.Thread(target=work, name="torch_pjrt compile", daemon=False).start()
    else:  # Python is exiting, and starts no more threads
        work()
    return result.result()


def finish_compiles() -> None:
    """XLA aborts if it still works at exit. Python does not join a thread whose start was interrupted."""
    for result in list(_compiles):
        if not result.cancel():
            result.exception()


def working_bytes(compiled: jax.stages.Compiled) -> tuple[int, int, int]:
    """What a run needs on each device: its temporaries; those with its new results; and all that with its arguments."""
    usage = compiled.memory_analysis()
    if usage is None:
        return 0, 0, 0
    allocated = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return usage.temp_size_in_bytes, allocated, allocated + usage.argument_size_in_bytes


def require_fit(needed: int) -> None:
    """Refuse a program that cannot fit. On the CPU platform, running it gets the process killed."""
    if needed > client.device_memory():
        raise torch.OutOfMemoryError(
            f"xla out of memory: it needs {needed >> 20} MiB, and a device has {client.device_memory() >> 20} MiB."
        )
