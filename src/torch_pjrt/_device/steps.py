"""Cuts the tape after each optimizer step, and makes the first step's graph the same as the second's."""

import atexit
import threading
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from torch_pjrt._device import sharding, transfer
from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._device.handlers import handles
from torch_pjrt._runtime import compiler
from torch_pjrt._shim import native
from torch_pjrt._trace import executor, recorder

_first_step = threading.local()


def connect() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    atexit.register(_finish)


@hidden_from_dynamo
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _first_step.is_running = not optimizer.state


@hidden_from_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and not native.forked():
        _first_step.is_running = False
        sharding.lay_out_state_like_parameters(optimizer)
        recorder.automatic_cut("optimizer.step() finished")


@handles("zero_", every_call=True)
def _zero_state(tensor: torch.Tensor) -> Any:
    """An optimizer's new state is uploaded, so that it is an input now, as it will be in later steps."""
    if not getattr(_first_step, "is_running", False) or not transfer.can_replace(tensor):
        return NotImplemented
    transfer.upload_zeros(tensor)
    return tensor


def _finish() -> None:
    """XLA aborts if it is torn down while it works for another thread."""
    if not native.forked():
        with recorder.lock:
            executor.queue.clear()
            compiler.finish_compiles()
            executor.wait()
            executor.raise_unreported()  # Python prints it, and goes on exiting
