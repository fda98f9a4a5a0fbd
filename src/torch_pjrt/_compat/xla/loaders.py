"""Loaders that put each batch on the device, and end a step after it."""

import copy
import itertools
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_pjrt._compat.xla import nests, steps, world
from torch_pjrt._compat.xla.meshes import ShardingSpec

_Sharding = ShardingSpec | Mapping[str, ShardingSpec | None] | None


def send_cpu_data_to_device(data: Any, device: torch.device | str, input_sharding: _Sharding = None) -> Any:
    """A tensor on its own comes back in a list."""
    moved = _send(data, device, input_sharding)
    return [moved] if isinstance(data, torch.Tensor) else moved


def _send(data: Any, device: torch.device | str, input_sharding: _Sharding) -> Any:
    """A spec applies to the tensors with as many dimensions. A dict of them goes by the batch's keys."""
    world.start()
    if isinstance(input_sharding, Mapping):
        if not isinstance(data, Mapping):
            raise TypeError(f"input_sharding is a dict, so each batch must be one, but got {type(data).__name__}.")
        if input_sharding and (missing := [key for key in data if key not in input_sharding]):
            raise KeyError(f"The batch's keys {missing} are missing from input_sharding. Give None to leave one whole.")
        moved: Any = copy.copy(data)
        moved.update({key: _send(data[key], device, input_sharding.get(key)) for key in data})
        return moved

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if input_sharding is not None and input_sharding.can_apply(tensor):
            return input_sharding.upload(tensor, device)
        return tensor.to(device)

    return nests.map_tensors(send, data)


class MpDeviceLoader:
    """The options for prefetching are ignored: the device runs a step while the host loads the next batch."""

    def __init__(
        self,
        loader: Any,
        device: torch.device | str,
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: _Sharding = None,
    ) -> None:
        self._loader, self._device = loader, torch.device(device)
        self._batches_per_step, self._sharding = batches_per_execution, input_sharding
        self._epochs = weakref.WeakSet[Generator[Any, None, None]]()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "_Epoch":
        self._epochs.add(batches := self._batches())
        return _Epoch(self, batches)

    def close(self) -> None:
        """End the iterators that it gave out, and with them the loader's workers."""
        for batches in list(self._epochs):
            batches.close()

    def _batches(self) -> Generator[Any, None, None]:
        for index, batch in enumerate(self._loader):
            if index % self._batches_per_step == 0:
                steps.sync()
            yield _send(batch, self._device, self._sharding)
        steps.sync()


class _Epoch(Iterator[Any]):
    def __init__(self, loader: MpDeviceLoader, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__


class ParallelLoader:
    def __init__(self, loader: Any, devices: Sequence[torch.device | str], *args: Any, **kwargs: Any) -> None:
        if len(devices) != 1:
            raise NotImplementedError("ParallelLoader feeds one device. Use torch_xla.launch, or input_sharding.")
        self._loader = MpDeviceLoader(loader, devices[0], *args, **kwargs)

    def per_device_loader(self, device: torch.device | str) -> Iterator[Any]:
        if torch.device(device) != self._loader._device:
            raise ValueError(f"This ParallelLoader feeds {self._loader._device}, not {device}.")
        return iter(self._loader)

    def close(self) -> None:
        self._loader.close()


class SampleGenerator(Iterator[Any]):
    """The same batch, again and again. Each loop over it starts afresh."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._count = data, sample_count
        self._left = itertools.repeat(data, sample_count)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "SampleGenerator":
        return SampleGenerator(self._data, self._count)

    def __next__(self) -> Any:
        return next(self._left)

    next = __next__
