"""`debug.profiler`, over JAX's profiler. Its scopes also show in `torch.profiler`."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import torch

from torch_pjrt._compat.xla import steps, world

_own_addresses: set[str] = set()


def start_server(port: int, only_on_master: bool = True) -> Any:
    _own_addresses.update(f"{host}:{port}" for host in ("localhost", "127.0.0.1"))
    if only_on_master and not world.is_master_ordinal():
        return None
    world.start()
    return jax.profiler.start_server(port)


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    world.start()
    jax.profiler.start_trace(log_dir)


stop_trace = jax.profiler.stop_trace


def _require_own(service_addr: str) -> None:
    if service_addr not in _own_addresses:
        raise NotImplementedError(
            f"Only this process's own start_server can be traced from here, and {service_addr} is not it. Use XProf."
        )


def trace(
    service_addr: str,
    logdir: str,
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: int = 120,
    interval_s: int = 5,
) -> None:
    """The server is this process's, so no connection is made, and there is nothing to try again."""
    _require_own(service_addr)
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level, options.python_tracer_level = host_tracer_level, 0
    time.sleep(delay_ms / 1000)
    with jax.profiler.trace(logdir, profiler_options=options):
        time.sleep(duration_ms / 1000)


def trace_detached(service_addr: str, *args: Any, **kwargs: Any) -> None:
    _require_own(service_addr)  # here, where the caller sees it
    threading.Thread(target=trace, args=(service_addr, *args), kwargs=kwargs).start()


class Trace:
    """Names a stretch of the host's time."""

    _annotation: Any = jax.profiler.TraceAnnotation

    def __init__(self, name: str, **details: Any) -> None:
        self.name, self._details = name, details

    def __enter__(self) -> None:
        self._scopes = contextlib.ExitStack()
        self._scopes.enter_context(self._annotation(self.name, **self._details))
        self._scopes.enter_context(torch.profiler.record_function(self.name))

    def __exit__(self, *exception: Any) -> None:
        self._scopes.close()


class StepTrace(Trace):
    """A trace that also ends the step."""

    _annotation = jax.profiler.StepTraceAnnotation

    def __exit__(self, *exception: Any) -> None:
        with self._scopes:
            if not any(exception):
                steps.sync()


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate
