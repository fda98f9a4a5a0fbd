"""Gets the executable of a JAX function: from the disk, or from XLA."""

import functools
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, Sharding

from torch_pjrt._runtime import client, disk_cache, options
from torch_pjrt._runtime.metrics import counts
from torch_pjrt._runtime.replicas import Replicated

T = TypeVar("T")
_background: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
_prepared_libraries: set[str] = set()
_compilers = threading.Semaphore(max(2, len(os.sched_getaffinity(0)) // 2))  # each takes much memory


def obtain(
    description: str | None,
    lower: Callable[[], tuple[jax.stages.Lowered, T]],
    on_notes: Callable[[T], None],
    user_options: options.Options,
    where: Sharding,
    replicas: Sequence[Any] = (),
) -> jax.stages.Compiled:
    """`description` says all that decides what `lower` gives, so that a hit on the disk need not call it.

    Without one, the lowered program is its own description. `lower` also gives notes, which are kept with the
    executable, and passed to `on_notes` as soon as they are known. `where` is any sharding over the devices.
    A program with collectives is compiled for `replicas`, by all of their processes at once.
    """
    overrides = options.with_defaults(user_options)
    devices = list(where.mesh.devices.flat if isinstance(where, NamedSharding) else where.device_set)
    is_kept = not replicas and disk_cache.takes(overrides, devices)

    @functools.cache
    def lower_once() -> tuple[jax.stages.Lowered, T, str]:
        with client.platform().lowering_for(devices):
            lowered, notes = lower()
        on_notes(notes)
        text = lowered.as_text() if is_kept else ""
        _prepared_libraries.update(_library_calls(text))
        return lowered, notes, text

    if description is None:
        description = lower_once()[2]
        # Either names a Python function by its address, which another function may have later.
        is_kept = is_kept and not (calls_python(description) or "CustomSPMDPartitioning" in description)
    entry = disk_cache.entry_for(description, overrides, devices) if is_kept else None
    if entry is not None and (stored := disk_cache.read(entry)) is not None:
        notes, library_calls, serialized = stored
        # JAX loads a library such as LAPACK when it lowers a call to it. Without that, the call would crash.
        if not _prepared_libraries.issuperset(library_calls):
            lower_once()
        on_notes(notes)
        if (compiled := disk_cache.load_executable(serialized, devices)) is not None:
            client.platform().after_compile()
            counts.disk_hits += 1
            return compiled
    lowered, notes, text = lower_once()
    with _compilers:
        start = time.perf_counter()
        compiled = _compile(Replicated(lowered, replicas) if replicas else lowered, overrides)
        seconds = time.perf_counter() - start
    client.platform().after_compile()
    counts.compiles += 1
    counts.compile_seconds += seconds
    if entry is not None:
        disk_cache.write(entry, lambda: (notes, _library_calls(text), disk_cache.serialize_executable(compiled)))
    return compiled


def compile_lowered(lowered: jax.stages.Lowered, where: Sharding, replicas: Sequence[Any] = ()) -> jax.stages.Compiled:
    """Compile a small program of our own."""
    return obtain(None, lambda: (lowered, None), lambda _: None, (), where, replicas)


def calls_python(program_text: str) -> bool:
    return "callback" in program_text


def _library_calls(program_text: str) -> set[str]:
    """Return the custom calls that JAX has to prepare. Our own are ready once the lowerings are loaded."""
    return set(re.findall(r"custom_call @([\w.$]+)", program_text)) - client.platform().own_calls


def _compile(lowered: Any, overrides: dict[str, Any]) -> jax.stages.Compiled:
    client.platform().before_compile(lowered)
    with client.numerics():
        return lowered.compile(overrides)


def in_background(work: Callable[[], T]) -> Future[T]:
    """Neither tracing nor XLA can be interrupted, so they get a thread, and the caller stays free for signals."""
    result: Future[T] = Future()
    _background.add(result)

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    if threading.main_thread().is_alive():
        threading.Thread(target=run, name="torch_pjrt compile", daemon=False).start()
    else:  # Python is exiting, and starts no more threads
        run()
    return result


def finish_background_work() -> None:
    """XLA aborts if it still works at exit."""
    for result in list(_background):
        if not result.cancel():
            result.exception()
