"""Sharded checkpoints, in the format of torch.distributed.checkpoint.

The folder holds numbered versions. torch writes a version's `.metadata` last, by a rename, so a
version is complete if it has one. Older versions are removed only after that.
"""

import copy
import functools
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner

from torch_pjrt._device import arrays, module, sharding
from torch_pjrt._distributed import shards
from torch_pjrt._distributed.shards import Box
from torch_pjrt._runtime import client
from torch_pjrt._trace import recorder

_VERSION = "version-"
_REASON = "a checkpoint was saved or loaded"


class _Parts(torch.Tensor):
    """Stands for an xla tensor, and shows torch's planners the parts of it that this process holds."""

    parts: dict[Box, Callable[[], torch.Tensor]]

    @classmethod
    def of(cls, tensor: torch.Tensor, parts: dict[Box, Callable[[], torch.Tensor]]) -> "_Parts":
        stand_in = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape).as_subclass(cls)
        stand_in.parts = parts
        return stand_in

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        return [metadata.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in self.parts]

    def __create_write_items__(self, name: str, _: Any) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return next(fetch() for box, fetch in self.parts.items() if box.offsets == index.offset)


def save(state: Mapping[str, Any], folder: str | os.PathLike[str]) -> None:
    """Write a checkpoint of `state`: modules, optimizers, schedulers, tensors and plain values, by name.

    Every process calls this, and writes only the parts that it holds. The checkpoint that was in
    `folder` stays there until the new one is complete.
    """
    root = Path(folder)
    _require_process_group()
    version = root / f"{_VERSION}{_from_first_rank(max(_versions(root), default=0) + 1)}"
    with recorder.lock:
        flat = dict(_flattened(state))
        module._sync(_REASON, wait=True)
        parts = {name: _for_saving(value) if _is_on_device(value) else value for name, value in flat.items()}
        _run(dcp.save, dcp.DefaultSavePlanner, parts, version)
    if not dist.is_initialized() or dist.get_rank() == 0:
        for older in set(_versions(root).values()) - {version}:
            (older / ".metadata").unlink(missing_ok=True)
            shutil.rmtree(older)
    if dist.is_initialized():
        dist.barrier()


def load(state: MutableMapping[str, Any], folder: str | os.PathLike[str]) -> None:
    """Fill `state` from the last complete checkpoint in `folder`, or raise FileNotFoundError.

    Tensors keep the sharding that they have now, whatever they were saved with, and each process
    reads only the parts that it holds. Plain values are replaced in `state`.
    """
    root = Path(folder)
    _require_process_group()
    complete = [number for number, path in _versions(root).items() if (path / ".metadata").exists()]
    number = _from_first_rank(max(complete, default=None))
    if number is None:
        raise FileNotFoundError(f"There is no complete checkpoint in {root}.")
    version = root / f"{_VERSION}{number}"
    saved = dcp.FileSystemReader(version).read_metadata().state_dict_metadata
    templates = {name: _template(value, name, saved) for name, value in state.items()}
    flat = dict(_flattened(templates))
    if missing := [name for name in flat if name not in saved]:
        raise KeyError(f"The checkpoint in {root} lacks {', '.join(missing)}.")
    module._sync(_REASON, wait=True)
    readers = {name: _Reader(value) for name, value in flat.items() if _is_on_device(value)}
    loaded = {name: readers[name].parts if name in readers else copy.deepcopy(v) for name, v in flat.items()}
    _run(dcp.load, dcp.DefaultLoadPlanner, loaded, version)
    # All of it was read, so only now does anything change.
    with torch.no_grad():
        for name, value in flat.items():
            if isinstance(value, torch.Tensor):
                loaded[name] = value.copy_(readers.pop(name).result() if name in readers else loaded[name])
    _restore(state, templates, loaded)
    module._sync(_REASON, wait=True)


def _versions(root: Path) -> dict[int, Path]:
    named = {path.name.removeprefix(_VERSION): path for path in root.glob(f"{_VERSION}*")}
    return {int(number): path for number, path in named.items() if number.isdecimal()}


def _require_process_group() -> None:
    module.device_count()  # starts the device
    if jax.process_count() > 1 and not dist.is_initialized():
        raise RuntimeError('A checkpoint of several processes needs torch.distributed.init_process_group("xla").')


def _from_first_rank(value: Any) -> Any:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


def _run(function: Callable[..., Any], planner_type: type, flat: dict[str, Any], version: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            function(
                flat,
                checkpoint_id=version,
                planner=planner_type(flatten_state_dict=False, flatten_sharded_tensors=False),
            )
        except dcp.CheckpointException as error:  # not an Exception, so no ordinary handler would see it
            rank, (cause, _) = min(error.failures.items())
            raise RuntimeError(f"The checkpoint {version} failed on rank {rank}: {cause}") from cause


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_xla and value.numel() > 0


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        value = value.state_dict() if hasattr(value, "state_dict") else value
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _template(value: Any, name: str, saved: Mapping[str, Any]) -> Any:
    """The nested dicts to load `value` through. A new optimizer has no state yet, so the checkpoint says which."""
    if isinstance(value, torch.optim.Optimizer):
        parameters = [parameter for group in value.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Any]] = {}
        for key, entry in saved.items():
            if key.startswith(f"{name}.state."):
                index, _, field = key.removeprefix(f"{name}.state.").partition(".")
                if int(index) >= len(parameters):
                    raise ValueError(f"The checkpoint has {key}, but {name} has only {len(parameters)} parameters.")
                state.setdefault(int(index), {})[field] = _blank_state(entry, parameters[int(index)])
        return {"state": state, "param_groups": None}
    value = value.state_dict() if hasattr(value, "state_dict") else value
    if isinstance(value, MutableMapping):
        template = copy.copy(value)  # a module's has attributes of its own
        for key, item in value.items():
            template[key] = _template(item, f"{name}.{key}", saved)
        return template
    return value


def _blank_state(entry: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(entry, metadata.TensorStorageMetadata):
        return None
    if entry.size != parameter.shape or not parameter.ndim or not _is_on_device(parameter):
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
    blank = torch.empty_like(parameter, dtype=entry.properties.dtype, requires_grad=False)
    with recorder.lock:
        array, dims = shards.peek(parameter, _REASON)
    if isinstance(array.sharding, jax.sharding.NamedSharding):
        entries = [*array.sharding.spec, *[None] * array.ndim]
        sharding.mark(blank, array.sharding.mesh, [entries[dim] for dim in dims])  # type: ignore[arg-type]
    return blank


def _restore(state: Any, templates: Mapping[Any, Any], loaded: Mapping[str, Any], prefix: str = "") -> None:
    for key, template in templates.items():
        name = f"{prefix}{key}"
        if not isinstance(template, Mapping):
            state[key] = loaded[name]
        elif hasattr(state[key], "load_state_dict"):
            _restore(template, template, loaded, f"{name}.")
            state[key].load_state_dict(template)
        else:
            _restore(state[key], template, loaded, f"{name}.")


def _for_saving(tensor: torch.Tensor) -> _Parts:
    array, dims = shards.peek(tensor, _REASON)

    def fetch(part: jax.Array) -> torch.Tensor:
        client.count_download(part.nbytes)
        return shards.from_numpy(np.asarray(part).transpose(dims))

    return _Parts.of(
        tensor,
        {
            Box.of(s.index, array.shape).permuted(dims): functools.partial(fetch, s.data)
            for s in array.addressable_shards
        },
    )


class _Reader:
    """Host buffers for this process's parts of a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with recorder.lock:
            array, self._dims = shards.peek(tensor, _REASON)
        self._shape, self._sharding, self._index = array.shape, array.sharding, tensor.device.index
        boxes = dict.fromkeys(shards.local_boxes(array.sharding, array.shape).values())
        self._buffers = {box: torch.empty(box.sizes, dtype=tensor.dtype, device="cpu") for box in boxes}
        views = {box.permuted(self._dims): functools.partial(b.permute, self._dims) for box, b in self._buffers.items()}
        self.parts = _Parts.of(tensor, dict(views))

    def result(self) -> torch.Tensor:
        def part(index: Any) -> np.ndarray:
            return shards.to_numpy(self._buffers[Box.of(index, self._shape)])

        client.count_upload(sum(buffer.nbytes for buffer in self._buffers.values()))
        with jax.enable_x64(True):
            array = jax.make_array_from_callback(self._shape, self._sharding, part)
        return arrays.from_array(array, self._index).permute(self._dims)
