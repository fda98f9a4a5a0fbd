"""Trainer and Accelerate on the device that `ACCELERATE_TORCH_DEVICE` names, or else on `torch.accelerator`'s."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_pjrt._device import module as xla
from torch_pjrt._private.patches import wrap

Original = Callable[..., Any]
is_default = False  # whether the device is used with no variable set


def _is_chosen() -> bool:
    default = "xla" if is_default else str(torch.accelerator.current_accelerator())
    return os.environ.get("ACCELERATE_TORCH_DEVICE", default).partition(":")[0] == "xla"


def allow_hub_kernels(hub_kernels: ModuleType) -> None:
    """transformers looks for hub kernels in `.train()`, and the lookup raises on a device name that it lacks."""

    def kernelize(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if getattr(device, "type", device) == "xla":
            return model  # there are none for XLA, which fuses the plain layers itself
        return original(model, *args, **kwargs)

    if hasattr(hub_kernels, "_kernels_kernelize"):
        wrap(hub_kernels, "_kernels_kernelize", kernelize)


def patch_training_arguments(training_args: ModuleType) -> None:
    """They refuse bf16 without a GPU, and prefer any GPU to the device that Accelerate chose."""

    def set_up_devices(original: Original, arguments: Any) -> torch.device:
        device = original(arguments)
        if arguments.use_cpu or not _is_chosen():
            return device
        arguments._n_gpu = 0
        return arguments.distributed_state.device

    wrap(training_args, "is_torch_bf16_gpu_available", lambda original: _is_chosen() or original())
    wrap(training_args.TrainingArguments._setup_devices, "func", set_up_devices)


def patch_trainer(trainer: ModuleType) -> None:
    def save(original: Original, self: Any, output_dir: str) -> None:
        original(self, output_dir)
        _save_random_state(output_dir, self.args.device)

    def load(original: Original, self: Any, checkpoint: str | None) -> None:
        original(self, checkpoint)
        if checkpoint is not None:
            _load_random_state(checkpoint, self.args.device)

    wrap(trainer.Trainer, "_save_rng_state", save)
    wrap(trainer.Trainer, "_load_rng_state", load)


def patch_accelerator(accelerator: ModuleType) -> None:
    def save(original: Original, *args: Any, **kwargs: Any) -> Any:
        folder = original(*args, **kwargs)
        _save_random_state(folder, accelerator.PartialState().device)
        return folder

    def load(original: Original, input_dir: str, *args: Any, **kwargs: Any) -> Any:
        attributes = original(input_dir, *args, **kwargs)
        _load_random_state(input_dir, accelerator.PartialState().device)
        return attributes

    wrap(accelerator, "save_accelerator_state", save)
    wrap(accelerator, "load_accelerator_state", load)


def _random_state_file(folder: str) -> Path:
    rank = dist.get_rank() if dist.is_initialized() else 0
    return Path(folder, f"xla_rng_state_{rank}.pth" if rank else "xla_rng_state.pth")


def _save_random_state(folder: str, device: torch.device) -> None:
    if device.type == "xla":
        torch.save(xla.get_rng_state(device), _random_state_file(folder))


def _load_random_state(folder: str, device: torch.device) -> None:
    path = _random_state_file(folder)
    if device.type == "xla" and path.exists():  # the checkpoint may come from another kind of device
        xla.set_rng_state(torch.load(path, weights_only=True), device)


def add_process_group(state: ModuleType) -> None:
    """Accelerate knows none for the device, and would have each process train on its own."""

    def prepare_backend(original: Original, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        count = int(os.environ.get("WORLD_SIZE", 1))
        if count == 1 or cpu or not _is_chosen():
            return original(self, cpu, *args, **kwargs)
        if "LOCAL_RANK" not in os.environ:
            raise RuntimeError(f"WORLD_SIZE is {count}, but LOCAL_RANK is not set. Start the processes with torchrun.")
        self.device = torch.device("xla", 0)
        # It takes a plain "xla" for torch_xla. Its code for several GPUs is plain torch.distributed.
        return "xla:xla", state.DistributedType.MULTI_GPU

    wrap(state.PartialState, "_prepare_backend", prepare_backend)


def make_default(state: ModuleType) -> None:
    state.PartialState.default_device = property(lambda _: torch.device("xla", xla.current_device()))


def hide_tpu(module: ModuleType) -> None:
    """With a TPU, this module takes xla tensors to have no storages, and so misses tied weights."""
    wrap(module, "is_torch_tpu_available", lambda *args, **kwargs: False)
