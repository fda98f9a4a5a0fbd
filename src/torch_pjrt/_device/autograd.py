"""Autograd makes its device queues once, at a process's first backward pass, for the devices it knows then."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_pjrt._device import patches
from torch_pjrt._shim import native


def ensure_queues() -> None:
    """Have autograd make our queues. If it is too late for that, keep backward passes on their own thread."""
    outcome: list[bool] = []
    # A new thread is free of the caller's grad mode, dispatch modes and functorch levels.
    trial = threading.Thread(target=lambda: outcome.append(_has_queues()))
    trial.start()
    trial.join()
    if outcome != [True]:
        for owner in (torch.autograd, torch.autograd.graph):
            patches.wrap(owner, "_engine_run_backward", _without_queues)


def _has_queues() -> bool:
    leaf = torch.empty(1, device=f"xla:{native.device_count() - 1}", requires_grad=True)
    try:
        torch.autograd.grad(leaf.view(1), leaf, leaf.detach())
    except RuntimeError:
        return False
    return True


def _without_queues(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)
