"""Where a step ends: pending work is started, and the closures that waited for it are called."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_pjrt._compat.xla import collectives, world
from torch_pjrt._compiler import regions
from torch_pjrt._device import module
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._record import recorder

_closures: deque[Callable[[], Any]] = deque()
get_custom_compile_options = regions.get_custom_compile_options


def set_custom_compile_options(options: Mapping[str, Any]) -> None:
    world.start()
    regions.set_custom_compile_options(options)


def add_step_closure(closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False) -> None:
    """`run_async` allows another thread. We use the caller's, where an error cannot get lost."""
    _closures.append(functools.partial(closure, *args))


def _call_closures() -> None:
    for closure in [_closures.popleft() for _ in range(len(_closures))]:
        closure()


@hidden_from_dynamo
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    module._sync("torch_xla.sync() was called", wait)
    _call_closures()


mark_step = sync


def wait_device_ops(devices: Sequence[Any] = ()) -> None:
    module.synchronize()


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: collectives.Groups = None,
    pin_layout: bool = True,
) -> Any:
    collectives.reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        sync()
    return loss


def eager_mode(enable: bool) -> None:
    """There is nothing to switch: with or without it, code needs no step marks and gets the same results."""


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: Mapping[str, Any] | None = None,
) -> Any:
    if custom_compile_options is not None:
        world.start()
    region = regions.compile(
        full_graph=full_graph,
        name=name,
        max_different_graphs=max_different_graphs,
        custom_compile_options=custom_compile_options,
    )
    return _Step(region) if f is None else _Step(region)(f)


def step() -> Any:
    return compile()


class _Step:
    """A region that ends a step, unless it lies in another."""

    def __init__(self, region: regions.Region) -> None:
        self._region = region

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        in_region = self._region(function)

        @functools.wraps(function, updated=())
        def in_step(*args: Any, **kwargs: Any) -> Any:
            result = in_region(*args, **kwargs)
            self._end()
            return result

        return in_step

    def __enter__(self) -> None:
        world.start()
        self._region.__enter__()

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._region.__exit__(error_type, *details)
        if error_type is None:
            self._end()

    @hidden_from_dynamo
    def _end(self) -> None:
        if recorder.current().rules.automatic_cuts:
            _call_closures()
