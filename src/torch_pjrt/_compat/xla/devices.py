"""Devices, their random state and their memory, under torch_xla's names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import torch

from torch_pjrt._compat.xla import world
from torch_pjrt._device import module
from torch_pjrt._device.module import _Device
from torch_pjrt._runtime import client, settings

_SEEDS = 1 << 64


def device(index: int | None = None) -> torch.device:
    world.start()
    return torch.device("xla", module._index(index))


def device_count() -> int:
    world.start()
    return module.device_count()


def global_device_count() -> int:
    world.start()
    return jax.device_count()


def local_device_count() -> int:
    """Return the count of the devices of all processes on this host."""
    return device_count() * world.local_process_count()


addressable_device_count = addressable_runtime_device_count = device_count
global_runtime_device_count = global_device_count


def devices() -> list[torch.device]:
    return [device(index) for index in range(device_count())]


def device_type() -> str:
    return world.device_type_of(world.start()[0])


def set_device_type(pjrt_device: str) -> None:
    if module.is_initialized() and pjrt_device.upper() != world.device_type_of(client.devices()[0]):
        raise RuntimeError(f"The device type cannot become {pjrt_device}: the device is already in use.")
    os.environ["PJRT_DEVICE"] = pjrt_device
    if not module.is_initialized() and not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", pjrt_device.lower())


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if devkind not in (None, device_type()):
        raise RuntimeError(f"There is no {devkind} device, only {device_type()}. Check JAX_PLATFORMS.")
    return device(n)


def xla_device_hw(device: _Device) -> str:
    return xla_real_devices([device])[0].partition(":")[0]


def get_xla_supported_devices(devkind: str | int | None = None, max_devices: int | None = None) -> list[str] | None:
    """The first argument is `max_devices` in torch_xla 2.9, and was `devkind` before."""
    if isinstance(devkind, int):
        devkind, max_devices = None, devkind
    return [str(each) for each in devices()][: max_devices or None] if devkind in (None, device_type()) else None


def xla_real_devices(devices: Sequence[_Device] | None = None) -> list[str]:
    kind = device_type()
    chosen = client.devices() if devices is None else [client.devices()[module._index(each)] for each in devices]
    return [f"{kind}:{jax.devices().index(each)}" for each in chosen]


real_devices = xla_real_devices


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.is_xla


def get_memory_info(device: _Device = None) -> dict[str, int]:
    world.start()
    return {
        "bytes_used": module.memory_allocated(device),
        "peak_bytes_used": module.max_memory_allocated(device),
        "bytes_limit": client.device_memory(),
    }


def _generator(device: _Device) -> torch.Generator:
    world.start()
    return module.default_generators[module._index(device)]  # type: ignore[attr-defined]


def manual_seed(seed: int, device: _Device = None) -> None:
    if device is None:
        module.manual_seed(seed)  # which, unlike the others, does not start the device
    else:
        _generator(device).manual_seed(seed)


def get_rng_state(device: _Device = None) -> int:
    """Return the seed, with the position in its stream in the bits above the 64th."""
    generator = _generator(device)
    return generator.get_offset() * _SEEDS + generator.initial_seed()


def set_rng_state(seed: int, device: _Device = None) -> None:
    _generator(device).manual_seed(seed % _SEEDS).set_offset(max(0, seed // _SEEDS))


def autocast(device: torch.device | str, enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> Any:
    return torch.autocast(torch.device(device).type, dtype or torch.bfloat16, enabled, cache_enabled)


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    if readonly:
        raise NotImplementedError("Leave readonly out: any number of processes can write to one cache.")
    settings.cache_folder = Path(path).expanduser().absolute()
