"""Sharded checkpoints. A save or a load is whole on every process, or else raises on every one and changes nothing."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import jax
import torch.distributed as dist

from torch_pjrt._device import module
from torch_pjrt._distributed.checkpoints import files, matching, outlines, parts
from torch_pjrt._record import recorder
from torch_pjrt._shim import native

_SHARED_ERRORS = (KeyError, TypeError, ValueError)  # raised as such on the other processes too


def save(state: Mapping[str, Any], folder: str | os.PathLike[str]) -> None:
    """Write a checkpoint of `state`: modules, optimizers, schedulers, tensors and plain values, by name.

    Every process calls this, and writes only the parts that it holds. The checkpoint that was in
    `folder` stays there until the new one is complete.
    """
    root = _checked(state, folder, "save")
    leaves: dict[outlines.Keys, Any] = {}
    with contextlib.ExitStack() as locks:
        for device in range(native.device_count()):  # or another thread could donate the arrays
            locks.enter_context(recorder.lock_of(device))
        with _on_all_or_none():
            mine = (files.next_version(root), outlines.split(dict(state.items()), leaves))
            module._sync(parts.REASON, wait=True)
            leaves = {keys: parts.for_saving(v) if parts.is_on_device(v) else v for keys, v in leaves.items()}
        versions, trees = zip(*_from_all_ranks(mine))
        outline, names = outlines.stored(functools.reduce(outlines.merged, trees))
        version = root / versions[0]
        files.write({names[keys]: value for keys, value in leaves.items() if keys in names}, outline, version)
    with _on_all_or_none():
        if not dist.is_initialized() or dist.get_rank() == 0:
            try:
                files.remove_other_versions(version)
            except OSError as error:
                warnings.warn(f"{version} is complete, but an older one could not be removed: {error}", stacklevel=2)


def load(state: MutableMapping[str, Any], folder: str | os.PathLike[str]) -> None:
    """Fill `state` from the last complete checkpoint in `folder`, or raise FileNotFoundError if there is none.

    Tensors keep the sharding that they have now, whatever they were saved with, and each process
    reads only the parts that it holds. Plain values are replaced in `state`. If the checkpoint is
    damaged or does not fit, this raises and leaves `state` as it was.
    """
    root = _checked(state, folder, "load")
    with _on_all_or_none():
        module._sync(parts.REASON, wait=True)
        last = files.last_complete_version(root)
    seen = _from_all_ranks(last)
    if not any(seen):
        raise FileNotFoundError(f"There is no complete checkpoint in {root}.")
    with _on_all_or_none():
        if seen[0] is None:
            raise RuntimeError(f"Some processes find a checkpoint in {root}, but the first does not.")
        loading = matching.Load(state, files.Version(root / seen[0]))
    with _on_all_or_none():
        loading.read()
    with _on_all_or_none():
        loading.upload()
    try:
        with _on_all_or_none():
            loading.apply()
    except BaseException:  # an object's load_state_dict refused, or Ctrl-C
        loading.undo()
        raise
    loading.forget()
    module._sync(parts.REASON, wait=True)


def _checked(state: Any, folder: str | os.PathLike[str], action: str) -> Path:
    if not hasattr(state, "items"):
        raise TypeError(
            f'spmd.{action} takes a dict first, such as {{"model": model}}, but got {type(state).__name__}.'
        )
    module.device_count()  # starts the device
    if jax.process_count() > 1 and not dist.is_initialized():
        raise RuntimeError('A checkpoint of several processes needs torch.distributed.init_process_group("xla").')
    return Path(folder)


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def _on_all_or_none() -> Iterator[None]:
    """If the block raises on one process, it does on all. Otherwise the others would go on alone, or wait for it."""
    try:
        yield
    except Exception as error:
        _from_all_ranks((next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError), str(error)))
        raise
    for rank, failure in enumerate(_from_all_ranks(None)):
        if failure is not None:
            raise failure[0](f"On rank {rank}: {failure[1]}")
