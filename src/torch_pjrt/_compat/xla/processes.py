"""`launch`: one process for each device of this machine."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch.distributed as dist
import torch.multiprocessing

from torch_pjrt._compat.xla import world
from torch_pjrt._device import module
from torch_pjrt._distributed import cluster, loopback
from torch_pjrt._runtime import platform

_SURVEY = "import jax; print(jax.default_backend(), jax.local_device_count())"


def launch(
    fn: Callable[..., Any], args: Sequence[Any] = (), start_method: str = "spawn", debug_single_process: bool = False
) -> None:
    """Call `fn(index, *args)` in a process for each device. Under torchrun, this process is one of them."""
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    if not join:
        raise NotImplementedError("spawn always waits for its processes. Call it from a thread for join=False.")
    count = 1 if nprocs == 1 or dist.is_torchelastic_launched() or world.is_spmd() else _process_count(nprocs)
    if count == 1:
        world.start()
        fn(world.local_ordinal(), *args)
    else:
        store = loopback.open_store()
        torch.multiprocessing.start_processes(_run, (count, store.port, fn, args), count, True, daemon, start_method)


class MpModelWrapper:
    """A model that is built once, before `launch`. The processes move it to their devices one at a time."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._moving = model, torch.multiprocessing.get_context("spawn").Lock()

    def to(self, device: torch.device | str) -> torch.nn.Module:
        with self._moving:
            return self._model.to(device)


def _process_count(wanted: int | None) -> int:
    """Another process counts the devices, as this one would then keep them from its children."""
    environment = dict(os.environ)
    environment.setdefault("JAX_PLATFORMS", environment.get("PJRT_DEVICE", "").lower())
    survey = subprocess.run([sys.executable, "-c", _SURVEY], env=environment, capture_output=True, text=True)
    if survey.returncode:
        raise RuntimeError(f"launch found no PJRT device. Check JAX_PLATFORMS.\n{survey.stderr[-1000:]}")
    name, found = survey.stdout.split()[-2:]
    count = int(found) if wanted is None else wanted
    if not 0 < count <= int(found):
        raise ValueError(f"nprocs is {count}, but there are {found} devices.")
    if count > 1 and not platform.named(name).splits_between_processes:
        raise NotImplementedError(
            f"launch cannot share the {name} devices of a host between processes. Use all of them from one "
            "process, with torch_xla.runtime.use_spmd(), or one of them, with debug_single_process=True."
        )
    return count


def _run(rank: int, size: int, port: int, fn: Callable[..., Any], args: Sequence[Any]) -> None:
    if module.is_initialized():
        raise RuntimeError("The script uses the xla device outside the function that it gives to launch. Move it in.")
    os.environ.update(loopback.variables(rank, size))
    jax.config.update("jax_num_cpu_devices", 1)
    world.launch_store = dist.TCPStore(loopback.HOST, port)
    try:
        world.start()
        fn(rank, *args)
        module.synchronize()
    except Exception as error:
        sys.last_value = error  # torch reports it and calls sys.exit, at which we must not wait for the others
        raise
    cluster.leave()  # a forked child runs no exit handlers
