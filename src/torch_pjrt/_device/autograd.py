"""Keeps a backward pass on its caller's thread, whose tape has the forward pass, and marks its nodes."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt._ir.graph import BACKWARD, FORWARD
from torch_pjrt._private import internals, patches
from torch_pjrt._record import recorder
from torch_pjrt._shim import native


def connect() -> None:
    outcome: list[bool] = []
    # A new thread is free of the caller's grad mode, dispatch modes and functorch levels.
    trial = threading.Thread(target=lambda: outcome.append(_has_queues()))
    trial.start()
    trial.join()
    # A pass that starts on the CPU can still reach the device. It needs other threads only for another accelerator.
    always = outcome != [True] or torch.accelerator.current_accelerator() is None

    def run_backward(original: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not (always or any(getattr(root, "is_xla", False) for root in roots)):
            return original(roots, *args, **kwargs)
        outer = native.set_phase(BACKWARD)
        try:
            if outer == FORWARD and not native.forked():
                recorder.before_backward()
            native.set_phase(max(outer, BACKWARD))
            with torch.autograd.set_multithreading_enabled(False):
                return original(roots, *args, **kwargs)
        finally:
            native.set_phase(outer)

    for owner in ("torch.autograd", "torch.autograd.graph"):
        patches.apply(f"{owner}:_engine_run_backward", run_backward)


def _has_queues() -> bool:
    """Autograd makes its device queues once, at a process's first backward pass, for the devices it knows then."""
    leaf = torch.empty(1, device=f"xla:{native.device_count() - 1}", requires_grad=True)
    try:
        # As `torch.autograd.grad`, which would import sympy to compare the shapes.
        engine = internals.execution_engine
        engine.run_backward((leaf.view(1),), (leaf.detach(),), False, False, (leaf,), False, accumulate_grad=False)
    except RuntimeError:
        return False
    return True
